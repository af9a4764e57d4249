//! The `bench` binary, as an operator runs it.

mod faulty_store;
mod launches;
mod reports;
mod shipped;

use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};
use serde_json::{Value, json};

use crate::faulty_store::Fault;

const BENCH: &str = env!("CARGO_BIN_EXE_bench");

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(BENCH);
    command.args(arguments.split(' '));
    command
}

/// Runs bench from a shell that has first run `ulimit` with `limit`.
fn bench_under(limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit {limit} && exec \"$0\" {arguments}"), BENCH]);
    command
}

fn printed(mut command: Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn report(arguments: &str) -> Value {
    serde_json::from_str(&printed(bench(&format!("{arguments} --json")))).unwrap()
}

fn column(rows: &Value, name: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

/// Live and ended, as the `muster` that is built into bench lists them from `folder`.
fn jobs_of(admin: &str, flags: &str, folder: &Path) -> Vec<Value> {
    let mut muster = bench(&format!("job list --ended --json --server {admin}"));
    muster.args(flags.split_whitespace()).env("BENCH_AS_MUSTER", "1").current_dir(folder);
    let list: Value = serde_json::from_str(&printed(muster)).unwrap();
    list["jobs"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_fails(mut command: Command, phrase: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&stderr);
    assert!(complaint.contains(phrase), "{phrase:?} is not in {complaint:?}");
    assert_eq!((status.code(), stdout), (Some(1), vec![]));
}

fn start_musterd() -> (musterd::Server, String) {
    let server = musterd::Server::start(musterd::Settings::ephemeral()).unwrap();
    let target = server.job_addresses()[0].to_string();
    (server, target)
}

fn assert_boots_on(io: &str) {
    let report = report(&format!("--ranks 600 --io {io} --threads 3"));
    let (result, run) = (&report["results"][0], &report["results"][0]["runs"][0]);
    assert_eq!((&result["scenario"], &result["ranks"]), (&json!("boot"), &json!(600)));
    assert_eq!((&report["setup"]["generator_io"], &run["server_io"]), (&json!(io), &json!(io)));
    assert!(run["server_cpu_seconds"].as_f64().unwrap() > 0.0);

    let phases = run["phases"].as_array().unwrap();
    let names = Vec::from_iter(phases.iter().map(|phase| &phase["name"]));
    assert_eq!(names, ["connect", "check_in", "get_id", "get_neighbor", "barrier"]);
    for times in phases.iter().chain([&run["bystander"]]) {
        let figures = ["p50_seconds", "p90_seconds", "p99_seconds", "max_seconds"];
        assert!(figures.map(|name| times[name].as_f64().unwrap()).is_sorted(), "{times}");
    }
}

#[test]
fn ranks_boot_on_uring() {
    if musterd::testing::io_uring_works() {
        assert_boots_on("uring");
    }
}

#[test]
fn ranks_boot_on_epoll() {
    assert_boots_on("epoll");
}

#[test]
fn every_scenario_runs_as_several_jobs_beside_a_quiet_one() {
    let scenarios = "boot,gather,fanout,abort,gloo,nccl,torchrun";
    let load = format!("--scenario {scenarios} --ranks 5 --jobs 3 --quiet-job 2 --hold 1s");
    for io in ["uring", "epoll"] {
        let report = report(&format!("{load} --io {io} --threads 2 --arrive-over 20ms"));
        let results = report["results"].as_array().unwrap();
        let names = Vec::from_iter(results.iter().map(|it| it["scenario"].as_str().unwrap()));
        assert_eq!(names.join(","), scenarios);
        assert!(results.iter().all(|it| it["runs"][0]["quiet_job"]["max_seconds"].is_f64()));
        assert_eq!(results[5]["runs"][0]["phases"][3]["name"], "poll");
    }
}

#[test]
fn every_scenario_runs_through_relays_with_one_connection_each() {
    let scenarios = "boot,gather,fanout,abort,gloo,nccl,torchrun";
    let load = format!("--scenario {scenarios} --ranks 7 --ranks-per-node 3 --jobs 2 --hold 1s");
    let small = report(&format!("{load} --threads 2 --arrive-over 20ms"));
    assert_eq!(small["results"].as_array().unwrap().len(), 7);
    assert_eq!(small["setup"]["ranks_per_node"], 3);

    let table = printed(bench_under("-n 600", "--ranks 4096 --ranks-per-node 64 --threads 1"));
    assert!(table.contains("boot, 4096 ranks"), "{table}");
}

#[test]
fn jobs_are_leased_where_there_is_an_admin_address_and_share_the_store_elsewhere() {
    let (server, target) = start_musterd();
    let mut standing = muster_client::Client::connect(&target, &Default::default()).unwrap();
    let admin = server.admin_address();
    report(&format!("--ranks 4 --jobs 3 --target {target},admin={admin}"));
    assert_eq!(standing.check_in().unwrap(), 1);
    let jobs = jobs_of(&admin.to_string(), "", Path::new("."));
    let leased = jobs.iter().filter(|job| job["kind"] == "leased");
    assert_eq!(Vec::from_iter(leased.map(|job| &job["state"])), ["ended"; 4]);

    report(&format!("--ranks 4 --jobs 3 --target {target}"));
    assert_eq!(standing.check_in().unwrap(), 14);
}

#[test]
fn a_bad_command_line_is_explained() {
    for (arguments, phrase) in [
        ("--server etcd", "must start with muster or stock"),
        ("--server muster,reactor=1", "reactor is unknown here"),
        ("--server muster,io=fast", "io is auto, uring or epoll"),
        ("--server muster --server muster", "two servers are called muster"),
        ("--ranks 2,2", "asked for twice"),
        ("--ranks 16777216 --jobs 2", "ranks in all"),
        ("--load-cpus 1023", "core 1023 is not among the usable"),
        ("--server-cpus 3-1", "write it as 0-3,8"),
        ("--slice 3/2", "write it as 2/4"),
        ("--ranks-per-node 8 --io uring", "plays the ranks on epoll"),
        ("--target ftp://a:1", "write an admin address as"),
        ("--target 127.0.0.1:1 --scenario launch", "launchers need the job API"),
        ("--scenario launch --relay-processes", "use it with boot"),
        ("--scenario launch --source 127.0.0.2", "has no --source"),
        ("--kill-server --server stock", "needs a journal, and stock has none"),
        ("--kill-server --server muster,journal=false", "needs a journal"),
        ("--kill-server --target 127.0.0.1:1", "cannot be used with"),
        ("--network 10.1.0.0/33", "write it as 10.1.0.0/16"),
        ("--pool-within 1s", "--pool <N>"),
        ("--arrive-over 5m", "--timeout must be longer"),
    ] {
        let Output { status, stderr, .. } = bench(arguments).output().unwrap();
        let complaint = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(2) && complaint.contains(phrase), "{arguments}: {complaint}");
    }
    assert_fails(bench("--ranks 1 --server stock,python=/no/python"), "cannot run /no/python");
    assert_fails(bench("--ranks 1 --server muster,path=false"), "ended before it was ready");
}

#[test]
fn a_handshake_that_is_cut_off_is_tried_again() {
    let target = faulty_store::start(Fault::DropsThirdConnection);
    let report = report(&format!("--ranks 3 --target {target}"));
    assert_eq!(report["results"][0]["runs"][0]["connect_retries"], 1);
}

#[test]
fn one_rank_is_its_own_neighbor() {
    let table = printed(bench("--ranks 1 --scenario boot"));
    assert!(table.contains("\nboot, 1 rank\n") && table.contains(" barrier "), "{table}");
}

#[test]
fn a_target_that_keeps_its_keys_can_be_used_again() {
    let (_server, target) = start_musterd();
    // While a connection is open, the job is never reset.
    let mut bystander = muster_client::Client::connect(&target, &Default::default()).unwrap();
    bystander.add("bystander", 1).unwrap();
    for _ in 0..2 {
        let report = report(&format!("--ranks 20 --target {target}"));
        let result = &report["results"][0];
        assert_eq!(
            (&result["server"], &result["server_cpu_seconds"]),
            (&json!(target), &Value::Null)
        );
    }
    assert_eq!(bystander.check_in().unwrap(), 41);
}

#[test]
fn every_wrong_reply_is_caught() {
    for (fault, phrase) in [
        (Fault::StopsCounting("init/"), "the check-in miscounted"),
        (Fault::CorruptsValue("/id"), "the shared id came back wrong"),
        (Fault::CorruptsValue("address/2"), "rank 1 failed: the address of rank 2 came back wrong"),
        (Fault::StopsCounting("arrived"), "the barrier miscounted"),
        (Fault::OpensBarrierEarly, "the barrier opened early"),
    ] {
        assert_fails(bench(&format!("--ranks 3 --target {}", faulty_store::start(fault))), phrase);
    }
}

#[test]
fn a_store_that_hangs_runs_into_the_time_out() {
    let target = faulty_store::start(Fault::NeverReleases("/id"));
    let command = bench(&format!("--ranks 3 --timeout 500ms --target {target}"));
    assert_fails(command, "timed out with 0 of 3 ranks ready");
}

#[test]
fn a_target_that_does_not_listen_is_named() {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let target =
        std::net::SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
    let command = bench(&format!("--ranks 3 --target {target}"));
    assert_fails(command, &format!("cannot reach the target {target}"));
}

#[test]
fn a_low_soft_limit_is_raised_and_a_low_hard_one_is_explained() {
    assert!(printed(bench_under("-S -n 64", "--ranks 200")).contains("boot, 200 ranks"));
    assert_fails(bench_under("-n 300", "--ranks 200 --threads 1"), "is 300, and 478 are needed");
}

#[test]
fn the_server_dies_with_a_bench_that_is_killed() {
    let mut parent = bench("--ranks 2 --arrive-over 100s").spawn().unwrap();
    let children = format!("/proc/{0}/task/{0}/children", parent.id());
    let server = eventually(|| std::fs::read_to_string(&children).ok()?.trim().parse::<u32>().ok());
    parent.kill().unwrap();
    parent.wait().unwrap();
    // Nobody may be there to reap it, but a zombie has no command line.
    let command_line = || std::fs::read(format!("/proc/{server}/cmdline")).unwrap_or_default();
    eventually(|| command_line().is_empty().then_some(()));
}

#[track_caller]
fn eventually<T>(look: impl Fn() -> Option<T>) -> T {
    let pause = |_: &_| std::thread::sleep(Duration::from_millis(10));
    (0..6000).inspect(pause).find_map(|_| look()).expect("it never came about")
}
