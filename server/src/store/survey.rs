//! Walking the whole map, a piece at a time, so that no walk holds up a reactor for long.

use std::time::Instant;

use parking_lot::RwLockReadGuard;

use super::entry::Entry;
use super::key::Name;
use super::map::Slot;
use super::waiter::WaitList;
use super::{Key, Store, counter};

/// How many keys an onlooker sees before it lets writers by: about 20 µs of work.
const KEYS_PER_LOCK: usize = 256;

/// What an onlooker may know about a key. The value is not part of it.
pub struct KeyView<'a> {
    name: &'a Name,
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
        let parked = list.parked().map(|it| (1 + it.claim.others() as usize, it.since));
        let (count, oldest) = parked.reduce(|a, b| (a.0 + b.0, a.1.min(b.1)))?;
        Some(Self { count, oldest })
    }
}

impl<'a> KeyView<'a> {
    fn of(Slot { name, entry }: &'a Slot) -> Self {
        Self { name, entry }
    }

    pub fn name(&self) -> &[u8] {
        self.name
    }

    pub fn key(&self) -> Key {
        self.name.to_key()
    }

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

    /// Since when the oldest wait has gone unanswered.
    pub fn oldest_wait(&self) -> Option<Instant> {
        self.ages.oldest()
    }

    pub fn has_waits(&self) -> bool {
        self.account.used(crate::accounts::Resource::Waits) > 0
    }

    pub fn shard_count(&self) -> usize {
        self.map.shards.len()
    }

    /// Shows `visit` each key of one shard, under its lock: `visit` must not touch the store.
    pub fn visit_shard(&self, shard: usize, visit: impl FnMut(KeyView<'_>)) {
        self.map.shards[shard].read().slots().map(KeyView::of).for_each(visit);
    }

    /// As [`Store::visit_shard`] for them all, but writers go on meanwhile. A key that is there
    /// throughout is seen, and seen again if the removal of another moves it.
    pub fn visit(&self, mut visit: impl FnMut(KeyView<'_>)) {
        for shard in &self.map.shards {
            let mut shard = shard.read();
            let mut end = shard.len();
            while end > 0 {
                let start = end.saturating_sub(KEYS_PER_LOCK);
                (start..end).for_each(|at| visit(KeyView::of(shard.slot(at))));
                RwLockReadGuard::bump(&mut shard);
                end = start.min(shard.len());
            }
        }
    }
}
