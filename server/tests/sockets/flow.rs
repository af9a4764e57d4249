//! Large values, slow readers and fast writers.

use std::thread;

use muster_wire::pytorch::READY;

use crate::harness::{Client, Setup, all_at_once, eventually, noise, request};

in_every_setup!(
    values_around_every_buffer_size_come_back_intact,
    a_value_larger_than_stock_allows_goes_both_ways,
    a_multi_get_mixes_copied_and_shared_values,
    readers_share_a_value_and_keep_it_through_an_overwrite,
    a_client_that_does_not_read_costs_little_and_holds_nobody_up,
    a_release_reaches_a_client_that_was_behind_in_reading,
    a_firehose_is_served_in_order_in_bounded_memory,
    more_input_at_once_than_the_buffer_ring_holds_loses_nothing,
);

on_both_drivers!(a_large_job_that_outruns_its_reactor_waits_in_its_sockets);

const MIB: usize = 1 << 20;
/// One receive can bring the whole 4 MiB buffer ring before it is stopped, and an inbox has slack.
const ONE_CONNECTION_BYTES_MAX: u64 = 12 << 20;

fn values_around_every_buffer_size_come_back_intact(setup: Setup) {
    let server = setup.start();
    let [mut writer, mut reader] = server.ranks();
    let powers = (0..=20).map(|power| 1_usize << power);
    for length in powers.chain([22]).flat_map(|size| [size - 1, size, size + 1]) {
        let value = noise(length as u64, length);
        writer.send(request().set("k", &value)).sync();
        assert!(reader.get("k") == value, "{length} bytes");
    }
}

fn a_value_larger_than_stock_allows_goes_both_ways(setup: Setup) {
    let server = setup.start();
    let [mut writer, mut reader] = server.ranks();
    let value = noise(0, 24 * MIB);
    writer.send(request().set("k", &value));
    assert!(reader.get("k") == value);
}

/// More pieces than one scatter list takes, and more bytes than one send.
fn a_multi_get_mixes_copied_and_shared_values(setup: Setup) {
    let server = setup.start();
    let mut rank = server.rank();
    let lengths = [0, 30, 1025, 5, 1024, 30, 3000].into_iter().cycle().take(5000).chain([MIB, 1]);
    let pairs: Vec<_> = (0..).zip(lengths).map(|(n, it)| (format!("{n}"), noise(n, it))).collect();
    let keys: Vec<_> = pairs.iter().map(|(key, _)| key).collect();
    rank.send(request().multi_set(&pairs).multi_get(&keys));
    pairs.iter().for_each(|(key, value)| assert!(rank.blob() == *value, "key {key}"));
    rank.sync();
}

fn readers_share_a_value_and_keep_it_through_an_overwrite(setup: Setup) {
    let server = setup.start();
    let (mut writer, mut readers, value) = (server.rank(), server.ranks::<6>(), noise(0, 8 * MIB));
    writer.send(request().set("k", &value)).sync();
    for reader in &mut readers {
        assert_eq!(reader.send(request().get("k")).number(), value.len() as i64);
    }
    assert!(server.admin.metric("muster_memory_bytes") < 9 * MIB as u64);

    writer.send(request().append("k", "tail").set("k", "new")).sync();
    readers.iter_mut().for_each(|reader| assert!(reader.read(value.len()) == value));
    let is_freed = || server.admin.metric("muster_memory_bytes") < MIB as u64;
    eventually("the old value's being freed", true, is_freed);
}

fn a_client_that_does_not_read_costs_little_and_holds_nobody_up(setup: Setup) {
    let server = setup.start();
    // With three reactors, these two are on the same one.
    let [mut deaf, _, _, mut other] = server.ranks();
    let (key, value) = ("k".repeat(1000), noise(0, 1000));
    deaf.send(request().set(&key, &value)).sync();
    let one = request().get(&key).take();
    let batch = one.repeat(256);

    // Write until the server stops taking it, which shows as many round trips with no progress.
    let (mut written, mut stalls) = (0, 0);
    while stalls < 100 {
        let more = deaf.write_what_fits(&batch[written % one.len()..]);
        (written, stalls) = (written + more, if more == 0 { stalls + 1 } else { 0 });
        other.sync();
        assert!(written < 256 * MIB, "the server never stopped reading");
    }
    assert!(server.admin.metric("muster_memory_bytes") < ONE_CONNECTION_BYTES_MAX);

    (0..written / one.len()).for_each(|_| assert!(deaf.blob() == value));
    deaf.write(&one[written % one.len()..]);
    assert_eq!(deaf.blob(), value);
    deaf.sync();
}

fn a_release_reaches_a_client_that_was_behind_in_reading(setup: Setup) {
    let server = setup.start();
    let ([mut slow, mut writer], value) = (server.ranks(), noise(0, 8 * MIB));
    slow.send(request().set("large", &value).wait(&["k"]).get("large")).number();
    writer.send(request().set("k", "v")).sync();
    assert!(slow.read(value.len()) == value);
    slow.expect_release().sync();
}

fn a_firehose_is_served_in_order_in_bounded_memory(setup: Setup) {
    const BATCHES: i64 = 32;
    const REQUESTS: i64 = 2000;
    // A server that read without bound would run out of memory and refuse the connection.
    let server = setup.start_with(|settings| settings.memory_max = ONE_CONNECTION_BYTES_MAX);
    let [mut firehose, _, _, mut other] = server.ranks();
    let mut nozzle = Client { socket: firehose.socket.try_clone().unwrap() };
    let batch = request().set("k", noise(0, 500)).add("n", 1).bytes().repeat(REQUESTS as usize);
    thread::scope(|scope| {
        scope.spawn(|| (0..BATCHES).for_each(|_| nozzle.write(&batch)));
        for count in 1..=BATCHES * REQUESTS {
            assert_eq!(firehose.number(), count);
            if count % REQUESTS == 0 {
                assert!(other.add("n", 0) >= count);
            }
        }
    });
}

fn more_input_at_once_than_the_buffer_ring_holds_loses_nothing(setup: Setup) {
    let server = setup.start();
    let mut ranks = server.ranks::<96>();
    let value = |rank| noise(rank as u64, 200_000);
    let set = |rank: usize| request().set(rank.to_string(), value(rank)).take();

    let frozen = server.freeze();
    let written: Vec<_> = (0..96).map(|rank| ranks[rank].write_what_fits(&set(rank))).collect();
    drop(frozen);
    all_at_once(&mut ranks, |rank, client| {
        client.write(&set(rank)[written[rank]..]);
        let neighbour = (rank + 1) % 96;
        assert!(client.get(&neighbour.to_string()) == value(neighbour));
    });
}

fn a_large_job_that_outruns_its_reactor_waits_in_its_sockets(setup: Setup) {
    // A server that took in the 50 MB as fast as it came would refuse ranks for want of memory.
    let server = setup.start_with(|settings| {
        (settings.reactors, settings.spread_after) = (1, 1);
        settings.memory_max = 24 * MIB as u64;
    });
    let mut ranks = server.ranks::<256>();
    let key = "k".repeat(90);
    let long_check = request().check(&vec![&key; 2000]).add("n", 1).take();
    ranks[0].send(request().set(&key, "v")).sync();
    ranks.iter_mut().for_each(|rank| rank.write(&long_check));

    let mut counts = ranks.each_mut().map(|rank| (rank.byte(), rank.number()));
    counts.sort_unstable();
    assert_eq!(counts, std::array::from_fn(|rank| (READY, rank as i64 + 1)));
    ranks.iter_mut().for_each(Client::sync);
}
