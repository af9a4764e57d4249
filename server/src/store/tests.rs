use std::time::Instant;

use super::*;
use crate::accounts::Scope;

struct World {
    store: Store,
    account: Arc<Account>,
    wakes: Wakes,
}

fn address(connection: u64) -> Address {
    Address { reactor: 0, connection, tag: 0 }
}

impl World {
    fn new() -> Self {
        let account = Account::server().child(Scope::Job);
        Self { store: Store::new(account.clone(), 1), account, wakes: Wakes::new() }
    }

    fn set(&mut self, key: &str, value: &str) {
        self.store.set(key.as_bytes(), value.as_bytes()).unwrap().wake(&mut self.wakes);
    }

    fn push(&mut self, key: &str) {
        self.store.push(key.as_bytes(), b"item", &mut self.wakes).unwrap();
    }

    fn get(&self, key: &str) -> Option<String> {
        self.store.read(key.as_bytes(), |found| Some(String::from_utf8_lossy(found?.0).into()))
    }

    fn wait(&self, connection: u64, keys: &[&str]) -> Option<Wait> {
        let mut filing = Filing::new(address(connection), Instant::now(), keys.len());
        keys.iter().for_each(|key| self.store.file(&mut filing, key.as_bytes()).unwrap());
        filing.finish()
    }

    fn arrive(&mut self, connection: u64, world_size: i64) -> Option<Wait> {
        match self.store.arrive(b"b", world_size, address(connection), Instant::now()).unwrap() {
            Arrival::Parked(wait) => Some(wait),
            Arrival::Passed(satisfied) => {
                satisfied.wake(&mut self.wakes);
                None
            }
        }
    }

    /// Returns the steps taken.
    fn withdraw(&self, departure: Option<Departure>) -> usize {
        let mut departure = departure.expect("the wait was still parked");
        std::iter::from_fn(|| self.store.withdraw(&mut departure)).sum()
    }

    fn woken(&mut self) -> Vec<u64> {
        self.wakes.drain(..).map(|address| address.connection).collect()
    }

    fn used(&self) -> [u64; 3] {
        [Resource::Keys, Resource::Bytes, Resource::Waits].map(|it| self.account.used(it))
    }
}

#[test]
fn a_wait_is_released_once_by_its_last_key_even_if_an_earlier_one_was_deleted() {
    let mut world = World::new();
    let wait = world.wait(1, &["a", "b", "a"]).unwrap();
    world.set("a", "1");
    assert!(world.store.delete(b"a"));
    assert!(!wait.is_released());
    world.set("b", "");
    world.set("a", "2");
    assert_eq!(world.woken(), [1]);
    assert!(wait.abandon().is_none());
}

#[test]
fn a_write_during_the_filing_is_left_for_the_filer_to_see() {
    let mut world = World::new();
    let mut filing = Filing::new(address(1), Instant::now(), 1);
    world.store.file(&mut filing, b"a").unwrap();
    world.set("a", "1");
    assert!(filing.finish().is_none());
    assert!(world.woken().is_empty());
}

#[test]
fn a_failed_compare_set_releases_nobody() {
    let world = World::new();
    let wait = world.wait(1, &["a"]).unwrap();
    assert!(matches!(world.store.compare_set(b"a", b"x", b"y"), Ok(Swap::Absent)));
    assert!(!wait.is_released());
}

#[test]
fn each_item_frees_the_oldest_waiter_that_is_still_there() {
    let mut world = World::new();
    let mut waits: Vec<_> = (0..5).map(|n| world.wait(n, &["q", "q"]).unwrap()).collect();
    world.withdraw(waits.remove(0).abandon());
    world.push("q");
    assert_eq!(world.woken(), [1]);
    world.push("q");
    assert_eq!(world.woken(), [2]);
}

