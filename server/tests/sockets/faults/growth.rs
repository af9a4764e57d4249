//! Requests that would take all memory, against the real process.

use std::io::Write;
use std::net::SocketAddr;

use super::{Bystander, refusals};
use crate::harness::{Admin, Client, Musterd, Setup, noise, request};

on_both_drivers!(
    a_tiny_request_for_a_huge_reply_costs_little,
    values_queues_waits_and_replies_stop_growing_at_the_cap,
);

const MEMORY_MAX: u64 = 16 << 20;
/// The cap, as much again for the allocator, and the process itself with its buffer rings.
const RESIDENT_BYTES_MAX: u64 = 2 * MEMORY_MAX + (48 << 20);

fn start(setup: Setup) -> (Musterd, Admin, Bystander) {
    let mut server = Musterd::spawn(&mut setup.command(&["--memory-max", &MEMORY_MAX.to_string()]));
    let admin = server.admin();
    (server, admin, Bystander::lease(admin))
}

fn a_tiny_request_for_a_huge_reply_costs_little(setup: Setup) {
    let (mut server, admin, mut bystander) = start(setup);
    let (mut greedy, value) = ([server.address(); 8].map(Client::join), noise(0, 4 << 20));
    greedy[0].send(request().set("k", &value)).sync();
    // 9 KB for 4 GiB, and each asks four times.
    let asking = request().multi_get(&["k"; 1024]).bytes().repeat(4);
    for client in &mut greedy {
        client.write(&asking);
        assert!(client.blob() == value && client.blob() == value);
        bystander.works();
    }
    assert_eq!(refusals(admin, "memory"), 0);
    assert!(server.peak_resident_bytes() < RESIDENT_BYTES_MAX);
    bystander.lost_nothing();
}

/// Sends each round's requests until the server hangs up.
fn flood(job: SocketAddr, bystander: &mut Bystander, requests: impl Fn(usize) -> Vec<u8>) {
    let (mut culprit, mut written) = (Client::join(job), 0);
    for round in 0.. {
        let bytes = requests(round);
        if culprit.socket.write_all(&bytes).is_err() {
            break;
        }
        written += bytes.len() as u64;
        assert!(written < 16 * MEMORY_MAX, "the server never refused");
        bystander.works();
    }
}

fn values_queues_waits_and_replies_stop_growing_at_the_cap(setup: Setup) {
    let (server, admin, mut bystander) = start(setup);
    let piece = noise(0, 100_000);
    let awaited: Vec<_> = (0..100_000).map(|key| key.to_string()).collect();
    let endless: [&dyn Fn(usize) -> Vec<u8>; 6] = [
        &|_| request().append("log", &piece).take(),
        &|_| request().queue_push("queue", &piece).take(),
        &|_| request().queue_push("queue", "").bytes().repeat(10_000),
        &|round| request().set(round.to_string(), &piece).take(),
        &|_| request().wait(&awaited).take(),
        &|_| request().set("k", [0; 100]).multi_get(&vec!["k"; 500_000]).take(),
    ];
    for (refused, requests) in (1..).zip(endless) {
        let job = admin.lease("culprit", serde_json::json!({}));
        let mut peer = Client::join(job);
        peer.send(request().set("acknowledged", "kept")).sync();
        flood(job, &mut bystander, requests);
        assert_eq!(refusals(admin, "memory"), refused);
        assert!(admin.metric("muster_memory_bytes") <= MEMORY_MAX);
        assert_eq!(peer.get("acknowledged"), b"kept");
        admin.end("culprit");
    }
    let peak = server.peak_resident_bytes();
    assert!(peak < RESIDENT_BYTES_MAX, "{peak}");
    bystander.lost_nothing();
}
