//! Barriers: a counter that parks each arrival until it reaches the world size.

use std::time::Instant;

use super::entry::Barrier;
use super::{Address, Departure, Satisfied, Store, StoreError, Wait};
use crate::journal::Entry;

#[derive(Debug)]
pub enum Arrival {
    /// This one completed the barrier, or found it complete.
    Passed(Satisfied),
    Parked(Wait),
}

impl Store {
    pub fn arrive(
        &self,
        key: &[u8],
        world_size: i64,
        address: Address,
        since: Instant,
    ) -> Result<Arrival, StoreError> {
        // Paid for first, so that an arrival that is refused is not counted.
        let mut wait = Wait::new(self, address, since, 1, 1)?;
        self.update(key, |name, entry| {
            let arrived = self.count(entry, 1)?;
            let wait_id = address.session().map(|link_id| (link_id, address.tag));
            self.journal.record(Entry::Arrive { key, world_size, wait: wait_id });
            if arrived >= world_size {
                let mut satisfied = entry.take_waiters();
                if let Some(barrier) = entry.barrier() {
                    satisfied.merge(barrier.arrivals.take());
                }
                return Ok(Arrival::Passed(satisfied));
            }
            let version = entry.version;
            let barrier = entry.traffic().barrier.get_or_insert_with(|| {
                let arrivals = Default::default();
                Box::new(Barrier {
                    arrivals,
                    world_size,
                    first_version: version,
                    replaced_version: 0,
                })
            });
            barrier.world_size = world_size;
            barrier.arrivals.push(wait.waiter.clone());
            wait.waiter.claim.filed(1);
            wait.keys.push(name.share());
            wait.arrival_version = Some(version);
            Ok(Arrival::Parked(wait))
        })
    }

    /// Gives up a wait at its client's request. Returns `None` if the release came first.
    ///
    /// A client that cancels will probably try again, so a barrier forgets its arrival; otherwise
    /// one rank could pass a barrier of two on its own.
    pub fn cancel(&self, wait: Wait) -> Option<Departure> {
        let Some(arrival) = wait.arrival_version else { return wait.abandon() };
        let key = wait.keys.first()?.clone();
        self.update_existing(&key, |entry| {
            let barrier = entry.barrier().filter(|barrier| barrier.first_version <= arrival)?;
            if barrier.replaced_version < arrival {
                // Only ADD has touched the counter since. If that took it to the very bottom of
                // its range, it stays there.
                if let Ok(total) = self.count(entry, -1) {
                    self.journal.record(Entry::Count { key: &key, total, wakes: false });
                }
            }
            wait.abandon()
        })?
    }
}
