//! torch_npu's ParallelStore: proxies that carry many tags, and closing by reset.

use std::io::{ErrorKind, Read};
use std::net::SocketAddr;

use muster_wire::torch_npu::{Header, Kind, Layout};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Client, Musterd, Setup, all_at_once, musterd, noise};

in_every_setup!(
    tagged_clients_finish_a_tiered_boot,
    a_refused_client_is_reset,
    the_end_of_a_job_resets_its_clients,
    a_shutdown_resets_its_clients,
);

pub const AGENT: u32 = u32::MAX;

pub fn message(kind: Kind, tag: u32, keys: &[&str], values: &[&[u8]]) -> Vec<u8> {
    let keys: Vec<_> = keys.iter().map(|key| key.as_bytes()).collect();
    Header { layout: Layout::Tagged, kind, tag }.encode(&keys, values)
}

pub fn read_reply(client: &mut Client) -> Vec<u8> {
    let size = client.number();
    [&size.to_le_bytes()[..], &client.read(size as usize - 8)].concat()
}

/// A proxy with one wait that is known to be parked.
pub fn parked_proxy(address: SocketAddr) -> Client {
    let mut proxy = Client::connect(address);
    proxy.write(message(Kind::Wait, 5, &["never"], &[]));
    proxy.write(message(Kind::Get, AGENT, &["never"], &[]));
    assert_eq!(read_reply(&mut proxy), message(Kind::Get, AGENT, &[], &[]));
    proxy
}

#[track_caller]
pub fn assert_reset(mut client: Client) {
    let outcome = client.socket.read_exact(&mut [0]).map_err(|error| error.kind());
    assert_eq!(outcome, Err(ErrorKind::ConnectionReset));
}

/// One rank's calls, last first, each with the reply that it must get.
fn boot_script(rank: usize, ranks: usize, tag: u32) -> Vec<(Vec<u8>, Vec<u8>)> {
    let call = |kind, keys: &[&str], values: &[&[u8]], answer: &[&[u8]]| {
        (message(kind, tag, keys, values), message(kind, tag, &[], answer))
    };
    let address = |rank: usize| noise(rank as u64, 2000);
    let keys: Vec<_> = (0..ranks).map(|rank| format!("address/{rank}")).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    // Each rank writes only after the one above it, so waits finish in the reverse of their order.
    let above = keys.get(rank + 1..rank + 2).unwrap_or_default();
    let next = (rank + 1) % ranks;
    let mut script = vec![
        call(Kind::Wait, above, &[], &[&[0]]),
        call(Kind::Set, &[keys[rank]], &[&address(rank)], &[]),
        call(Kind::Wait, &keys, &[], &[&[0]]),
        call(Kind::Get, &[keys[next]], &[], &[&address(next)]),
    ];
    script.reverse();
    script
}

fn tagged_clients_finish_a_tiered_boot(setup: Setup) {
    const NODES: usize = 8;
    const RANKS_PER_NODE: usize = 16;
    let server = setup.start();
    let mut proxies = [(); NODES].map(|()| Client::connect(server.address()));
    let mut arrivals = all_at_once(&mut proxies, |node, proxy| {
        proxy.write(message(Kind::Add, AGENT, &["init/"], &[&1_i64.to_le_bytes()]));
        let arrival = i64::from_le_bytes(*read_reply(proxy).last_chunk().unwrap());
        let mut scripts: [_; RANKS_PER_NODE] = std::array::from_fn(|local| {
            boot_script(node * RANKS_PER_NODE + local, NODES * RANKS_PER_NODE, local as u32 + 1)
        });
        scripts.iter().for_each(|script| proxy.write(&script.last().unwrap().0));
        while scripts.iter().any(|script| !script.is_empty()) {
            let reply = read_reply(proxy);
            let script = &mut scripts[usize::from(reply[9]) - 1];
            assert!(reply == script.pop().unwrap().1);
            script.last().into_iter().for_each(|(request, _)| proxy.write(request));
        }
        arrival
    });
    arrivals.sort_unstable();
    assert_eq!(arrivals, [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(server.admin.metric("muster_waiters"), 0);
}

fn a_refused_client_is_reset(setup: Setup) {
    let server = setup.start();
    let mut proxy = parked_proxy(server.address());
    proxy.write(message(Kind::Set, AGENT, &[], &[]));
    assert_reset(proxy);
    server.admin.await_metric("muster_waiters", 0);
}

fn the_end_of_a_job_resets_its_clients(setup: Setup) {
    let server = setup.start();
    let proxy = parked_proxy(server.admin.lease("open", json!({})));
    let yet_to_speak =
        Client::connect(server.admin.lease("pinned", json!({"protocol": "torch-npu"})));
    server.admin.await_metric("muster_connections", 2);
    ["open", "pinned"].into_iter().for_each(|job| server.admin.end(job));
    assert_reset(proxy);
    assert_reset(yet_to_speak);
}

fn a_shutdown_resets_its_clients(setup: Setup) {
    let server = setup.start();
    let proxy = parked_proxy(server.address());
    drop(server);
    assert_reset(proxy);
}

#[test]
fn the_binary_resets_its_clients_however_it_dies() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut server = Musterd::spawn(&mut musterd(&[]));
        let proxy = parked_proxy(server.address());
        server.signal(signal);
        assert_reset(proxy);
    }
}
