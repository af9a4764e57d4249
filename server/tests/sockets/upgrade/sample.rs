//! `format-1.msgpack` is a state in the first hand-over format, with every kind of record in it, and
//! `format-2.msgpack` is the same with a launch. Every release must take over from both, so neither
//! the files nor what is expected of them may change.
//!
//! The test plays the old process, from the description in `docs/internals/formats.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use muster_wire::bootstrap::{self, CheckIn};
use muster_wire::paddle::{Numbering, Request, STOP_WAIT};
use muster_wire::relay::{Claim, Frame, Master, Notice, Report, Verdict};
use muster_wire::torch_npu::Kind;
use musterd::snapshot::Snapshot;
use rmpv::Value;
use rustix::event::epoll;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::json;

use super::dialects::{report, send_batch};
use crate::bootstrap::MAGIC;
use crate::harness::{Admin, Client, Musterd, PATIENCE, Setup, eventually, request};
use crate::old_pytorch::numbered;
use crate::{paddle, torch_npu, xgboost};

on_both_drivers!(
    the_stored_samples_are_taken_over_and_their_clients_finish,
    the_second_sample_keeps_its_launch,
);

const SAMPLES: [&[u8]; 2] =
    [include_bytes!("format-1.msgpack"), include_bytes!("format-2.msgpack")];
/// Where the sample's dials go. A port of the test's own is put in its place.
const DIALLED: &[u8] = b"127.0.0.1:55555";

fn decode(mut bytes: &[u8]) -> Value {
    rmpv::decode::read_value(&mut bytes).unwrap()
}

/// Every leaf, as its path and its value.
fn leaves(path: &str, value: &Value) -> BTreeSet<String> {
    let below = |step: &dyn std::fmt::Display, value| leaves(&format!("{path}/{step}"), value);
    match value {
        Value::Map(fields) if !fields.is_empty() => {
            fields.iter().flat_map(|(name, it)| below(name, it)).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().flat_map(|(at, it)| below(&at, it)).collect()
        }
        leaf => [format!("{path} = {leaf:?}")].into(),
    }
}

