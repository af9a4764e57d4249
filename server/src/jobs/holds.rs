//! The launchers that are keeping a job alive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::{HashMap, HashSet};

use super::request::{HoldRequest, NAME_BYTES_MAX};
use crate::store::{Account, Charge, OverQuota, Resource};

/// A name of the longest kind, and its slot in a half-full table.
pub(super) const ENTRY_BYTES: usize = NAME_BYTES_MAX + 96;

/// How the last hold went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parted {
    /// Its launcher finished.
    Dropped,
    /// Its launcher died or was cut off, at this time.
    Lapsed(Instant),
}

pub struct Holds {
    /// When each lapses.
    pub(super) live: HashMap<String, Instant>,
    /// Which hold took each rank. It outlasts the hold, which is how a relaunch is recognised.
    pub(super) ranks: HashMap<u32, String>,
    /// The holds that launchers took and have not dropped. One that has only lapsed may come back.
    pub(super) launchers: HashSet<String>,
    /// When one of those was last taken or renewed.
    pub(super) heard_at: Option<Instant>,
    /// When a newcomer began to wait for that to happen again.
    pub(super) listening_since: Option<Instant>,
    pub(super) last: Option<Parted>,
    pub(super) charge: Charge,
}

impl Holds {
    pub fn new(account: &Arc<Account>) -> Result<Self, OverQuota> {
        Ok(Self {
            live: HashMap::default(),
            ranks: HashMap::default(),
            launchers: HashSet::default(),
            heard_at: None,
            listening_since: None,
            last: None,
            charge: account.charge(Resource::Bytes, 0)?,
        })
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    /// How the last hold went, if the job has had holds and has none now.
    pub fn all_gone(&self) -> Option<Parted> {
        self.last.filter(|_| self.live.is_empty())
    }

    /// The other hold that has had this one's rank.
    pub fn rival_of(&self, hold: &HoldRequest) -> Option<&str> {
        self.taker(hold).filter(|taker| *taker != hold.id)
    }

    /// Whether the hold is live, or its launcher vanished without dropping it.
    pub fn remembers(&self, id: &str) -> bool {
        self.live.contains_key(id) || self.launchers.contains(id)
    }

    /// Whether the attempt has launchers, and `hold` is a new launcher's or repeats a rank.
    pub fn is_stranger(&self, hold: &HoldRequest) -> bool {
        let is_known = self.remembers(&hold.id) || self.taker(hold) == Some(&hold.id);
        let is_new_launcher = hold.waited_ms.is_some() && !is_known;
        !self.launchers.is_empty() && (is_new_launcher || self.rival_of(hold).is_some())
    }

    pub fn heard_within(&self, time: Duration, now: Instant) -> bool {
        self.heard_at.is_some_and(|at| now - at < time)
    }

    /// Notes that a newcomer waits for word from a launcher. Returns how long any has done so.
    pub fn listen(&mut self, now: Instant) -> Duration {
        now - *self.listening_since.get_or_insert(now)
    }

    /// Takes a hold, or renews it. A renewal costs nothing, so no quota can refuse one.
    pub fn take(&mut self, hold: &HoldRequest, now: Instant) -> Result<(), OverQuota> {
        let new_hold = !self.live.contains_key(&hold.id);
        let new_rank = hold.rank.filter(|rank| !self.ranks.contains_key(rank));
        let new_launcher = hold.waited_ms.is_some() && !self.launchers.contains(&hold.id);
        let added: usize =
            [new_hold, new_rank.is_some(), new_launcher].map(usize::from).iter().sum();
        self.charge.resize((self.entries() + added) * ENTRY_BYTES)?;
        self.live.insert(hold.id.clone(), now + hold.ttl());
        self.ranks.extend(new_rank.map(|rank| (rank, hold.id.clone())));
        self.launchers.extend(new_launcher.then(|| hold.id.clone()));
        if self.launchers.contains(&hold.id) {
            (self.heard_at, self.listening_since) = (Some(now), None);
        }
        Ok(())
    }

    pub fn release(&mut self, id: &str) {
        self.launchers.remove(id);
        if self.live.remove(id).is_some() {
            self.last = Some(Parted::Dropped);
        }
        self.shrink();
    }

    pub fn lapse(&mut self, now: Instant) {
        let before = self.live.len();
        self.live.retain(|_, lapses| *lapses > now);
        if self.live.len() < before {
            self.last = Some(Parted::Lapsed(now));
            self.shrink();
        }
    }

    fn taker(&self, hold: &HoldRequest) -> Option<&str> {
        self.ranks.get(&hold.rank?).map(String::as_str)
    }

    /// Empty slots are paid for by nobody.
    fn shrink(&mut self) {
        if self.live.capacity() > 4 * self.live.len() {
            self.live.shrink_to(2 * self.live.len());
        }
        if self.launchers.capacity() > 4 * self.launchers.len() {
            self.launchers.shrink_to(2 * self.launchers.len());
        }
        self.charge.shrink_to(self.entries() * ENTRY_BYTES);
    }

    fn entries(&self) -> usize {
        self.live.len() + self.ranks.len() + self.launchers.len()
    }
}
