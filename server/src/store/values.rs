//! Reading and writing plain values.

use super::entry::Entry;
use super::{Satisfied, Store, StoreError, Value, counter};
use crate::accounts::Resource;
use crate::journal;

/// How a compare-and-set came out.
#[derive(Debug)]
pub enum Swap {
    Stored(Value, Satisfied),
    Differs(Value),
    /// There is no value, and the caller expected one.
    Absent,
}

impl Store {
    /// Shows `reader` the value and its write version, under the key's lock.
    #[inline]
    pub fn read<T>(&self, key: &[u8], reader: impl FnOnce(Option<(&Value, u64)>) -> T) -> T {
        self.look(key, |entry| reader(entry.and_then(|it| Some((it.value.as_ref()?, it.version)))))
    }

    /// How many keys have a value. Queues do not count.
    pub fn value_count(&self) -> usize {
        // All at once, or it could be a count that the store never had.
        let shards = Vec::from_iter(self.map.shards.iter().map(|shard| shard.read()));
        shards.iter().map(|shard| shard.values).sum()
    }

    pub fn set(&self, key: &[u8], bytes: &[u8]) -> Result<Satisfied, StoreError> {
        // The new value is copied, and the old one freed, outside the lock.
        let mut value = Some(Value::new(bytes, &self.account)?);
        self.update(key, |_, entry| {
            self.begin_write(entry)?;
            std::mem::swap(&mut entry.value, &mut value);
            self.journal.record(journal::Entry::Set { key, value: bytes });
            entry.note_replaced();
            Ok(entry.take_waiters())
        })
    }

    pub fn append(
        &self,
        key: &[u8],
        tail: &[u8],
        value_bytes_max: usize,
    ) -> Result<Satisfied, StoreError> {
        self.update(key, |_, entry| {
            match &mut entry.value {
                Some(value) if value.len() + tail.len() > value_bytes_max => {
                    return Err(StoreError::ValueTooLarge(value_bytes_max));
                }
                Some(value) => {
                    value.append(tail, &self.account)?;
                    entry.version += 1;
                }
                None => self.put(entry, Value::new(tail, &self.account)?)?,
            }
            self.journal.record(journal::Entry::Append { key, tail });
            entry.note_replaced();
            Ok(entry.take_waiters())
        })
    }

    /// Stores `desired` if the value is `expected`. An empty `expected` also matches no value.
    pub fn compare_set(
        &self,
        key: &[u8],
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Swap, StoreError> {
        self.update(key, |_, entry| match &entry.value {
            None if !expected.is_empty() => Ok(Swap::Absent),
            Some(current) if **current != *expected => Ok(Swap::Differs(current.clone())),
            _ => {
                let value = Value::new(desired, &self.account)?;
                self.put(entry, value.clone())?;
                self.journal.record(journal::Entry::Set { key, value: desired });
                entry.note_replaced();
                Ok(Swap::Stored(value, entry.take_waiters()))
            }
        })
    }

    /// Returns the new total. A key with no value counts as 0.
    pub fn add(&self, key: &[u8], delta: i64) -> Result<(i64, Satisfied), StoreError> {
        self.update(key, |_, entry| {
            let total = self.count(entry, delta)?;
            self.journal.record(journal::Entry::Count { key, total, wakes: true });
            Ok((total, entry.take_waiters()))
        })
    }

    /// As so many ADDs in a row, or else none of them. Returns the total before the first.
    pub fn add_repeatedly(&self, key: &[u8], delta: i64, times: u32) -> Option<(i64, Satisfied)> {
        let sum = delta.checked_mul(times.into())?;
        self.add(key, sum).ok().map(|(total, satisfied)| (total - sum, satisfied))
    }

    /// Removes the value, if there is one. A queue or waiters under the same name stay.
    pub fn delete(&self, key: &[u8]) -> bool {
        let removed = self.update_existing(key, |entry| {
            let value = entry.value.take()?;
            self.journal.record(journal::Entry::Delete { key });
            entry.version += 1;
            entry.note_replaced();
            self.account.give_back(Resource::Keys, 1);
            Some(value)
        });
        removed.flatten().is_some()
    }

    pub(super) fn count(&self, entry: &mut Entry, delta: i64) -> Result<i64, StoreError> {
        let before = entry.value.as_deref().map_or(Some(0), counter::parse);
        let total = before.ok_or(StoreError::NotANumber)?.checked_add(delta);
        let total = total.ok_or(StoreError::Overflow)?;
        self.put(entry, Value::from_number(total))?;
        Ok(total)
    }

    pub(super) fn put(&self, entry: &mut Entry, value: Value) -> Result<(), StoreError> {
        self.begin_write(entry).map(|()| entry.value = Some(value))
    }

    #[inline]
    fn begin_write(&self, entry: &mut Entry) -> Result<(), StoreError> {
        if entry.value.is_none() {
            self.account.take(Resource::Keys, 1)?;
        }
        entry.version += 1;
        Ok(())
    }
}
