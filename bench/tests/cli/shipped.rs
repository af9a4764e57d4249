//! `--target` against a server that has the packaged settings file.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_fails, bench, column, jobs_of, printed};

const SETTINGS: &str = include_str!("../../../deploy/muster.toml");

/// The lines that an operator turns on for TLS and a tenant, which the chart sets too.
const FOR_A_CLUSTER: [&str; 5] =
    ["tls_cert", "tls_key", "admin_tls", "[tenants.vision]", "token_file"];

struct Installed {
    server: Child,
    folder: TempDir,
    admin: String,
}

impl Installed {
    fn start(turned_on: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let uncomment =
            |text: String, start| text.replace(&format!("\n#{start}"), &format!("\n{start}"));
        write("muster.toml", &turned_on.iter().fold(SETTINGS.into(), uncomment));
        for holder in ["operator", "metrics", "vision"] {
            write(&format!("{holder}.token"), &format!("the-secret-token-of-{holder}\n"));
        }
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        write("server.pem", &made.cert.pem());
        write("server.key", &made.signing_key.serialize_pem());

        let flags = "--listen 127.0.0.1:0 --admin 127.0.0.1:0 --state-dir state --log-format json";
        let mut server = bench(&format!("--as-musterd --config muster.toml {flags}"));
        let mut server = server.current_dir(&folder).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map_while(Result::ok);
        let ready = log.by_ref().inspect(|it| println!("{it}")).find(|it| it.contains("\"ready\""));
        std::thread::spawn(|| log.count());
        let ready: Value = serde_json::from_str(&ready.expect("it did not start")).unwrap();
        Self { server, folder, admin: ready["admin"].as_str().unwrap().into() }
    }

    fn bench(&self, arguments: &str) -> Command {
        let mut command = bench(arguments);
        command.current_dir(&self.folder);
        command
    }

    /// Also fails if bench never had a job.
    fn assert_no_job_is_left(&self, flags: &str) {
        let flags = format!("{flags} --token-file operator.token");
        let mut jobs = jobs_of(&self.admin, &flags, self.folder.path());
        jobs.retain(|job| job["kind"] == "leased");
        assert!(!jobs.is_empty() && jobs.iter().all(|job| job["state"] == "ended"), "{jobs:?}");
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

#[test]
fn the_admin_address_and_a_token_are_enough() {
    let installed = Installed::start(&[]);
    let load = format!("--ranks 4 --target http://{}", installed.admin);
    assert_fails(installed.bench(&load), "set MUSTER_TOKEN or give --token-file");
    assert_fails(installed.bench(&format!("{load} --token-file no")), "cannot read --token-file");
    let table = printed(installed.bench(&format!("{load} --token-file operator.token --pool 9")));
    assert!(table.contains("Nothing. bench cannot see a target's CPU"), "{table}");
    installed.assert_no_job_is_left("");
}

#[test]
fn a_tenant_runs_storms_over_tls_on_jobs_that_are_closed() {
    let installed = Installed::start(&FOR_A_CLUSTER);
    let target = format!("--target https://{} --token-file vision.token", installed.admin);
    assert_fails(installed.bench(&format!("--ranks 4 {target}")), "name the server's authority");
    for (load, protection) in [
        ("--quiet-job 2", Value::Null),
        ("--scenario boot,launch", "journal".into()),
        ("--relay-processes", "journal".into()),
    ] {
        let mut command = installed.bench(&format!("--ranks 9 {load} {target} --json"));
        command.env("MUSTER_CA", "server.pem");
        let report: Value = serde_json::from_str(&printed(command)).unwrap();
        let runs = column(&report["results"], "runs");
        assert!(runs.iter().all(|runs| runs[0]["protection"] == protection), "{load}: {runs:?}");
    }
    installed.assert_no_job_is_left("--ca server.pem");
}

#[test]
fn slices_meet_in_a_job_of_their_own() {
    let installed = Installed::start(&FOR_A_CLUSTER);
    let access = "--token-file vision.token --ca server.pem";
    let load = format!("--scenario launch --ranks 20 --target https://{}", installed.admin);
    let slice = |rest: &str| installed.bench(&format!("{load} {access} --meet a --slice {rest}"));
    assert_fails(slice("1/2"), "give every slice the same --network");
    std::thread::scope(|scope| {
        for index in 1..=2 {
            scope.spawn(move || printed(slice(&format!("{index}/2 --network 127.0.0.1"))));
        }
    });
    installed.assert_no_job_is_left("--ca server.pem");
}
