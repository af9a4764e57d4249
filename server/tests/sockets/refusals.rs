//! Bad input costs its sender the connection, and nobody else anything.

use std::collections::HashMap;

use muster_wire::pytorch::Opcode;

use crate::harness::{Client, Setup, noise, request};

in_every_setup!(
    bad_input_closes_that_connection_alone_and_is_counted_by_reason,
    an_announced_size_costs_nothing_until_it_arrives,
    replies_from_before_a_refusal_are_still_sent,
    a_request_past_the_memory_limit_is_refused_and_forgotten,
    a_host_outside_the_jobs_networks_is_refused,
);

fn refusals(reason: &str) -> String {
    format!("muster_refusals_total{{reason=\"{reason}\"}}")
}

/// A handshake, then the start of a request: its opcode and sizes, with nothing after them.
fn announce(opcode: Opcode, sizes: &[u64]) -> Vec<u8> {
    let sizes = sizes.iter().flat_map(|size| size.to_le_bytes());
    request().validate().take().into_iter().chain([opcode as u8]).chain(sizes).collect()
}

fn bad_input_closes_that_connection_alone_and_is_counted_by_reason(setup: Setup) {
    let server = setup.start();
    let mut bystander = server.rank();
    bystander.send(request().set("text", "abc").set("most", i64::MAX.to_string()));
    bystander.send(request().wait(&["end"])).sync();
    let bytes_before = server.admin.metric("muster_memory_bytes");

    let mut counts = HashMap::<_, u64>::new();
    for (reason, input) in [
        ("unknown_protocol", b"\xffjunk".to_vec()),
        ("http", b"GET /metrics HTTP/1.1\r\n\r\n".to_vec()),
        ("malformed", [request().validate().bytes(), &[19]].concat()),
        ("malformed", request().validate().validate().take()),
        ("too_large", announce(Opcode::Get, &[u64::MAX])),
        ("too_large", announce(Opcode::Set, &[0, (64 << 20) + 1])),
        ("too_large", announce(Opcode::Wait, &[1 << 40])),
        ("not_a_number", request().validate().add("text", 1).take()),
        ("not_a_number", request().validate().barrier("text", 2).take()),
        ("overflow", request().validate().add("most", 1).take()),
    ] {
        let mut culprit = Client::connect(server.address());
        culprit.write(&input);
        assert_eq!(culprit.read_until_closed(), b"", "{input:?}");
        let count = counts.entry(reason).or_default();
        *count += 1;
        assert_eq!(server.admin.metric(&refusals(reason)), *count, "{input:?}");
    }
    server.admin.await_metric("muster_memory_bytes", bytes_before);
    bystander.send(request().set("end", "")).expect_release();
}

fn an_announced_size_costs_nothing_until_it_arrives(setup: Setup) {
    let server = setup.start();
    let starts = [announce(Opcode::Set, &[0, 64 << 20]), announce(Opcode::MultiSet, &[1 << 20])];
    let _clients = starts.each_ref().map(|start| {
        let mut client = Client::connect(server.address());
        client.write(start);
        client
    });
    server.admin.await_metric("muster_received_bytes_total", starts.concat().len() as u64);
    assert_eq!(server.admin.metric("muster_connections"), 2);
    assert!(server.admin.metric("muster_memory_bytes") < 16 << 10);
}

fn replies_from_before_a_refusal_are_still_sent(setup: Setup) {
    let server = setup.start();
    let (mut rank, value) = (server.rank(), [b"x", &noise(0, 100_000)[..]].concat());
    rank.send(request().set("k", &value).get("k").add("k", 1));
    assert!(rank.blob() == value);
    assert_eq!(rank.read_until_closed(), b"");
}

fn a_request_past_the_memory_limit_is_refused_and_forgotten(setup: Setup) {
    let server = setup.start_with(|settings| settings.memory_max = 1 << 20);
    let [mut culprit, mut bystander] = server.ranks();
    let bytes = request().set("k", noise(0, 4 << 20)).take();
    // The server may hang up before the last of it is written.
    std::io::Write::write_all(&mut culprit.socket, &bytes).ok();
    assert_eq!(culprit.read_until_closed(), b"");
    assert_eq!(server.admin.metric(&refusals("memory")), 1);

    server.admin.await_metric("muster_connections", 1);
    let value = noise(0, 200_000);
    assert!(bystander.send(request().set("k", &value)).get("k") == value);
}

fn a_host_outside_the_jobs_networks_is_refused(setup: Setup) {
    let elsewhere = "127.0.0.2/32".parse().unwrap();
    let server = setup.start_with(|settings| settings.standing[0].options.networks.push(elsewhere));
    assert_eq!(Client::connect(server.address()).read_until_closed(), b"");
    assert_eq!(server.admin.metric(&refusals("network")), 1);
}