#[test]
fn an_item_passes_over_a_waiter_that_still_lacks_another_key() {
    let mut world = World::new();
    let _waits = [world.wait(1, &["q", "other"]), world.wait(2, &["q"]), world.wait(3, &["q"])];
    world.push("q");
    assert_eq!(world.woken(), [2]);
    world.set("other", "");
    assert_eq!(world.woken(), [1]);
}

#[test]
fn an_item_that_comes_during_a_consumers_filing_frees_nobody_else() {
    let mut world = World::new();
    let mut filing = Filing::new(address(1), Instant::now(), 1);
    world.store.file(&mut filing, b"q").unwrap();
    let _next = world.wait(2, &["q"]);
    world.push("q");
    assert!(filing.finish().is_none());
    assert_eq!(world.woken(), [0; 0]);
}

#[test]
fn tables_shrink_as_their_keys_go_and_keep_the_rest() {
    let mut world = World::new();
    let keys = Vec::from_iter((0..20_000).map(|key| key.to_string()));
    keys.iter().for_each(|key| world.set(key, key));
    let (kept, deleted) = keys.split_at(100);
    deleted.iter().for_each(|key| assert!(world.store.delete(key.as_bytes())));
    let wait = world.wait(1, &Vec::from_iter(deleted.iter().map(String::as_str)));
    world.withdraw(wait.unwrap().abandon());

    let held: usize = world.store.map.shards.iter().map(|it| it.read().footprint()).sum();
    assert!(held <= ENTRY_BYTES * kept.len() + 64 * world.store.shard_count(), "{held}");
    assert!(kept.iter().all(|key| world.get(key).as_ref() == Some(key)));
}

#[test]
fn a_queue_with_items_counts_as_present_among_missing_keys() {
    let mut world = World::new();
    world.push("q");
    let _wait = world.wait(1, &["q", "a"]).unwrap();
    world.set("a", "");
    assert_eq!(world.woken(), [1]);
}

#[test]
fn plain_writes_do_not_release_a_barrier() {
    let mut world = World::new();
    let _first = world.arrive(1, 3).unwrap();
    world.set("b", "1");
    world.store.add(b"b", 1).unwrap().1.wake(&mut world.wakes);
    assert!(world.woken().is_empty());
    assert!(world.arrive(2, 3).is_none());
    assert_eq!(world.woken(), [1]);
}

#[test]
fn a_wait_from_before_a_barrier_ends_with_it_and_a_later_one_at_once() {
    let mut world = World::new();
    let _early = world.wait(9, &["b"]).unwrap();
    let _first = world.arrive(1, 2).unwrap();
    assert!(world.wait(8, &["b"]).is_none());
    assert!(world.woken().is_empty());
    world.arrive(2, 2);
    assert_eq!(world.woken(), [9, 1]);
}

#[test]
fn a_cancel_takes_an_arrival_back_and_a_close_does_not() {
    let mut world = World::new();
    let wait = world.arrive(1, 2).unwrap();
    world.withdraw(world.store.cancel(wait));
    let retry = world.arrive(1, 2).expect("one rank alone cannot pass");
    world.withdraw(retry.abandon());
    assert!(world.arrive(2, 2).is_none());
    assert!(world.woken().is_empty());
}

#[test]
fn a_cancel_leaves_a_counter_alone_that_no_longer_holds_its_arrival() {
    let mut world = World::new();
    let before_delete = world.arrive(1, 5).unwrap();
    world.store.delete(b"b");
    let before_set = world.arrive(2, 5).unwrap();
    world.withdraw(world.store.cancel(before_delete));
    assert_eq!(world.get("b").unwrap(), "1");
    world.set("b", "3");
    world.withdraw(world.store.cancel(before_set));
    assert_eq!(world.get("b").unwrap(), "3");
}

#[test]
fn a_cancel_after_completion_leaves_the_next_round_alone() {
    let mut world = World::new();
    let late = world.arrive(1, 2).unwrap();
    let Ok(Arrival::Passed(not_yet_woken)) =
        world.store.arrive(b"b", 2, address(2), Instant::now())
    else {
        panic!("the second of two passes");
    };
    let _next_round = world.arrive(3, 4).unwrap();
    assert!(world.store.cancel(late).is_none());
    assert_eq!(world.get("b").unwrap(), "3");
    not_yet_woken.wake(&mut world.wakes);
}

