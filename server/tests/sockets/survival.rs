//! The real binary's journal files.
//!
//! `format-1.journal` has every kind of entry about keys and sessions, after a checkpoint that has a session. Every release
//! must recover it, so neither the file nor what is expected of it may change.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::{fs, thread};

use muster_wire::relay::{Control, Frame, Hello, Notice, Record, VERSION, Verdict};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    Client, REACTORS, Restartable, Setup, all_at_once, eventually, noise, port_of, relay_to,
    request,
};

on_both_drivers!(
    the_stored_journal_is_recovered_and_its_session_resumes,
    a_journal_grows_with_its_keys_and_not_with_its_age,
    links_that_race_on_several_reactors_are_replayed_in_the_order_they_were_served,
);

const SAMPLE: &[u8] = include_bytes!("format-1.journal");
const HEADER_BYTES: usize = 36;
const WELCOME_BYTES: usize = 1 + 4 + 4 * 8 + 1;

fn started_with(setup: Setup, journal: &[u8]) -> Restartable {
    let mut server = Restartable::new(setup, &[]);
    fs::create_dir(server.folder()).unwrap();
    fs::write(server.folder().join("sample.journal"), journal).unwrap();
    server.start();
    server
}

fn the_stored_journal_is_recovered_and_its_session_resumes(setup: Setup) {
    let server = started_with(setup, SAMPLE);
    let api = server.admin.api(None);
    let job = api.get("/v1/jobs/sample@first");
    let expected = json!({ "ranks": 3, "networks": ["127.0.0.0/8"], "holds": 1, "waiters": 3, "recoveries": 2 });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(field, it)| assert_eq!(job[field], *it, "{field}"));

    let credential = api.get("/v1/jobs/sample@first/credential")["credential"].clone();
    let (credential, mut opening) = (credential.as_str().unwrap().as_bytes(), Vec::new());
    Hello { version: VERSION, credential, host: b"node" }.encode(&mut opening);
    Control::Resume { session: 7, frames: 2 }.encode(&mut opening);
    let mut link = Client::connect(port_of(&job));
    link.write(opening);
    link.read(WELCOME_BYTES);
    let number = |it: i64| [&Frame::REPLY[..], &it.to_le_bytes()].concat();
    let missed = [
        Frame::Resumed { applied: 526 }.encode(),
        Notice::Verdict { launcher: 0, verdict: Verdict::Granted(None) }.encode(),
        number(1),
        number(5),
        Frame::REPLY.into(),
        number(1),
        [number(2), 1_u64.to_le_bytes().into(), b"a".into()].concat(),
        Frame::REPLY.into(),
        Frame::REPLY.into(),
        Frame::REPLY.into(),
        Frame::Ticket { id: 0, ticket: 0 }.encode(),
        [number(8), b"headtail".into()].concat(),
        Frame::ACK.into(),
    ];
    assert_eq!(link.read(missed.concat().len()), missed.concat());

    let mut rank = Client::join(port_of(&job));
    let values =
        ["count", "log", "gone", "left", "stale"].map(|key| rank.send(request().get(key)).blob());
    assert_eq!(values, [&b"5"[..], b"headtail", b"", b"0", b""]);
    assert_eq!(rank.send(request().queue_len("stock")).number(), 1);
    rank.send(request().set("awaited", "")).sync();
    assert_eq!(link.read(9), Frame::release(1, 2));
    rank.send(request().barrier("pair", 2)).expect_release();
    assert_eq!(link.read(9), Frame::release(2, 1));
}

fn a_journal_grows_with_its_keys_and_not_with_its_age(setup: Setup) {
    let mut server = Restartable::new(setup, &[]);
    server.start();
    let job = server.admin.api(None).create("job", json!({ "launch": { "relayed": true } }));
    let relay = relay_to(&job);
    let mut rank = Client::join(relay.address);
    for round in 0..256 {
        rank.send(request().set("key", noise(round, 64 << 10))).sync();
    }
    let file = server.folder().join(format!("{}.journal", job["id"].as_str().unwrap()));
    eventually("its being short", true, || fs::metadata(&file).unwrap().len() < 2 << 20);

    // A stop leaves the job for the next process too.
    let process = server.process.as_mut().unwrap();
    process.signal(Signal::TERM);
    assert!(process.exit_status().success());
    server.start();
    assert!(rank.send(request().get("key")).blob() == noise(255, 64 << 10));
}

/// Appends show any other order, and a wait that is replayed after its key fails the recovery.
fn links_that_race_on_several_reactors_are_replayed_in_the_order_they_were_served(setup: Setup) {
    const BATCHES: u32 = 20;
    const ROUNDS: u32 = 50;
    let mut server =
        Restartable::new(setup, &["--reactors", &REACTORS.to_string(), "--spread-after=0"]);
    server.start();
    let job = server.admin.api(None).create("job", json!({ "launch": { "relayed": true } }));
    let mut links = Vec::from_iter((0..REACTORS as u64).map(|session| {
        let (mut link, mut bytes) = (Client::connect(port_of(&job)), Vec::new());
        Hello { version: VERSION, credential: b"", host: b"node" }.encode(&mut bytes);
        let opening = [Control::Open { session }, Control::Join { rank: None }];
        opening.iter().for_each(|record| record.encode(&mut bytes));
        link.write(bytes);
        link.read(WELCOME_BYTES);
        link
    }));
    all_at_once(&mut links, |own, link| {
        for batch in 0..BATCHES {
            let mut bytes = Vec::new();
            for round in batch * ROUNDS..(batch + 1) * ROUNDS {
                let gate = |of: usize| format!("{}/{round}/gate", of % REACTORS);
                bytes.extend(request().append("log", [own as u8]).set(gate(own), "").bytes());
                Record::encode_park(round, 2, &mut bytes);
                bytes.extend(request().wait(&[gate(own + 1)]).bytes());
            }
            link.write(bytes);
            link.read(ROUNDS as usize * (Frame::REPLY.len() + Frame::release(0, 2).len()));
        }
    });

    let log = || Client::join(port_of(&job)).get("log");
    let before = log();
    assert_eq!(before.len(), REACTORS * (BATCHES * ROUNDS) as usize);
    server.start();
    assert_eq!(server.admin.api(None).get("/v1/jobs/job")["waiters"], 0);
    assert!(log() == before);
}

