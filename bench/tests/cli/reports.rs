//! Comparisons, sweeps, slices and the page.

use serde_json::{Value, json};

use crate::{assert_fails, bench, bench_under, column, printed, report, start_musterd};

#[test]
fn servers_are_compared_in_turn() {
    let servers = "--server muster,io=epoll,name=a --server muster,io=uring,reactors=1,name=b";
    let output = bench(&format!("--ranks 4 --runs 3 {servers} --json")).output().unwrap();
    let progress = String::from_utf8(output.stderr).unwrap();
    let turns = progress.lines().filter_map(|line| line.strip_prefix("boot, 4 ranks on "));
    assert_eq!(String::from_iter(turns.map(|line| &line[..1])), "abbaab", "{progress}");

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let (a, b) = (&report["results"][0], &report["results"][1]);
    assert_eq!(column(&a["runs"], "server_io"), ["epoll"; 3]);
    assert_eq!(column(&b["runs"], "server_io"), ["uring"; 3]);
    let mut cpu = column(&b["runs"], "server_cpu_seconds");
    cpu.sort_by(|x, y| x.as_f64().partial_cmp(&y.as_f64()).unwrap());
    assert_eq!(b["server_cpu_seconds"], json!({"min": cpu[0], "median": cpu[1], "max": cpu[2]}));

    let median = |result: &Value| result["server_cpu_seconds"]["median"].as_f64().unwrap();
    assert_eq!((&a["ratios"], &b["ratios"]["of"]), (&Value::Null, &json!("a")));
    assert!((b["ratios"]["server_cpu"].as_f64().unwrap() - median(a) / median(b)).abs() < 1e-9);
}

#[test]
fn a_sweep_says_what_stopped_it() {
    let sweep = |command| serde_json::from_str::<Value>(&printed(command)).unwrap();
    let enough = sweep(bench("--sweep 100s --ranks 200 --json"));
    assert_eq!(column(&enough["results"], "ranks"), [64, 128, 200]);
    assert_eq!(column(&enough["sweeps"], "stopped_by"), ["ranks"]);

    let cramped = sweep(bench_under("-n 400", "--sweep 100s --ranks 999 --threads 1 --json"));
    let answer = &cramped["sweeps"][0];
    assert_eq!(
        (&answer["stopped_by"], &answer["measured"]["ranks"]),
        (&json!("host"), &json!(127))
    );
    let bottlenecks = column(&cramped["results"], "generator_was_bottleneck");
    match answer["no_projection"].as_str() {
        Some(why) => assert!(why.contains("bottleneck") && bottlenecks.contains(&true.into())),
        None => assert!(answer["projected"]["ranks"].as_u64().unwrap() >= 127),
    }
    assert_eq!(answer["projected"].is_null(), bottlenecks.contains(&true.into()));
    assert!(answer["changes"][0].as_str().unwrap().contains("ulimit -n 1327"), "{answer}");

    let relayed = "--sweep 100s --ranks 999 --ranks-per-node 4 --threads 1 --json";
    let answer = &sweep(bench_under("-n 400", relayed))["sweeps"][0];
    assert_eq!(answer["measured"]["ranks"], 4 * 127);
    assert!(answer["changes"][0].as_str().unwrap().contains("ulimit -n 531"), "{answer}");

    let text = printed(bench("--sweep 1ns --ranks 200"));
    assert!(text.contains("No size was ready in time") && !text.contains("boot, 128"), "{text}");
}