#[test]
fn a_refused_write_leaves_the_value_as_it_was() {
    let mut world = World::new();
    world.set("n", &i64::MAX.to_string());
    world.set("text", "abc");
    assert_eq!(world.store.add(b"n", 1).unwrap_err(), StoreError::Overflow);
    assert_eq!(world.store.add(b"text", 1).unwrap_err(), StoreError::NotANumber);
    assert_eq!(world.store.append(b"text", b"de", 4).unwrap_err(), StoreError::ValueTooLarge(4));
    assert_eq!(world.get("n").unwrap(), i64::MAX.to_string());
    assert_eq!(world.get("text").unwrap(), "abc");
}

#[test]
fn a_whole_job_timing_out_takes_linear_work() {
    const RANKS: u64 = 16_384;
    let world = World::new();
    let waits: Vec<_> = (0..RANKS).map(|rank| world.wait(rank, &["a"]).unwrap()).collect();
    let steps: usize = waits.into_iter().map(|wait| world.withdraw(wait.abandon())).sum();
    assert!(steps <= 4 * RANKS as usize, "{steps} steps");
    assert_eq!(world.used(), [0, 0, 0]);
}

#[test]
fn a_reader_keeps_the_bytes_it_saw_and_they_stay_paid_for() {
    let mut world = World::new();
    let text = "x".repeat(1000);
    world.set("a", &text);
    let seen = world.store.read(b"a", |found| found.unwrap().0.clone());
    world.store.append(b"a", b"y", usize::MAX).unwrap().wake(&mut world.wakes);
    assert_eq!((&*seen, world.get("a").unwrap()), (text.as_bytes(), format!("{text}y")));

    world.store.delete(b"a");
    assert!(world.account.used(Resource::Bytes) >= 1000);
    drop(seen);
    assert_eq!(world.used(), [0, 0, 0]);
}

#[test]
fn a_version_keeps_rising_through_a_delete() {
    let mut world = World::new();
    world.set("a", "1");
    let first = world.store.read(b"a", |found| found.unwrap().1);
    world.store.delete(b"a");
    world.set("a", "1");
    assert!(world.store.read(b"a", |found| found.unwrap().1) > first);
}

#[test]
fn drained_queues_and_dropped_stores_cost_nothing() {
    let mut world = World::new();
    assert!(world.store.pop(b"missing").is_none());
    world.push("q");
    assert_eq!(world.store.pop(b"q").unwrap().1, 1);
    assert_eq!(world.used(), [0, 0, 0]);

    world.push("q");
    world.set("q", &"x".repeat(100));
    let World { store, account, .. } = world;
    drop(store);
    assert_eq!([account.used(Resource::Keys), account.used(Resource::Bytes)], [0, 0]);
}

#[test]
fn writes_past_a_quota_leave_no_trace() {
    let mut world = World::new();
    world.account.set_limit(Resource::Keys, Some(0));
    assert!(world.store.set(b"a", &[0; 100]).is_err());
    assert!(world.store.push(b"a", &[0; 100], &mut world.wakes).is_err());
    assert!(world.store.arrive(b"a", 2, address(1), Instant::now()).is_err());
    assert_eq!(world.used(), [0, 0, 0]);
}

#[test]
fn appends_under_readers_copy_a_value_only_a_few_times_over() {
    let (mut world, mut readers, mut copied) = (World::new(), Vec::<Value>::new(), 0);
    for round in 0..10_000 {
        world.store.append(b"k", &[round as u8; 100], usize::MAX).unwrap().wake(&mut world.wakes);
        let now = world.store.read(b"k", |found| found.unwrap().0.clone());
        copied += readers.last().filter(|it| it.as_ptr() != now.as_ptr()).map_or(0, |it| it.len());
        readers.push(now);
    }
    assert!(copied < 6 * 1_000_000, "{copied}");
    for (round, reader) in readers.iter().enumerate() {
        assert_eq!((reader.len(), reader.last()), (100 * (round + 1), Some(&(round as u8))));
    }
}

