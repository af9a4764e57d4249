//! Making a journal's changes to keys again.

use std::sync::atomic::Ordering::Relaxed;

use super::{Satisfied, Store, StoreError, Value};
use crate::journal::Entry;

impl Store {
    pub fn set_replaying(&self, is_replaying: bool) {
        self.is_replaying.store(is_replaying, Relaxed);
    }

    /// Waits that this releases are woken by nobody. It passes over entries of other kinds.
    pub fn replay(&self, entry: Entry<'_>) -> Result<(), StoreError> {
        let (nobody, mut satisfied) = (&mut Vec::new(), Satisfied::default());
        match entry {
            Entry::Set { key, value } => satisfied = self.set(key, value)?,
            Entry::Append { key, tail } => satisfied = self.append(key, tail, usize::MAX)?,
            Entry::Count { key, total, wakes } => {
                satisfied = self.update(key, |_, entry| {
                    self.put(entry, Value::from_number(total))?;
                    Ok(if wakes { entry.take_waiters() } else { Satisfied::default() })
                })?;
            }
            Entry::Delete { key } => _ = self.delete(key),
            Entry::Push { key, item } => self.push(key, item, nobody)?,
            Entry::Pop { key } => _ = self.pop(key),
            _ => {}
        }
        satisfied.wake(nobody);
        Ok(())
    }
}
