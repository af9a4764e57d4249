//! A store that has been replaced, and is waiting to be freed off the reactors.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Store;
use super::map::Slot;
use super::queue::ITEM_BYTES;
use crate::accounts::{Reclaim, Resource};

/// Keys and queued items that are freed at a time: about 50 µs of work.
const BATCH: usize = 256;

/// Its keys stay charged until they are freed. So an account that is about to refuse a charge frees
/// as many as that needs, and a launch never fails for the keys of the one before.
pub struct Retired(Mutex<Remains>);

struct Remains {
    store: Arc<Store>,
    next_shard: usize,
    /// Taken from the shard before that.
    entries: Box<dyn Iterator<Item = Slot> + Send>,
    /// An entry whose queue outlasted a batch.
    begun: Option<Slot>,
}

impl Retired {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        let account = store.account.clone();
        let entries = Box::new(std::iter::empty());
        let remains = Remains { store, next_shard: 0, entries, begun: None };
        let retired = Arc::new(Self(Mutex::new(remains)));
        account.offer(&(Arc::downgrade(&retired) as _));
        retired
    }

    pub fn free(&self) {
        while self.free_some() {}
    }
}

impl Reclaim for Retired {
    fn free_some(&self) -> bool {
        let mut remains = self.0.lock();
        (0..BATCH).map_while(|_| remains.free_one()).count() > 0
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        self.free();
    }
}

impl Remains {
    fn free_one(&mut self) -> Option<()> {
        let mut slot = self.begun.take().or_else(|| self.next_entry())?;
        let account = &self.store.account;
        if slot.entry.traffic.as_mut().and_then(|traffic| traffic.queue.pop_front()).is_some() {
            account.give_back(Resource::Bytes, ITEM_BYTES);
            account.give_back(Resource::Keys, usize::from(slot.entry.queue_len() == 0));
            self.begun = Some(slot);
        } else {
            self.store.free(slot);
        }
        Some(())
    }

    fn next_entry(&mut self) -> Option<Slot> {
        loop {
            if let Some(entry) = self.entries.next() {
                return Some(entry);
            }
            self.entries =
                Box::new(self.store.map.shards.get(self.next_shard)?.write().take_slots());
            self.next_shard += 1;
        }
    }
}
