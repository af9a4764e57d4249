//! Who may read or change a journaled job, so that its entries have one order.
//!
//! A [`Turn`] is the whole job's. Many reactors can have a [`SharedTurn`] at once, for work on their
//! own sessions and, under a [`KeyTurn`], on one key. What they record stays with the thread until
//! the key is let go, so nobody sees a change that is not committed.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::{Entry, Journal, SPARE_BYTES_MAX, Waiter};

/// Another reactor's turn is over sooner. A checkpoint's may not be, and other jobs are waiting.
const TURN_PATIENCE: Duration = Duration::from_millis(1);
/// A byte each, and far more than there are reactors.
const KEY_LOCKS: usize = 1024;

thread_local! {
    static IS_SHARING: Cell<bool> = const { Cell::new(false) };
    static UNCOMMITTED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Turns {
    /// It holds the connection that has stopped within a request, which no other may interrupt.
    job: RwLock<Option<Waiter>>,
    keys: [Mutex<()>; KEY_LOCKS],
    hasher: ahash::RandomState,
}

impl Default for Turns {
    fn default() -> Self {
        let (job, hasher) = Default::default();
        Self { job, keys: [const { Mutex::new(()) }; KEY_LOCKS], hasher }
    }
}

pub struct Turn<'a> {
    pub(super) journal: &'a Journal,
    unfinished: RwLockWriteGuard<'a, Option<Waiter>>,
}

pub struct SharedTurn<'a> {
    journal: &'a Journal,
    _job: RwLockReadGuard<'a, Option<Waiter>>,
}

pub struct KeyTurn<'a> {
    journal: &'a Journal,
    _key: MutexGuard<'a, ()>,
}

impl Journal {
    /// `None` while another connection is within a request. `who` is `None` off the reactors.
    pub fn take_turn(&self, who: Option<Waiter>) -> Option<Turn<'_>> {
        let unfinished = self.turns.job.try_write_for(TURN_PATIENCE)?;
        (unfinished.is_none() || *unfinished == who).then_some(Turn { journal: self, unfinished })
    }

    /// `None` while any connection is within a request.
    pub fn share_turn(&self) -> Option<SharedTurn<'_>> {
        let _job = self.turns.job.try_read_for(TURN_PATIENCE).filter(|it| it.is_none())?;
        IS_SHARING.set(true);
        Some(SharedTurn { journal: self, _job })
    }

    /// Whether this thread has a [`SharedTurn`].
    #[inline]
    pub fn is_shared(&self) -> bool {
        IS_SHARING.get()
    }

    /// For all the keys with this stem. `None` unless this thread needs it.
    #[inline]
    pub fn take_key_turn(&self, stem: &[u8]) -> Option<KeyTurn<'_>> {
        let Turns { keys, hasher, .. } = &self.turns;
        let lock = || keys[hasher.hash_one(stem) as usize % KEY_LOCKS].lock();
        self.is_shared().then(|| KeyTurn { journal: self, _key: lock() })
    }

    #[inline]
    pub fn record(&self, entry: Entry<'_>) {
        let write = |to: &mut Vec<u8>| {
            postcard::to_io(&entry, to).expect("memory takes any entry");
        };
        if self.is_shared() {
            UNCOMMITTED.with_borrow_mut(write);
        } else if self.is_on() {
            write(self.buffer.lock().open());
        }
    }

    /// Returns the position that the replies of `replies_of` must wait for.
    fn commit_shared(&self, replies_of: Option<Waiter>) -> Option<u64> {
        UNCOMMITTED.with_borrow_mut(|entries| {
            if entries.is_empty() && replies_of.is_none() {
                return None;
            }
            let mut buffer = self.buffer.lock();
            buffer.open().append(entries);
            buffer.commit();
            replies_of.map(|waiter| self.wake_at(buffer.position, waiter)).map(|()| buffer.position)
        })
    }
}

impl Turn<'_> {
    /// For a connection that has written replies. Returns the position that they must wait for.
    ///
    /// A mere read waits too, since only the standby's answer shows that this server still leads.
    pub fn hold_replies(&self, of: Waiter) -> u64 {
        let mut buffer = self.journal.buffer.lock();
        if !std::mem::replace(&mut buffer.is_awaited, true) {
            self.journal.wake_at(buffer.position + 1, of);
        }
        buffer.position + 1
    }

    /// Keeps the turn for a connection that has stopped within a request.
    pub fn pause(mut self, who: Waiter) {
        *self.unfinished = Some(who);
    }

    pub fn commit(&mut self) {
        *self.unfinished = None;
        let mut buffer = self.journal.buffer.lock();
        if std::mem::take(&mut buffer.is_awaited) || buffer.bytes.len() > buffer.committed {
            buffer.commit();
        }
    }
}

impl SharedTurn<'_> {
    /// As [`Turn::hold_replies`], if there are any, and then [`Turn::commit`].
    pub fn commit(self, replies_of: Option<Waiter>) -> Option<u64> {
        self.journal.commit_shared(replies_of)
    }
}

impl Drop for SharedTurn<'_> {
    fn drop(&mut self) {
        IS_SHARING.set(false);
        // After a panic there may be entries, which must not reach another job's journal.
        UNCOMMITTED.with_borrow_mut(|entries| {
            entries.clear();
            entries.shrink_to(SPARE_BYTES_MAX);
        });
    }
}

impl KeyTurn<'_> {
    pub fn commit(self) {
        self.journal.commit_shared(None);
    }
}
