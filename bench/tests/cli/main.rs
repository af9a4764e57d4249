//! The `bench` binary, as an operator runs it.

mod faulty_store;

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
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

#[track_caller]
fn assert_fails(mut command: Command, phrase: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&stderr);
    assert!(complaint.contains(phrase), "{phrase:?} is not in {complaint:?}");
    assert_eq!((status.code(), stdout), (Some(1), vec![]));
}

fn assert_boots_on(io: &str) {
    let mut report = report(&format!("--ranks 600 --io {io}"));
    assert!(report["ready_seconds"].take().is_f64());
    assert!(report["connect_retries"].take().is_u64());
    let phases = report["phases"].take();
    let rest = json!({
        "scenario": "boot", "ranks": 600, "target": null, "server_io": io, "generator_io": io,
        "ready_seconds": null, "connect_retries": null, "phases": null,
    });
    assert_eq!(report, rest);

    let phases = phases.as_array().unwrap();
    let names = Vec::from_iter(phases.iter().map(|phase| &phase["name"]));
    assert_eq!(names, ["connect", "check_in", "get_id", "get_neighbor", "barrier"]);
    for phase in phases {
        let figures = ["p50_seconds", "p90_seconds", "p99_seconds", "max_seconds"];
        assert!(figures.map(|name| phase[name].as_f64().unwrap()).is_sorted(), "{phase}");
    }
}

#[test]
fn ranks_boot_on_uring() {
    assert_boots_on("uring");
}

#[test]
fn ranks_boot_on_epoll() {
    assert_boots_on("epoll");
}

#[test]
fn one_rank_is_its_own_neighbor() {
    let table = printed(bench("--ranks 1 --scenario boot"));
    assert!(table.starts_with("boot: 1 ranks ready in "), "{table}");
    assert!(table.lines().last().unwrap().starts_with("barrier "), "{table}");
}

#[test]
fn a_target_that_keeps_its_keys_can_be_used_again() {
    let server = musterd::Server::start(musterd::Settings::ephemeral()).unwrap();
    let target = server.job_addresses()[0].to_string();
    // While a connection is open, the job is never reset.
    let mut bystander = muster_client::Client::connect(&target, &Default::default()).unwrap();
    bystander.add("bystander", 1).unwrap();
    for _ in 0..2 {
        let report = report(&format!("--ranks 20 --target {target}"));
        assert_eq!((&report["target"], &report["server_io"]), (&json!(target), &Value::Null));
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
    assert!(printed(bench_under("-S -n 64", "--ranks 200")).contains("200 ranks ready"));
    assert_fails(bench_under("-n 300", "--ranks 200"), "is 300, and 456 are needed");
}

/// A shell stands in for bench, which might finish before it could be killed.
#[test]
fn the_server_dies_with_a_parent_that_is_killed() {
    let script = "\"$0\" --serve-for-parent $$ --listen 127.0.0.1:0 --admin 127.0.0.1:0 & wait";
    let mut parent =
        Command::new("sh").args(["-c", script, BENCH]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(parent.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains(" ready ")));
    parent.kill().unwrap();
    parent.wait().unwrap();

    // The log ends when the last process that can write to it does.
    let (ended, end) = mpsc::channel();
    std::thread::spawn(move || ended.send(log.count()));
    assert!(end.recv_timeout(Duration::from_secs(30)).is_ok(), "the server lives on");
}

#[test]
fn the_server_does_not_start_for_a_parent_that_has_gone() {
    let command = bench("--serve-for-parent 0 --listen 127.0.0.1:0 --admin 127.0.0.1:0");
    assert_fails(command, "bench has gone");
}