fn any_driver() -> Setup {
    Setup { io: musterd::settings::IoChoice::Auto, layout: crate::harness::Layout::AtHome }
}

#[test]
fn a_resume_that_a_later_link_has_overtaken_costs_only_its_own_link() {
    let mut server = Restartable::new(any_driver(), &[]);
    server.start();
    let api = server.admin.api(None);
    let job = api.create("job", json!({ "launch": { "relayed": true } }));
    let credential = job["link"]["credential"].as_str().unwrap().as_bytes();
    let link = |records: &[Control]| {
        let (mut link, mut bytes) = (Client::connect(port_of(&job)), Vec::new());
        Hello { version: VERSION, credential, host: b"node" }.encode(&mut bytes);
        records.iter().for_each(|record| record.encode(&mut bytes));
        link.write(bytes);
        link.read(WELCOME_BYTES);
        link
    };
    let mut good = link(&[Control::Open { session: 7 }, Control::End]);
    assert_eq!(good.read(1), Frame::ACK);
    let mut finish_a_batch = |frames| {
        let mut bytes = Vec::new();
        [Control::Seen { frames }, Control::End].iter().for_each(|it| it.encode(&mut bytes));
        good.write(bytes);
        assert_eq!(good.read(1), Frame::ACK);
    };
    finish_a_batch(1);

    let goodbye =
        Frame::Goodbye { cause: b"a later link has resumed this node's session" }.encode();
    assert_eq!(link(&[Control::Resume { session: 7, frames: 0 }]).read(goodbye.len()), goodbye);
    finish_a_batch(2);
    assert_eq!(api.get("/v1/jobs/job")["id"], job["id"]);
}

#[test]
fn holds_and_ranks_are_kept_from_the_moment_they_are_answered() {
    let mut server = Restartable::new(any_driver(), &[]);
    server.start();
    let api = server.admin.api(None);
    api.create("job", json!({ "launch": { "relayed": true }, "hold": { "id": "first" } }));
    for (method, path, body, holds, ranks) in [
        ("PUT", "/v1/jobs/job/holds/second", json!({}), 2, json!(null)),
        ("PUT", "/v1/jobs/job", json!({ "ranks": 8 }), 2, json!(8)),
        ("DELETE", "/v1/jobs/job/holds/first", json!({}), 1, json!(8)),
    ] {
        assert_eq!(api.call(method, path, body).0, 200);
        server.start();
        let job = api.get("/v1/jobs/job");
        assert_eq!((&job["holds"], &job["ranks"]), (&json!(holds), &ranks), "{method} {path}");
    }
}

/// As a killed process's ring does, for a moment after that process has exited.
#[test]
fn a_port_that_is_held_at_the_start_is_waited_for() {
    let mut server = Restartable::new(any_driver(), &[]);
    server.start();
    let job = server.admin.api(None).create("job", json!({ "launch": { "relayed": true } }));
    for port in [port_of(&job).port(), 29500] {
        server.process = None;
        let (address, mut holder) = ((server.admin.0.ip(), port), None);
        eventually("the port's being free", true, || {
            holder = TcpListener::bind(address).ok();
            holder.is_some()
        });
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(500));
            drop(holder);
        });
        server.start();
        assert_eq!(server.admin.api(None).get("/v1/jobs/job")["port"], job["port"]);
    }
}

#[test]
fn a_torn_tail_is_passed_over() {
    let server = started_with(any_driver(), &[SAMPLE, &SAMPLE[HEADER_BYTES..][..100]].concat());
    assert_eq!(server.admin.api(None).get("/v1/jobs/sample@first")["waiters"], 3);
}

#[test]
fn a_journal_of_another_boot_or_a_later_release_is_refused_and_only_the_latter_is_kept() {
    let mut of_another_boot = SAMPLE.to_vec();
    of_another_boot[HEADER_BYTES - 1] = 1;
    let sum = crc32fast::hash(&of_another_boot[4..HEADER_BYTES]);
    of_another_boot[..4].copy_from_slice(&sum.to_le_bytes());
    let mut of_a_later_release = SAMPLE.to_vec();
    of_a_later_release[HEADER_BYTES + 8] = 99;

    for (journal, cause, is_kept) in
        [(of_another_boot, "the host went down", false), (of_a_later_release, "format 99", true)]
    {
        let mut server = started_with(any_driver(), &journal);
        let line = server.process.as_mut().unwrap().logged("cannot use a journal");
        assert!(line["error"].as_str().unwrap().contains(cause), "{line}");
        assert_eq!(server.admin.metric("muster_recovery_failures_total"), 1);
        assert_eq!(server.folder().join("sample.journal").exists(), is_kept);
    }
}

#[test]
fn a_folder_that_anyone_can_write_is_not_read() {
    let mut server = started_with(any_driver(), SAMPLE);
    fs::set_permissions(server.folder(), fs::Permissions::from_mode(0o777)).unwrap();
    server.start().logged("cannot use the state folder");
    assert_eq!(server.admin.api(None).call("GET", "/v1/jobs/sample", json!({})).0, 404);
}
