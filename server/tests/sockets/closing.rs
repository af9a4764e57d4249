//! However a connection ends, what it sent is applied and what it held is given back.

use std::net::Shutdown;

use crate::harness::{Client, Setup, TestServer, noise, request};

in_every_setup!(
    a_write_followed_by_a_close_is_applied,
    a_write_followed_by_a_reset_is_applied_even_before_the_accept,
    a_long_stream_is_applied_to_its_end_after_a_close,
    writes_queued_behind_unread_replies_are_applied_after_a_reset,
    a_half_closed_client_gets_every_reply,
    a_request_cut_short_has_no_effect,
    a_killed_rank_stays_counted_at_its_barrier,
    gauges_return_to_zero,
);

/// Waits until the server has closed every connection, and opens another.
fn next_rank(server: &TestServer) -> Client {
    server.admin.await_metric("muster_connections", 0);
    server.rank()
}

fn a_write_followed_by_a_close_is_applied(setup: Setup) {
    let server = setup.start();
    let mut reader = server.rank();
    for round in 0..50 {
        let key = format!("key/{round}");
        Client::connect(server.address()).send(request().validate().set(&key, "v"));
        assert_eq!(reader.get(&key), b"v");
    }
}

fn a_write_followed_by_a_reset_is_applied_even_before_the_accept(setup: Setup) {
    let server = setup.start();
    let mut accepted = server.rank();
    let frozen = server.freeze();
    let mut in_backlog = Client::connect(server.address());
    accepted.send(request().num_keys().set("a", "1"));
    in_backlog.send(request().validate().num_keys().set("b", "2"));
    [accepted, in_backlog].into_iter().for_each(Client::reset);
    drop(frozen);

    let mut reader = server.rank();
    assert_eq!([reader.get("a"), reader.get("b")], [b"1", b"2"]);
}

fn a_long_stream_is_applied_to_its_end_after_a_close(setup: Setup) {
    let server = setup.start();
    let piece = noise(0, 100);
    server.rank().write(request().append("log", &piece).bytes().repeat(20_000));
    assert!(next_rank(&server).get("log") == piece.repeat(20_000));
}

fn writes_queued_behind_unread_replies_are_applied_after_a_reset(setup: Setup) {
    let server = setup.start();
    let mut rank = server.rank();
    rank.send(request().set("large", noise(0, 1 << 20))).sync();
    rank.write(request().get("large").add("count", 1).bytes().repeat(100));
    rank.byte();
    rank.reset();
    assert_eq!(next_rank(&server).add("count", 0), 100);
}

fn a_half_closed_client_gets_every_reply(setup: Setup) {
    let server = setup.start();
    let (mut rank, value) = (server.rank(), noise(0, 1 << 20));
    rank.send(request().set("large", &value));
    rank.write(request().get("large").bytes().repeat(16));
    rank.socket.shutdown(Shutdown::Write).unwrap();
    (0..16).for_each(|_| assert!(rank.blob() == value));
    assert_eq!(rank.read_until_closed(), b"");
}

fn a_request_cut_short_has_no_effect(setup: Setup) {
    let server = setup.start();
    let bytes = request().set("whole", "v").multi_set(&[("a", "1"), ("b", "2")]).take();
    server.rank().write(&bytes[..bytes.len() - 1]);
    let mut reader = next_rank(&server);
    assert_eq!(reader.send(request().list_keys()).number(), 1);
    assert_eq!(reader.blob(), b"whole");
}

fn a_killed_rank_stays_counted_at_its_barrier(setup: Setup) {
    let server = setup.start();
    let mut killed = server.rank();
    killed.send(request().barrier("b", 2)).sync();
    killed.reset();
    next_rank(&server).send(request().barrier("b", 2)).expect_release();
}

fn gauges_return_to_zero(setup: Setup) {
    let idle = std::time::Duration::from_millis(20);
    let server = setup.start_with(|settings| settings.standing_idle = idle);
    let gauges = ["muster_connections", "muster_waiters", "muster_keys", "muster_memory_bytes"];
    let mut ranks = server.ranks::<12>();
    ranks[0].send(request().set("large", noise(0, 1 << 20)).queue_push("q", [7; 100])).sync();
    for (index, rank) in ranks.iter_mut().enumerate() {
        match index % 4 {
            0 => rank.send(request().wait(&["shared", &format!("own/{index}")])).sync(),
            1 => rank.send(request().barrier("barrier", 100)).sync(),
            2 => rank.write(request().get("large").bytes().repeat(100)),
            _ => rank.write(&request().set("half", [7; 50_000]).bytes()[..25_000]),
        }
    }
    let [connections, waiters, keys, bytes] = gauges.map(|gauge| server.admin.metric(gauge));
    assert_eq!((connections, waiters, keys), (12, 6, 3));
    assert!(bytes > 1 << 20);

    ranks.into_iter().step_by(3).for_each(Client::reset);
    gauges.into_iter().for_each(|gauge| server.admin.await_metric(gauge, 0));
}
