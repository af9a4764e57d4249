//! A waiter as the keys see it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::claim::{Claim, Tick};

/// Where a wake-up goes. The store only hands it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub reactor: u32,
    pub connection: u64,
    /// Tells apart the waits of a connection that parks many.
    pub tag: u32,
}

impl Address {
    /// In place of a reactor, for a relay's session, whose connection changes.
    const SESSIONS: u32 = u32::MAX;
    /// No connection has it.
    pub const NOWHERE: Self = Self { reactor: 0, connection: u64::MAX, tag: 0 };

    pub fn of_session(link_id: usize) -> Self {
        Self { reactor: Self::SESSIONS, connection: link_id as u64, tag: 0 }
    }

    /// Its link id, if it is a session's.
    #[inline]
    pub fn session(self) -> Option<usize> {
        (self.reactor == Self::SESSIONS).then_some(self.connection as usize)
    }
}

/// The waiters that writes have released. The reactor wakes them once no lock is held.
pub type Wakes = Vec<Address>;

#[derive(Debug)]
pub(super) struct Waiter {
    pub claim: Claim,
    pub address: Address,
    pub since: Instant,
    pub may_need_other_keys: bool,
}

impl Waiter {
    fn tick(&self, wakes: &mut Wakes) -> Tick {
        let tick = self.claim.tick();
        if tick == Tick::Released {
            wakes.push(self.address);
        }
        tick
    }
}

/// The waiters on one key, oldest first.
#[derive(Debug, Default)]
pub(super) struct WaitList {
    waiters: VecDeque<Arc<Waiter>>,
    /// How many have left since the last sweep. It may overcount, which only sweeps sooner.
    departed: usize,
}

impl WaitList {
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn push(&mut self, waiter: Arc<Waiter>) {
        self.waiters.push_back(waiter);
    }

    pub fn take(&mut self) -> Satisfied {
        Satisfied(std::mem::take(self).waiters)
    }

    /// Ticks waiters, oldest first, until one client goes free.
    pub fn tick_oldest(&mut self, wakes: &mut Wakes) {
        while let Some(waiter) = self.waiters.pop_front() {
            if waiter.claim.release_other() {
                wakes.push(waiter.address);
                return self.waiters.push_front(waiter);
            }
            match waiter.tick(wakes) {
                Tick::Released => break,
                // It is still being filed, and its filer will find it free.
                Tick::Counted if !waiter.may_need_other_keys => break,
                Tick::Counted | Tick::Lost => {}
            }
        }
        if self.waiters.len() * 4 <= self.waiters.capacity() {
            self.waiters.shrink_to(self.waiters.len() * 2);
        }
        // Those who have left may be all that remains, and they would keep the key's entry alive.
        self.sweep_if_due();
    }

    /// Notes that one waiter was abandoned. Searching for it would make a whole job's time-out
    /// quadratic, so the list is swept only once half of it has gone. Returns the steps taken.
    pub fn note_departure(&mut self) -> usize {
        self.departed += 1;
        self.sweep_if_due()
    }

    fn sweep_if_due(&mut self) -> usize {
        let listed = self.waiters.len();
        if self.departed * 2 < listed {
            return 1;
        }
        self.waiters.retain(|waiter| !waiter.claim.is_abandoned());
        self.waiters.shrink_to(self.waiters.len() * 2);
        self.departed = 0;
        listed.max(1)
    }

    pub fn parked(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.iter().map(Arc::as_ref).filter(|waiter| !waiter.claim.is_abandoned())
    }
}

/// The waiters that a write took off its key. They sleep on until [`Satisfied::wake`] is called,
/// which lets a write of many keys finish first.
#[derive(Debug, Default)]
#[must_use = "dropping this loses wake-ups"]
pub struct Satisfied(VecDeque<Arc<Waiter>>);

impl Satisfied {
    pub fn merge(&mut self, mut other: Self) {
        if self.0.is_empty() {
            *self = other;
        } else {
            self.0.append(&mut other.0);
        }
    }

    /// Ticks every waiter, and returns how many there were.
    pub fn wake(self, wakes: &mut Wakes) -> usize {
        let count = self.0.len();
        for waiter in self.0 {
            waiter.tick(wakes);
        }
        count
    }
}
