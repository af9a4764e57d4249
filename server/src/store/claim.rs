//! The atomics that decide how a wait ends, for each of its clients.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sync::AtomicU32;

/// Set once the wait has been cancelled or its connection has closed.
const ABANDONED: u32 = 1 << 31;
/// The countdown starts here, above any number of keys, so that a half-filed wait cannot reach 0.
pub const KEYS_MAX: u32 = 1 << 30;

/// A countdown of missing keys that either reaches zero or is abandoned, never both.
///
/// A merged wait has other clients beside its last. They go with the countdown, unless they have
/// been taken off one at a time, by a queue's items or by the wait's owner.
#[derive(Debug)]
pub struct Claim {
    missing: AtomicU32,
    others: AtomicU32,
}

/// What the arrival of one key did to a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tick {
    /// Other keys are still missing.
    Counted,
    /// That was the last one. Exactly one caller sees this, and it must wake the waiter.
    Released,
    /// Nobody is waiting any more.
    Lost,
}

impl Claim {
    pub fn filing(others: u32) -> Self {
        Self { missing: AtomicU32::new(KEYS_MAX), others: AtomicU32::new(others) }
    }

    pub fn others(&self) -> u32 {
        self.others.load(Acquire)
    }

    /// Takes one of the other clients off. Returns false if there is none.
    pub fn take_other(&self) -> bool {
        self.others.fetch_update(AcqRel, Acquire, |others| others.checked_sub(1)).is_ok()
    }

    /// Takes off all but `kept` of the other clients, and returns how many there were.
    pub fn keep_others(&self, kept: u32) -> u32 {
        self.others.fetch_min(kept, AcqRel)
    }

    /// For a queue's item, in place of a tick that would release every client.
    pub fn release_other(&self) -> bool {
        self.missing.load(Acquire) == 1 && self.take_other()
    }

    /// Ends the filing, which listed this wait on `keys` keys. Writers may have ticked them all
    /// already, and then the filer is the one who sees [`Tick::Released`].
    pub fn filed(&self, keys: u32) -> Tick {
        debug_assert!(keys < KEYS_MAX);
        self.count_down(KEYS_MAX - keys)
    }

    /// To be called at most once for each key that the wait is listed on.
    pub fn tick(&self) -> Tick {
        self.count_down(1)
    }

    fn count_down(&self, by: u32) -> Tick {
        match self.missing.fetch_sub(by, AcqRel) {
            before if before & ABANDONED != 0 => Tick::Lost,
            before if before == by => Tick::Released,
            _ => Tick::Counted,
        }
    }

    /// Returns false if the release came first. Only the wait's owner calls this, and only once.
    pub fn abandon(&self) -> bool {
        self.missing.fetch_or(ABANDONED, AcqRel) != 0
    }

    pub fn is_released(&self) -> bool {
        self.missing.load(Acquire) == 0
    }

    pub fn is_abandoned(&self) -> bool {
        self.missing.load(Acquire) & ABANDONED != 0
    }
}
