//! Waits, barriers and queues, and their races with cancelling.

use muster_wire::pytorch::{STOP_WAITING, WAIT_CANCELED};

use crate::harness::{Client, Setup, all_at_once, request};

in_every_setup!(
    an_item_goes_to_the_next_waiter_if_its_consumer_dies_before_popping,
    a_wait_ends_with_its_last_key,
    every_rank_gathers_every_other_ranks_key,
    nobody_passes_a_barrier_before_all_have_arrived,
    each_push_frees_the_oldest_consumer_and_no_other,
    a_cancel_racing_a_write_gets_one_answer,
    a_cancel_racing_the_last_arrival_leaves_the_count_right,
    a_cancel_racing_a_push_does_not_waste_the_item,
    a_long_multi_set_is_whole_when_it_wakes_a_waiter,
);

const ROUNDS: usize = 200;

/// Returns whether the release came first.
fn cancel(client: &mut Client) -> bool {
    let first = client.send(request().cancel_wait()).byte();
    let last = if first == STOP_WAITING { client.byte() } else { first };
    assert_eq!(last, WAIT_CANCELED);
    first == STOP_WAITING
}

fn a_wait_ends_with_its_last_key(setup: Setup) {
    let server = setup.start();
    let [mut waiter, mut first, mut last] = server.ranks();
    waiter.send(request().wait(&["a", "b"])).sync();
    first.send(request().set("a", "1")).sync();
    waiter.sync();
    assert_eq!(server.admin.metric("muster_waiters"), 1);

    last.send(request().set("b", "2"));
    waiter.expect_release().sync();
    assert_eq!(server.admin.metric("muster_waiters"), 0);
    assert_eq!(server.admin.metric("muster_parked_duration_seconds_count"), 1);
    assert_eq!(server.admin.metric(r#"muster_request_duration_seconds_count{operation="set"}"#), 2);
}

fn every_rank_gathers_every_other_ranks_key(setup: Setup) {
    let server = setup.start();
    all_at_once(&mut server.ranks::<12>(), |rank, client| {
        for round in 0..20 {
            let keys: Vec<_> = (0..12).map(|peer| format!("{round}/{peer}")).collect();
            client.send(request().set(&keys[rank], &keys[rank]).wait(&keys)).expect_release();
            client.send(request().multi_get(&keys));
            keys.iter().for_each(|key| assert_eq!(client.blob(), key.as_bytes()));
        }
    });
}

fn nobody_passes_a_barrier_before_all_have_arrived(setup: Setup) {
    let server = setup.start();
    all_at_once(&mut server.ranks::<12>(), |_, client| {
        for round in 0..50 {
            let key = format!("barrier/{round}");
            client.send(request().barrier(&key, 12)).expect_release();
            assert_eq!(client.add(&key, 0), 12);
        }
    });
}

fn each_push_frees_the_oldest_consumer_and_no_other(setup: Setup) {
    let server = setup.start();
    let (mut producer, mut consumers) = (server.rank(), server.ranks::<5>());
    consumers.iter_mut().for_each(|consumer| consumer.send(request().wait(&["q"])).sync());
    for item in 0..5 {
        producer.send(request().queue_push("q", [item])).sync();
        let oldest = &mut consumers[usize::from(item)];
        assert_eq!(oldest.expect_release().send(request().queue_pop("q")).number(), 1);
        assert_eq!(oldest.blob(), [item]);
        consumers.iter_mut().for_each(Client::sync);
    }
}

fn a_cancel_racing_a_write_gets_one_answer(setup: Setup) {
    let server = setup.start();
    let [mut waiter, mut writer] = server.ranks();
    for round in 0..ROUNDS {
        let key = format!("key/{round}");
        waiter.send(request().wait(&[&key]));
        writer.send(request().set(&key, "v"));
        cancel(&mut waiter);
        writer.sync();
        waiter.sync();
    }
    assert_eq!(server.admin.metric("muster_waiters"), 0);
}

fn a_cancel_racing_the_last_arrival_leaves_the_count_right(setup: Setup) {
    let server = setup.start();
    let [mut early, mut late] = server.ranks();
    for round in 0..ROUNDS {
        let key = format!("barrier/{round}");
        early.send(request().barrier(&key, 2));
        late.send(request().barrier(&key, 2));
        if !cancel(&mut early) {
            early.send(request().barrier(&key, 2)).expect_release();
        }
        assert_eq!(late.expect_release().add(&key, 0), 2);
    }
}

fn a_cancel_racing_a_push_does_not_waste_the_item(setup: Setup) {
    let server = setup.start();
    let [mut first, mut second, mut producer] = server.ranks();
    for _ in 0..ROUNDS {
        first.send(request().wait(&["q"])).sync();
        second.send(request().wait(&["q"])).sync();
        producer.send(request().queue_push("q", "item"));
        if cancel(&mut first) {
            assert!(!cancel(&mut second), "one item freed two consumers");
        } else {
            second.expect_release();
        }
        assert_eq!(producer.send(request().queue_pop("q")).number(), 1);
        assert_eq!(producer.blob(), b"item");
    }
}

fn a_long_multi_set_is_whole_when_it_wakes_a_waiter(setup: Setup) {
    let server = setup.start();
    let [mut waiter, mut writer] = server.ranks();
    let pairs: Vec<_> = (0..20_000).map(|index| (format!("key/{index}"), "v")).collect();
    waiter.send(request().wait(&["key/0"])).sync();
    writer.send(request().multi_set(&pairs));
    assert_eq!(waiter.expect_release().send(request().num_keys()).number(), 20_000);
}

fn an_item_goes_to_the_next_waiter_if_its_consumer_dies_before_popping(setup: Setup) {
    let server = setup.start();
    let [mut first, mut second, mut producer] = server.ranks();
    first.send(request().wait(&["q"])).sync();
    second.send(request().wait(&["q"])).sync();
    producer.send(request().queue_push("q", "item"));
    first.expect_release();
    second.sync();
    first.reset();
    assert_eq!(second.expect_release().send(request().queue_pop("q")).number(), 1);
}
