//! What a real launch has and a plain boot lacks: the job API, the journal, a restart and real relays.

use serde_json::{Value, json};

use crate::{assert_fails, bench, column, printed, report};

#[test]
fn a_launch_leases_and_claims_before_its_boot() {
    let report = report("--scenario launch --ranks 20 --jobs 2 --threads 2 --arrive-over 20ms");
    let run = &report["results"][0]["runs"][0];
    let phases = ["lease", "claim", "connect", "check_in", "get_id", "get_neighbor", "barrier"];
    assert_eq!(column(&run["phases"], "name"), phases);
    assert_eq!(report["setup"]["ranks_per_node"], 8);
    assert_eq!(run["protection"], "journal");
}

#[test]
fn relayed_storms_are_journaled_unless_told_otherwise() {
    let protections = |arguments: &str| {
        let runs = column(&report(arguments)["results"], "runs");
        Value::from_iter(runs.iter().map(|runs| runs[0]["protection"].clone()))
    };
    let both = "--scenario boot,launch --ranks 4 --server muster --server muster,journal=false";
    assert_eq!(protections(both), json!(["journal", "none", "journal", "none"]));
    assert_eq!(protections("--ranks 4"), json!([null]));
}

#[test]
fn every_session_resumes_after_a_kill() {
    let load = "--scenario boot,launch,gloo,abort --ranks 12 --ranks-per-node 3 --threads 2";
    let report = report(&format!("{load} --kill-server"));
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 4);
    for result in results {
        let pause = &result["runs"][0]["pause"];
        // Half the ranks had started. A node that had yet to join makes a new session instead.
        assert!((2..=4).contains(&pause["sessions_resumed"].as_u64().unwrap()), "{pause}");
        let seconds = |name: &str| pause[format!("{name}_seconds")].as_f64().unwrap();
        assert!(seconds("first_answer") <= seconds("all_resumed"), "{pause}");
        assert!(seconds("longest_unanswered") > 0.0, "{pause}");
    }
    assert!(printed(bench("--ranks 1 --kill-server")).contains("longest unanswered"));
}

#[test]
fn a_server_that_comes_back_without_its_journal_fails_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("forgetful");
    let text = format!(
        "#!/bin/sh\nrm -rf \"${{MUSTER_STATE_DIR:?}}\"/127.*\nexec {} --as-musterd \"$@\"\n",
        crate::BENCH
    );
    // By another process, since a file that one of our forks has open for writing cannot be run.
    let mut write = std::process::Command::new("sh");
    write.args(["-c", r#"printf %s "$1" > "$0" && chmod +x "$0""#]).arg(&script).arg(text);
    printed(write);
    let load = "--scenario launch --ranks 4 --kill-server";
    let command = bench(&format!("{load} --server muster,path={}", script.display()));
    assert_fails(command, "the node of rank 0 failed");
}

#[test]
fn relay_processes_carry_the_ranks_and_are_measured() {
    let load = "--scenario boot,abort --ranks 5 --ranks-per-node 2 --relay-processes";
    let report = report(load);
    assert_eq!(report["setup"]["has_relay_processes"], true);
    assert_eq!(column(&report["results"], "scenario"), ["boot", "abort"]);
    for result in report["results"].as_array().unwrap() {
        assert!(result["relay_cpu_seconds"]["median"].as_f64().unwrap() > 0.0);
        assert_eq!(result["runs"][0]["protection"], "journal");
    }
    assert_fails(bench("--ranks 1 --relay-processes=false"), "ended before the storm");
}