#[test]
fn a_charge_frees_only_as_much_of_a_retired_store_as_it_needs() {
    const ENTRIES: usize = 20_000;
    let mut world = World::new();
    for number in 0..ENTRIES {
        world.set(&number.to_string(), "");
        world.push("queue");
    }
    let (full, account) = (world.account.used(Resource::Bytes), world.account);
    account.set_limit(Resource::Bytes, Some(full));
    let retired = Retired::new(Arc::new(world.store));

    let charge = account.charge(Resource::Bytes, 1000).unwrap();
    assert!(account.used(Resource::Bytes) > full / 100 * 98);
    drop(charge);
    assert!(account.charge(Resource::Bytes, full as usize).is_ok());
    drop(retired);
    assert_eq!([Resource::Bytes, Resource::Keys].map(|it| account.used(it)), [0, 0]);
}

#[test]
fn the_oldest_wait_is_known_as_waits_come_and_go() {
    let (world, began) = (World::new(), Instant::now());
    let at = |seconds| began + std::time::Duration::from_secs(seconds);
    let mut waits = Vec::from([5, 1, 1, 3].map(|seconds| {
        let mut filing = Filing::new(address(seconds), at(seconds), 1);
        world.store.file(&mut filing, b"a").unwrap();
        filing.finish().unwrap()
    }));
    for oldest in [1, 1, 1, 5] {
        assert_eq!(world.store.oldest_wait(), Some(at(oldest)));
        world.withdraw(waits.pop().unwrap().abandon());
    }
    assert_eq!(world.store.oldest_wait(), None);
}

#[test]
fn a_walk_misses_no_key_that_stays_while_others_are_removed() {
    let mut world = World::new();
    // They have one stem, and so one shard.
    let keys = Vec::from_iter((0..20_000_u16).map(|it| [&b"stem"[..], &it.to_le_bytes()].concat()));
    keys.iter().for_each(|key| _ = world.store.set(key, b"").unwrap().wake(&mut world.wakes));
    let (going, staying): (Vec<_>, Vec<_>) = keys.iter().partition(|key| key[4] % 2 == 0);
    std::thread::scope(|scope| {
        let remover = scope.spawn(|| going.iter().all(|key| world.store.delete(key)));
        for _ in (0..).take_while(|&walks| walks == 0 || !remover.is_finished()) {
            let mut seen = std::collections::HashSet::new();
            world.store.visit(|view| _ = seen.insert(view.name().to_vec()));
            assert!(staying.iter().all(|&key| seen.contains(key)));
        }
    });
}

#[test]
fn a_merged_wait_is_saved_once_and_keeps_its_counts() {
    let (mut world, clock) = (World::new(), crate::snapshot::Clock(Instant::now()));
    let mut filing = Filing::new(address(1), clock.0, 1).for_clients(4096);
    world.store.file(&mut filing, b"q").unwrap();
    let wait = filing.finish().unwrap();
    world.push("q");
    let mut saver = Saver::new(Arc::new(world.store), clock);
    let (saved_wait, saved) = (saver.wait(&wait), saver.finish());
    assert_eq!(saved.entries[0].waiters, [saved_wait.number]);

    let store = Arc::new(Store::new(Account::server(), 1));
    let mut loader = Loader::new(store.clone(), saved, clock).unwrap();
    let wait = loader.merged_wait(vec![saved_wait], address(1)).unwrap();
    loader.finish().unwrap();
    assert_eq!((wait.clients(), wait.released_clients()), (4096, 1));
    store.set(b"q", b"").unwrap().wake(&mut Vec::new());
    assert_eq!(wait.released_clients(), 4096);
}
