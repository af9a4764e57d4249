//! Holds with a time to live, by which a program that uses the job API keeps a job alive.

use std::sync::Arc;
use std::time::Instant;

use ahash::HashMap;

use super::request::{HoldRequest, NAME_BYTES_MAX};
use crate::accounts::{Account, Charge, OverQuota, Resource};

/// A name of the longest kind, and its slot in a half-full table.
pub(super) const ENTRY_BYTES: usize = NAME_BYTES_MAX + 96;

/// How the last hold went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldEnd {
    /// Its holder finished.
    Dropped,
    /// Its holder died or was cut off, at this time.
    Lapsed(Instant),
}

pub struct Holds {
    /// When each lapses.
    pub(super) live: HashMap<String, Instant>,
    /// Which hold took each rank. It outlasts the hold, which is how a relaunch is recognised.
    pub(super) ranks: HashMap<u32, String>,
    pub(super) last: Option<HoldEnd>,
    pub(super) charge: Charge,
}

impl Holds {
    pub fn new(account: &Arc<Account>) -> Result<Self, OverQuota> {
        let charge = account.charge(Resource::Bytes, 0)?;
        Ok(Self { live: HashMap::default(), ranks: HashMap::default(), last: None, charge })
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    /// How the last hold went, if the job has had holds and has none now.
    pub fn all_gone(&self) -> Option<HoldEnd> {
        self.last.filter(|_| self.live.is_empty())
    }

    /// Whether another hold has had this one's rank.
    pub fn is_repeated_by(&self, hold: &HoldRequest) -> bool {
        hold.rank.and_then(|rank| self.ranks.get(&rank)).is_some_and(|taker| *taker != hold.id)
    }

    /// Takes a hold, or renews it. A renewal costs nothing, so no quota can refuse one.
    pub fn take(&mut self, hold: &HoldRequest, now: Instant) -> Result<(), OverQuota> {
        let new_hold = !self.live.contains_key(&hold.id);
        let new_rank = hold.rank.filter(|rank| !self.ranks.contains_key(rank));
        let added = usize::from(new_hold) + usize::from(new_rank.is_some());
        self.charge.resize((self.entries() + added) * ENTRY_BYTES)?;
        self.live.insert(hold.id.clone(), now + hold.ttl());
        self.ranks.extend(new_rank.map(|rank| (rank, hold.id.clone())));
        Ok(())
    }

    /// Returns whether there was such a hold.
    pub fn release(&mut self, id: &str) -> bool {
        let was_held = self.live.remove(id).is_some();
        if was_held {
            self.last = Some(HoldEnd::Dropped);
            self.shrink();
        }
        was_held
    }

    pub fn lapse(&mut self, now: Instant) {
        let before = self.live.len();
        self.live.retain(|_, lapses| *lapses > now);
        if self.live.len() < before {
            self.last = Some(HoldEnd::Lapsed(now));
            self.shrink();
        }
    }

    /// Empty slots are paid for by nobody.
    fn shrink(&mut self) {
        if self.live.capacity() > 4 * self.live.len() {
            self.live.shrink_to(2 * self.live.len());
        }
        self.charge.shrink_to(self.entries() * ENTRY_BYTES);
    }

    fn entries(&self) -> usize {
        self.live.len() + self.ranks.len()
    }
}
