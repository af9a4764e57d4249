//! One job's keys and waits, shared by all reactors. It knows no protocol and no socket.
//!
//! A method that is about one key locks its shard, so each key is linearizable. A method
//! that can release waiters returns them, and the caller wakes them with no lock held.

mod ages;
mod append_only;
mod barrier;
mod claim;
mod counter;
mod entry;
mod handover;
mod key;
mod map;
mod queue;
mod replay;
mod retired;
mod survey;
#[cfg(test)]
mod tests;
mod value;
mod values;
mod wait;
mod waiter;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ages::Ages;
pub use barrier::Arrival;
use entry::Entry;
pub use handover::{Loader, Saver};
pub use key::Key;
use key::Name;
pub use map::stem;
use map::{Hashed, Map, Shard, Slot};
pub use retired::Retired;
pub use survey::{BarrierView, KeyView, Parked};
pub use value::Value;
pub use values::Swap;
pub use wait::{Departure, Filing, Wait};
pub use waiter::{Address, Satisfied, Wakes};

use crate::accounts::{Account, OverQuota, Resource};
use crate::journal::Journal;

/// An entry's slot, the room around it, its key's header, and its box of waiters or items.
const ENTRY_BYTES: usize = 256;

fn entry_bytes(key_bytes: usize) -> usize {
    ENTRY_BYTES + crate::allocator::resident_bytes(key_bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the value under the key is not a 64-bit number")]
    NotANumber,
    #[error("the counter would overflow 64 bits")]
    Overflow,
    #[error("the value would grow past value_bytes_max = {0}")]
    ValueTooLarge(usize),
    #[error(transparent)]
    OverQuota(#[from] OverQuota),
}

pub struct Store {
    map: Map,
    ages: Arc<Ages>,
    account: Arc<Account>,
    /// The job's. Each change goes to it under the key's lock.
    journal: Arc<Journal>,
    /// While it is, an item wakes nobody: the journal says who was woken, which may have been a
    /// client that it knows nothing of.
    is_replaying: AtomicBool,
}

impl Store {
    pub fn new(account: Arc<Account>, reactors: usize) -> Self {
        Self::with_journal(account, reactors, Arc::default())
    }

    pub fn with_journal(account: Arc<Account>, reactors: usize, journal: Arc<Journal>) -> Self {
        Self {
            map: Map::new(reactors),
            ages: Arc::default(),
            account,
            journal,
            is_replaying: AtomicBool::new(false),
        }
    }

    /// Whether `key` has a value or a queue with items in it.
    pub fn contains(&self, key: &[u8]) -> bool {
        self.look(key, |entry| entry.is_some_and(Entry::is_present))
    }

    /// Shows `reader` the key's entry, under its lock.
    #[inline]
    fn look<T>(&self, key: &[u8], reader: impl FnOnce(Option<&Entry>) -> T) -> T {
        let key = self.map.hash(key);
        let shard = self.map.shards[key.shard].read();
        reader(shard.find(key).map(|at| &shard.slot(at).entry))
    }

    /// Runs `change` on the key's entry, under its lock, making the entry if there is none.
    #[inline]
    fn update<T>(
        &self,
        key: &[u8],
        change: impl FnOnce(&mut Name, &mut Entry) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let key = self.map.hash(key);
        let mut shard = self.map.shards[key.shard].write();
        let at = match shard.find(key) {
            Some(at) => at,
            None => {
                self.account.take(Resource::Bytes, entry_bytes(key.name.len()))?;
                shard.insert(key, &self.map)
            }
        };
        self.change(&mut shard, key, at, change)
    }

    /// Like [`Store::update`], but does nothing for a key that has no entry.
    fn update_existing<T>(&self, key: &[u8], change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let key = self.map.hash(key);
        let mut shard = self.map.shards[key.shard].write();
        let at = shard.find(key)?;
        Some(self.change(&mut shard, key, at, |_, entry| change(entry)))
    }

    /// Removes the entry if nothing is left in it.
    #[inline]
    fn change<T>(
        &self,
        shard: &mut Shard,
        key: Hashed<'_>,
        at: usize,
        change: impl FnOnce(&mut Name, &mut Entry) -> T,
    ) -> T {
        let Slot { name, entry } = shard.slot_mut(at);
        let had_value = entry.value.is_some();
        let outcome = change(name, entry);
        entry.tidy();
        let (has_value, is_vacant) = (entry.value.is_some(), entry.is_vacant());
        shard.values = shard.values + usize::from(has_value) - usize::from(had_value);
        if is_vacant {
            shard.remove(key, at, &self.map);
            self.account.give_back(Resource::Bytes, entry_bytes(key.name.len()));
        }
        outcome
    }

    /// For a slot that has left the map.
    fn free(&self, Slot { name, entry }: Slot) {
        let items = entry.queue_len();
        let keys = usize::from(entry.value.is_some()) + usize::from(items > 0);
        self.account.give_back(Resource::Keys, keys);
        self.account
            .give_back(Resource::Bytes, entry_bytes(name.len()) + items * queue::ITEM_BYTES);
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let slots = self.map.shards.iter().flat_map(|shard| shard.write().take_slots());
        self.account.defer_during(|| slots.for_each(|slot| self.free(slot)));
    }
}