#[test]
fn a_pool_is_sized_only_from_runs_that_the_generator_kept_up_with() {
    let directory = tempfile::tempdir().unwrap();
    let (saved, mut measured) = (directory.path().join("run.json"), report("--ranks 4 --jobs 2"));
    let mut size = |busy_share: f64, flags: &str| {
        let run = &mut measured["results"][0]["runs"][0];
        (run["generator_busy_share"], run["ready_seconds"]) = (busy_share.into(), 2.into());
        (run["server_cpu_seconds"], run["server_memory_growth_bytes"]) =
            (1.into(), (8 << 20).into());
        run["server_memory_before_bytes"] = (10 << 20).into();
        std::fs::write(&saved, measured.to_string()).unwrap();
        printed(bench(&format!("--merge {} --pool 50{flags}", saved.display())))
    };
    let text = size(0.5, "");
    for phrase in ["500 ms of the server's CPU", "Cores      3, ", "210 MiB for one", "810 MiB in"]
    {
        assert!(text.contains(phrase), "{phrase}: {text}");
    }
    let json: Value = serde_json::from_str(&size(0.5, " --pool-within 5s --json")).unwrap();
    assert_eq!(json["pools"][0]["needs"]["cores"], 5.0);

    assert!(size(0.5, " --pool-within 1s").contains("Nothing. The measured storm alone"));
    let text = size(0.95, "");
    assert!(text.contains("Nothing. The generator was the bottleneck") && !text.contains("Cores "));
}

#[test]
fn a_sweep_outlives_a_server_that_hangs() {
    let hanging = crate::faulty_store::start(crate::Fault::NeverReleases("/id"));
    let report = report(&format!("--sweep 100ms --timeout 500ms --ranks 3 --target {hanging}"));
    assert_eq!(column(&report["sweeps"], "stopped_by"), ["time"]);
    assert_eq!(report["results"], json!([]));
}

#[test]
fn the_page_stands_alone_and_escapes_names() {
    let directory = tempfile::tempdir().unwrap();
    let (saved, page) = (directory.path().join("run.json"), directory.path().join("run.html"));
    let arguments = "--ranks 2,4 --server muster,name=<b>x --json";
    std::fs::write(&saved, printed(bench(arguments))).unwrap();
    printed(bench(&format!("--merge {} --html {}", saved.display(), page.display())));

    let page = std::fs::read_to_string(page).unwrap();
    // Four measures: by size, and at each of the two sizes.
    assert_eq!(page.matches("<svg").count(), 12);
    assert!(page.contains("&lt;b&gt;x"));
    for unwanted in ["<b>x", "<script", "src=", "href=", "url(", "NaN"] {
        assert!(!page.contains(unwanted), "{unwanted}");
    }
    assert_fails(bench("--ranks 1 --html /no/such/directory/run.html"), "cannot write");
}

#[test]
fn slices_make_one_storm_and_one_report() {
    let (_server, target) = start_musterd();
    let slice = |index| {
        bench(&format!("--ranks 7 --runs 2 --target {target} --meet a --slice {index}/3 --json"))
    };
    let directory = tempfile::tempdir().unwrap();
    let path = |index| directory.path().join(format!("{index}"));
    std::thread::scope(|scope| {
        for index in 1..=3 {
            scope.spawn(move || std::fs::write(path(index), printed(slice(index))).unwrap());
        }
    });
    let merge = |indices: &[u32]| {
        let mut command = bench("--json --merge");
        command.args(indices.iter().map(|&index| path(index)));
        command
    };
    let ready = |text: &str| {
        let report: Value = serde_json::from_str(text).unwrap();
        report["results"][0]["runs"][1]["ready_seconds"].as_f64().unwrap() as f32
    };
    let parts = (1..=3).map(|index| ready(&std::fs::read_to_string(path(index)).unwrap()));
    assert_eq!(ready(&printed(merge(&[3, 1, 2]))), parts.fold(0.0, f32::max));

    assert_fails(merge(&[1, 3]), "slice 2/3 is missing");
    assert_fails(merge(&[1, 2, 2]), "slice 2/3 is given twice");
    assert_fails(slice(1), "slice 1/3 has been here before");
    std::fs::write(path(4), "{}").unwrap();
    assert_fails(merge(&[4]), "as a report of bench");
}

#[test]
fn slices_that_disagree_do_not_start() {
    let (_server, target) = start_musterd();
    let slice = |rest| bench(&format!("--target {target} --meet a --timeout 1s {rest}"));
    assert_fails(slice("--ranks 4 --slice 1/2"), "not every slice came to the start");
    assert_fails(slice("--ranks 6 --slice 2/2"), "but another plays boot, 4 ranks");
}
