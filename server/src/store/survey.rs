//! Walking the whole map, one shard at a time, so that no walk holds up a reactor for long.

use std::time::Instant;

use super::entry::Entry;
use super::waiter::WaitList;
use super::{Key, Store, counter};

/// What an onlooker may know about a key. The value is not part of it.
pub struct KeyView<'a> {
    pub key: &'a Key,
    entry: &'a Entry,
}

/// The waits parked on one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parked {
    pub count: usize,
    pub oldest: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BarrierView {
    pub parked: Parked,
    pub arrived: Option<i64>,
    pub world_size: i64,
}

impl Parked {
    fn of(list: &WaitList) -> Option<Self> {
        list.parked().map(|waiter| waiter.since).fold(None, |so_far, since| {
            let Self { count, oldest } = so_far.unwrap_or(Self { count: 0, oldest: since });
            Some(Self { count: count + 1, oldest: oldest.min(since) })
        })
    }
}

impl KeyView<'_> {
    pub fn has_value(&self) -> bool {
        self.entry.value.is_some()
    }

    pub fn waiters(&self) -> Option<Parked> {
        Parked::of(&self.entry.traffic.as_ref()?.waiters)
    }

    pub fn barrier(&self) -> Option<BarrierView> {
        let barrier = self.entry.traffic.as_ref()?.barrier.as_ref()?;
        Some(BarrierView {
            parked: Parked::of(&barrier.arrivals)?,
            arrived: self.entry.value.as_deref().map_or(Some(0), counter::parse),
            world_size: barrier.world_size,
        })
    }
}

impl Store {
    /// The number under `key`, if it holds one.
    pub fn counter(&self, key: &[u8]) -> Option<i64> {
        self.read(key, |found| counter::parse(found?.0))
    }

    pub fn shard_count(&self) -> usize {
        self.map.shards().len()
    }

    /// Shows `visit` each key of one shard, under its lock: `visit` must not touch the store.
    #[expect(unsafe_code, reason = "dashmap's safe iterator cannot pause between shards")]
    pub fn visit_shard(&self, shard: usize, mut visit: impl FnMut(KeyView<'_>)) {
        let table = self.map.shards()[shard].read();
        // SAFETY: the table outlives the iterator, and the read guard keeps writers out of it.
        for bucket in unsafe { table.iter() } {
            // SAFETY: the bucket is full, as the iterator yields no other, and the guard is held.
            let (key, entry) = unsafe { bucket.as_ref() };
            visit(KeyView { key, entry: entry.get() });
        }
    }
}
