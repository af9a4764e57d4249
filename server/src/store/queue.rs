//! First-in, first-out queues. They share key names with values, and nothing else.

use std::sync::atomic::Ordering::Relaxed;

use super::{Store, StoreError, Value, Wakes};
use crate::accounts::Resource;
use crate::journal::Entry;

/// An item's slot in a queue that may be only a quarter full.
pub(super) const ITEM_BYTES: usize = 4 * size_of::<Value>();

impl Store {
    /// Frees one waiter at most: a client that is woken and finds no item fails, and does not retry.
    pub fn push(&self, key: &[u8], bytes: &[u8], wakes: &mut Wakes) -> Result<(), StoreError> {
        let item = Value::new(bytes, &self.account)?;
        self.update(key, |_, entry| {
            self.account.take(Resource::Bytes, ITEM_BYTES)?;
            if entry.queue_len() == 0 {
                let new_key = self.account.take(Resource::Keys, 1);
                new_key.inspect_err(|_| self.account.give_back(Resource::Bytes, ITEM_BYTES))?;
            }
            let traffic = entry.traffic();
            traffic.queue.push_back(item);
            self.journal.record(Entry::Push { key, item: bytes });
            if !self.is_replaying.load(Relaxed) {
                traffic.waiters.tick_oldest(wakes);
            }
            Ok(())
        })
    }

    /// Wakes the next waiter for an item whose consumer was woken and then went away.
    pub fn offer_again(&self, key: &[u8], wakes: &mut Wakes) {
        self.update_existing(key, |entry| {
            if entry.queue_len() > 0 && !self.is_replaying.load(Relaxed) {
                entry.traffic().waiters.tick_oldest(wakes);
            }
        });
    }

    /// The oldest item, and how long the queue was with it.
    pub fn pop(&self, key: &[u8]) -> Option<(Value, usize)> {
        self.update_existing(key, |entry| {
            let queue = &mut entry.traffic.as_mut()?.queue;
            let item = queue.pop_front()?;
            self.journal.record(Entry::Pop { key });
            if queue.len() * 4 <= queue.capacity() {
                queue.shrink_to(queue.len() * 2);
            }
            self.account.give_back(Resource::Bytes, ITEM_BYTES);
            if queue.is_empty() {
                self.account.give_back(Resource::Keys, 1);
            }
            Some((item, queue.len() + 1))
        })?
    }

    pub fn queue_len(&self, key: &[u8]) -> usize {
        self.look(key, |entry| entry.map_or(0, |entry| entry.queue_len()))
    }
}
