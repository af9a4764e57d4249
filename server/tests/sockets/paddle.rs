//! Paddle's clients, which write each field on its own and leave Nagle's algorithm on.

use muster_wire::paddle::{Numbering, Request, STARTUP_KEY, STOP_WAIT};

use crate::harness::{Client, Setup, TestServer, noise};

in_every_setup!(
    a_large_value_reaches_a_waiter_of_the_other_generation,
    a_held_wait_is_answered_though_nobody_writes,
    a_set_just_before_a_close_is_applied,
);

pub fn send(client: &mut Client, numbering: Numbering, request: Request<'_>) {
    let bytes = request.encode(numbering).unwrap();
    client.write(&bytes[..4]);
    client.write(&bytes[4..]);
}

fn join(server: &TestServer, numbering: Numbering) -> Client {
    let mut client = Client::connect(server.address());
    client.socket.set_nodelay(false).unwrap();
    send(&mut client, numbering, Request::Add { key: STARTUP_KEY, delta: 1 });
    assert!(client.number() > 0);
    client
}

pub fn fetch(client: &mut Client, numbering: Numbering, key: &[u8]) -> Vec<u8> {
    send(client, numbering, Request::Wait { key });
    assert_eq!(client.read(4), STOP_WAIT);
    send(client, numbering, Request::Get { key });
    client.blob()
}

fn a_large_value_reaches_a_waiter_of_the_other_generation(setup: Setup) {
    let (server, value) = (setup.start(), noise(0, 1 << 20));
    let mut legacy = join(&server, Numbering::Legacy);
    assert_eq!(fetch(&mut legacy, Numbering::Legacy, STARTUP_KEY), b"1");
    send(&mut legacy, Numbering::Legacy, Request::Wait { key: b"/k" });
    server.admin.await_metric("muster_waiters", 1);

    let mut current = join(&server, Numbering::Current);
    send(&mut current, Numbering::Current, Request::Set { key: b"/k", value: &value });
    assert_eq!(legacy.read(4), STOP_WAIT);
    assert!(fetch(&mut legacy, Numbering::Legacy, b"/k") == value);
    send(&mut legacy, Numbering::Legacy, Request::Stop);
    assert_eq!(legacy.read(4), STOP_WAIT);
}

fn a_held_wait_is_answered_though_nobody_writes(setup: Setup) {
    let server = setup.start();
    let mut rank = join(&server, Numbering::Current);
    for _ in 0..3 {
        assert_eq!(fetch(&mut rank, Numbering::Current, STARTUP_KEY), b"1");
    }
    server.admin.await_metric("muster_waiters", 0);
}

fn a_set_just_before_a_close_is_applied(setup: Setup) {
    let server = setup.start();
    let [mut reader, mut writer] = [(); 2].map(|()| join(&server, Numbering::Current));
    send(&mut writer, Numbering::Current, Request::Set { key: b"/k", value: b"last words" });
    drop(writer);
    assert_eq!(fetch(&mut reader, Numbering::Current, b"/k"), b"last words");
}
