use std::fs::File;
use std::io;

use serde_json::json;

use crate::support::{Expect, muster, serve};

#[test]
fn a_job_is_created_shown_listed_and_ended() {
    let server = serve();
    let create = "job create a --ranks 4 --network 10.0.0.0/8 --network 127.0.0.0/8 --no-spread";
    let job = muster(&server, &format!("{create} --no-tls --json")).json();
    assert_eq!(
        [&job["ranks"], &job["spread"], &job["tls"]],
        [&json!(4), &json!(false), &json!(false)]
    );
    assert_eq!(job["networks"], json!(["10.0.0.0/8", "127.0.0.0/8"]));
    assert_eq!(muster(&server, "job --json create a").json()["id"], job["id"]);

    let address = format!("127.0.0.1:{}", job["port"]);
    assert!(
        muster(&server, "job show a").succeeds().contains(&format!("\naddress     {address}\n"))
    );
    let row = |list: &str| {
        let table = muster(&server, list).succeeds();
        let row = table.lines().find(|row| row.starts_with("a "))?;
        assert_eq!(row.find(&address), table.find("ADDRESS"), "{table}");
        assert_eq!(row.find("0 B"), table.find("MEMORY"), "{table}");
        Some(row.to_string())
    };
    assert!(row("job list").unwrap().contains("running"));
    assert!(row("job list").unwrap().contains(" 0 B "));

    assert_eq!(muster(&server, "job end a").succeeds(), "ended a\n");
    assert_eq!(row("job list"), None);
    assert!(row("job list --ended").unwrap().contains("ended (requested)"));
    let why = muster(&server, "why a").succeeds();
    assert!(why.starts_with("No client has ever joined.\n\na ended (requested) at "), "{why}");
}

#[test]
fn reports_find_a_job_by_its_schedulers_id_and_suggest_near_names() {
    let server = serve();
    for name in ["train@alps.4815.0.0", "slurm-77_3.0.0@alps.80.0.0", "tune@slurm-16.mpi-1f"] {
        muster(&server, "job create").arg(name).succeeds();
    }
    muster(&server, "job end tune").succeeds();
    for (id, name) in
        [("4815", "train"), ("4815.0", "train"), ("77_3", "slurm-77_3.0.0"), ("16", "tune")]
    {
        for report in ["why", "job roster", "job timeline"] {
            let found = muster(&server, &format!("{report} {id} --json")).json();
            assert_eq!(found["job"]["name"], name);
        }
    }
    for id in ["481", "4815.1", "0"] {
        muster(&server, "why").arg(id).fails(3, &format!("no job named \"{id}\"\n"));
    }
    muster(&server, "why trian").fails(3, "did you mean train?");
    muster(&server, "job roster trian").fails(3, "did you mean train?");
}

#[test]
fn a_standing_job_goes_by_its_address_or_port() {
    let server = serve();
    let address = server.job_addresses()[0];
    for name in [address.to_string(), address.port().to_string()] {
        assert_eq!(
            muster(&server, &format!("why {name} --json")).json()["job"]["kind"],
            "standing"
        );
    }
}

#[test]
fn the_exit_status_tells_failures_apart() {
    let server = serve();
    muster(&server, "job create a --ranks 4").succeeds();
    muster(&server, "job create a --ranks 5").fails(5, "ranks");
    muster(&server, "job create b --network nowhere").fails(2, "nowhere");
    muster(&server, "job create b --tls --no-tls").fails(2, "--no-tls");
    muster(&server, "job show").arg("").fails(2, "NAME");
    muster(&server, "job list").env("MUSTER_RETRY_FOR", "soon").fails(2, "MUSTER_RETRY_FOR");
    for words in ["job show b", "job end b", "why b", "job end a?", "job show a/why"] {
        muster(&server, words).fails(3, "no job");
    }
}

#[test]
fn why_adds_the_newest_round_of_this_attempt() {
    let server = serve();
    let job = muster(&server, "job create a --json").json();
    assert!(muster(&server, "why a --json").json().get("round").is_none());

    let prefix = format!("a.{}.round-", &job["id"].as_str().unwrap()[..8]);
    for name in [&format!("{prefix}9"), &format!("{prefix}10"), "a.another.round-11"] {
        muster(&server, "job create").arg(name).succeeds();
    }
    let diagnosis = muster(&server, "why a --json").json();
    assert_eq!(diagnosis["job"]["name"], "a");
    assert_eq!(diagnosis["round"]["job"]["name"], format!("{prefix}10"));
    assert!(muster(&server, "why a").succeeds().contains(&format!("\n{prefix}10 is running")));
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let server = serve();
    for words in ["job list", "job list --json", "completions bash"] {
        let (_, closed) = io::pipe().unwrap();
        assert_eq!(muster(&server, words).stdout(closed).exits(0).1, "");
        let full = File::options().write(true).open("/dev/full").unwrap();
        muster(&server, words).stdout(full).fails(1, "cannot write");
    }
}

#[test]
fn every_shell_has_completions() {
    let server = serve();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        assert!(muster(&server, "completions").arg(shell).succeeds().contains("no-spread"));
    }
}