/// A field that has been renamed or removed would otherwise be passed over in silence.
#[test]
fn no_field_of_a_stored_sample_is_lost_in_reading() {
    for sample in SAMPLES {
        let mut rewritten = Vec::new();
        Snapshot::read(sample).unwrap().write(&mut rewritten).unwrap();
        let (stored, kept) = (leaves("", &decode(sample)), leaves("", &decode(&rewritten)));
        assert_eq!(stored.difference(&kept).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn an_option_of_a_later_release_is_refused_only_in_a_running_job() {
    let with_new_option = |path: &[&str]| {
        let mut state = decode(SAMPLES[0]);
        let options = path.iter().fold(&mut state, |value, step| match value {
            Value::Map(it) => &mut it.iter_mut().find(|it| it.0.as_str() == Some(step)).unwrap().1,
            Value::Array(items) => &mut items[0],
            other => panic!("{other} has no {step}"),
        });
        let Value::Map(options) = options else { panic!("{options} is no record") };
        options.push(("novelty".into(), true.into()));
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &state).unwrap();
        Snapshot::read(&bytes[..]).map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(with_new_option(&["history", "0", "options"]), Ok(()));
    assert!(with_new_option(&["leases", "0", "job", "options"]).unwrap_err().contains("novelty"));
}

/// The far ends of the sockets that were handed over.
struct Peers {
    admin: Admin,
    ports: BTreeMap<String, SocketAddr>,
    /// By the port of the connection's `peer` in the sample.
    clients: BTreeMap<u16, Client>,
    dialled: TcpListener,
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn hand_over(setup: Setup, format: u32) -> (Musterd, Peers) {
    let stored = SAMPLES[format as usize - 1];
    let (sample, (admin, admin_address), (dialled, to)) = (decode(stored), listen(), listen());
    let place = |value: &Value| value.as_u64().unwrap();
    let mut descriptors = BTreeMap::<_, OwnedFd>::from([
        (place(&sample["admin"]), admin.into()),
        (place(&sample["arrivals"]), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap()),
    ]);
    let (mut ports, mut clients) = (BTreeMap::new(), BTreeMap::new());
    for lease in sample["leases"].as_array().unwrap() {
        let (listener, address) = listen();
        for connection in lease["sockets"]["connections"].as_array().unwrap() {
            let peer: SocketAddr = connection["peer"].as_str().unwrap().parse().unwrap();
            clients.insert(peer.port(), Client::connect(address));
            let (socket, _): (TcpStream, _) = listener.accept().unwrap();
            socket.set_nonblocking(true).unwrap();
            descriptors.insert(place(&connection["socket"]), socket.into());
        }
        listener.set_nonblocking(true).unwrap();
        descriptors.insert(place(&lease["sockets"]["listener"]), listener.into());
        ports.insert(lease["job"]["name"].as_str().unwrap().into(), address);
    }
    let mut state = stored.to_vec();
    for at in (0..stored.len()).filter(|&at| stored[at..].starts_with(DIALLED)) {
        state[at..][..DIALLED.len()].copy_from_slice(to.to_string().as_bytes());
    }

    let (mut channel, theirs) = UnixStream::pair().unwrap();
    let server = Musterd::spawn(
        setup.command(&[]).env("MUSTERD_HANDOVER", "1").stdin(OwnedFd::from(theirs)),
    );
    channel.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut words = BufReader::new(channel.try_clone().unwrap()).lines();
    let mut hear =
        || serde_json::from_str::<serde_json::Value>(&words.next().unwrap().unwrap()).unwrap();
    assert!(hear()["ready"]["formats"].as_array().unwrap().contains(&json!(format)));
    let count = descriptors.len() as u32;
    channel
        .write_all(&[&b"musterd\n"[..], &format.to_le_bytes(), &count.to_le_bytes()].concat())
        .unwrap();
    for descriptor in descriptors.into_values() {
        let (mut space, batch) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&batch));
        sendmsg(&channel, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
    }
    channel.write_all(&state).unwrap();
    assert_eq!(hear(), json!({"accepted": {"notes": []}}));
    channel.write_all(b"C").unwrap();
    assert_eq!(hear(), json!({"serving": {}}));
    (server, Peers { admin: Admin(admin_address), ports, clients, dialled })
}

impl Peers {
    fn take<const N: usize>(&mut self, ports: [u16; N]) -> [Client; N] {
        ports.map(|port| self.clients.remove(&port).unwrap())
    }
}

fn the_second_sample_keeps_its_launch(setup: Setup) {
    let (_server, mut peers) = hand_over(setup, 2);
    let (api, [mut link]) = (peers.admin.api(None), peers.take([231]));
    let job = api.get("/v1/jobs/store@slurm.7.0.0");
    assert_eq!(json!([job["launch_id"], job["closed"]]), json!(["slurm.7.0.0", true]));
    assert_eq!(api.get("/v1/jobs/earlier/why")["job"]["launch_id"], "slurm.6.0.0");
    assert!(api.why("store").contains("Rank 3's command exited with status 17, on node-1."));

    let master = Master { host: "node-0".into(), port: 29500, address: [192, 0, 2, 7].into() };
    for (rank, verdict) in [
        (0, Verdict::Taken { has_succeeded: false }),
        (2, Verdict::Taken { has_succeeded: true }),
        (3, Verdict::Taken { has_succeeded: false }),
        (1, Verdict::Granted(Some(master.clone()))),
    ] {
        let claim = Claim { rank: Some(rank), ..Claim::default() };
        let asked = Report::Claim { launcher: 9, claim, asks: 0 };
        report(&mut link, &asked, &[Notice::Verdict { launcher: 9, verdict }]);
    }
    for (host, is_admitted) in [(master.address, true), ([192, 0, 2, 8].into(), false)] {
        report(&mut link, &Report::Admit(host), &[Notice::Admission { host, is_admitted }]);
    }
}

fn the_stored_samples_are_taken_over_and_their_clients_finish(setup: Setup) {
    (1..=2).for_each(|format| take_over_and_finish(setup, format));
}

fn take_over_and_finish(setup: Setup, format: u32) {
    let (_server, mut peers) = hand_over(setup, format);
    check_the_records(&peers, if format == 1 { 1 } else { 3 });
    finish_pytorch(&mut peers);
    finish_those_that_waited_for_the_same_key(&mut peers);
    finish_xgboost(&mut peers);
    finish_bootstrap(&mut peers);
    see_off_those_that_were_leaving(&mut peers);
    assert!(peers.clients.is_empty());

    ["store", "meetings"].into_iter().for_each(|job| peers.admin.end(job));
    for gauge in ["muster_connections", "muster_waiters", "muster_keys", "muster_memory_bytes"] {
        peers.admin.await_metric(gauge, 0);
    }
}

fn check_the_records(peers: &Peers, holds: u32) {
    let api = peers.admin.api(None);
    let job = api.get("/v1/jobs/store");
    let shown =
        ["id", "tenant", "port", "ranks", "networks", "holds", "created_at"].map(|it| &job[it]);
    let expected = json!([
        "00000000000000b2",
        "vision",
        20001,
        8,
        ["127.0.0.0/8"],
        holds,
        "2026-01-01T00:00:00Z"
    ]);
    assert_eq!(json!(shown), expected);
    assert_eq!(api.get("/v1/jobs/store/credential")["credential"], "0123456789abcdef".repeat(2));
    let why = api.get("/v1/jobs/store/why").to_string();
    for text in [
        "192.0.2.1",
        "192.0.2.2",
        "given/up",
        "out of memory",
        "nobody else came",
        "not a number",
        "node-1",
    ] {
        assert!(why.contains(text), "{text} is not in {why}");
    }
    assert_eq!(api.why("earlier"), "Rank 1 is missing.");
    assert_eq!(api.get("/v1/jobs/29500")["kind"], "standing");
    assert_eq!(peers.admin.metric(r#"muster_tenant_quota{tenant="vision",resource="keys"}"#), 1000);
    assert_eq!(peers.admin.metric("muster_free_ports"), 8000 - 3);
    assert_eq!(peers.admin.metric("muster_draining"), 1);
}

fn finish_pytorch(peers: &mut Peers) {
    let [mut silent, mut ambiguous, mut released, mut arrived, mut consumer, mut midway] =
        peers.take([101, 102, 103, 104, 105, 106]);
    silent.send(request().validate()).sync();
    ambiguous.write(&request().validate().bytes()[1..]);
    ambiguous.sync();
    released.expect_release().sync();

    assert_eq!(midway.read(28), b"the rest of a value, and end");
    midway.write(&request().add("count", 1).bytes()[3..]);
    assert_eq!(midway.number(), 42);
    assert_eq!(midway.get("shared"), b"sent:the rest of a value, and");
    assert_eq!(
        (midway.send(request().queue_pop("full")).number(), midway.blob()),
        (2, b"item".to_vec())
    );

    consumer.sync();
    silent.send(request().queue_push("queue", "item"));
    consumer.expect_release();
    arrived.sync();
    silent.send(request().barrier("barrier", 2)).expect_release();
    arrived.expect_release();
}

fn finish_those_that_waited_for_the_same_key(peers: &mut Peers) {
    let [pytorch, v2_0, v2_1, renumbered] = &mut peers.take([201, 202, 203, 204]);
    let [current, held, starting, started] = &mut peers.take([211, 212, 213, 214]);
    let [proxy, link] = &mut peers.take([221, 231]);
    assert_eq!(held.read(4), STOP_WAIT);
    pytorch.sync();
    Client::join(peers.ports["store"]).send(request().set("/late", "v")).sync();

    for client in [&mut *pytorch, v2_0, v2_1, renumbered] {
        client.expect_release();
    }
    v2_0.write(numbered(8, request().delete_key("shared")));
    assert_eq!(v2_0.number(), 1);
    v2_1.write(numbered(2, request().get("/late")));
    assert_eq!(v2_1.blob(), b"v");

    assert_eq!(current.read(4), STOP_WAIT);
    assert_eq!(paddle::fetch(held, Numbering::Legacy, b"/late"), b"v");
    for client in [starting, started] {
        paddle::send(client, Numbering::Current, Request::Add { key: b"count", delta: 0 });
        assert_eq!(client.number(), 42);
    }

    assert_eq!(torch_npu::read_reply(proxy), torch_npu::message(Kind::Wait, 5, &[], &[&[0]]));
    assert_eq!(link.read(9), Frame::release(7, 1));
    send_batch(link, request().set("/other", "").bytes(), &Frame::release(8, 2));
}

fn finish_xgboost(peers: &mut Peers) {
    let [mut greeting, mut listening, mut waiting, mut answered, mut done] =
        peers.take([301, 302, 303, 304, 305]);
    assert_eq!(greeting.read(4), muster_wire::xgboost::MAGIC);
    assert_eq!(xgboost::receive(&mut answered), json!({"host": "192.0.2.9", "port": 9, "rank": 1}));
    assert_eq!(done.read_until_closed(), b"");
    assert_eq!(xgboost::start(&mut listening, 1, 1), 2);
    assert_eq!(xgboost::receive(&mut waiting)["port"], 40_001);
    assert_eq!(xgboost::receive(&mut listening)["port"], 40_000);
}

fn finish_bootstrap(peers: &mut Peers) {
    let ([mut rank], dial_back) = (peers.take([401]), peers.dialled.local_addr().unwrap());
    let check_in = CheckIn {
        magic: MAGIC,
        rank: 1,
        ranks: 2,
        is_ordinary: true,
        dial_back,
        contact: &[b'1'; 28],
    };
    rank.write(&check_in.encode()[8..]);
    peers.dialled.set_nonblocking(true).unwrap();
    let mut heard = BTreeSet::new();
    let contacts = [b'0', b'1'].map(|byte| bootstrap::message(MAGIC, &[byte; 28]));
    eventually(
        "what was dialled",
        contacts.into_iter().chain([b"queued".into()]).collect(),
        || {
            heard.extend(
                peers.dialled.accept().map(|(socket, _)| Client::over(socket).read_until_closed()),
            );
            heard.clone()
        },
    );
}

fn see_off_those_that_were_leaving(peers: &mut Peers) {
    let [mut dial] = peers.take([501]);
    assert_eq!(dial.read_until_closed(), b"dialled");
    for mut client in peers.take([502, 503, 504, 505, 506, 507]) {
        assert_eq!(client.read_until_closed(), b"");
    }
    assert_eq!(Client::join(peers.ports["store"]).get("last"), b"words");
    for (reason, count) in [("tls", 1), ("quota", 1), ("memory", 1)] {
        let series = format!("muster_refusals_total{{reason=\"{reason}\"}}");
        assert_eq!(peers.admin.metric(&series), count, "{reason}");
    }
}
