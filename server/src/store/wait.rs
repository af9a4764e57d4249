//! A wait as its connection sees it: filed key by key, parked, then released or withdrawn.

use std::sync::Arc;
use std::time::Instant;

use ahash::{HashSet, HashSetExt};
use smallvec::SmallVec;

use super::ages::Age;
use super::claim::{self, Claim, Tick};
use super::entry::Entry;
use super::key::Name;
use super::waiter::Waiter;
use super::{Address, Key, Store, StoreError};
use crate::accounts::{Charge, OverQuota, Resource};

/// A [`Waiter`], a [`Wait`], its [`Age`] and the allocator's headers.
const WAIT_BYTES: usize = 256;
/// For each missing key: the waiter in the key's list, and the key in the wait's.
const LISTING_BYTES: usize = 32;

/// A parked wait, of one client or of several that a relay has merged. Unless it was released, it must go to [`Store::withdraw`].
#[derive(Debug)]
pub struct Wait {
    pub(super) waiter: Arc<Waiter>,
    /// The keys it was listed on, so that leaving costs no more than arriving did.
    pub(super) keys: SmallVec<[Key; 2]>,
    /// For a barrier, the key's version with this arrival counted.
    pub(super) arrival_version: Option<u64>,
    pub(super) parked_at: Instant,
    pub(super) bytes: Charge,
    /// Its amount is the clients that the owner has yet to answer.
    pub(super) clients: Charge,
    pub(super) age: Option<Age>,
}

impl Wait {
    pub(super) fn new(
        store: &Store,
        address: Address,
        since: Instant,
        keys_max: usize,
        clients: u32,
    ) -> Result<Self, OverQuota> {
        Ok(Self {
            bytes: store.account.charge(Resource::Bytes, Self::cost(keys_max))?,
            clients: store.account.charge(Resource::Waits, clients as usize)?,
            age: Some(store.ages.add(since)),
            waiter: Arc::new(Waiter {
                claim: Claim::filing(clients - 1),
                address,
                since,
                may_need_other_keys: keys_max > 1,
            }),
            keys: SmallVec::with_capacity(keys_max),
            arrival_version: None,
            parked_at: since,
        })
    }

    fn cost(keys: usize) -> usize {
        WAIT_BYTES + keys * LISTING_BYTES
    }

    pub fn is_released(&self) -> bool {
        self.waiter.claim.is_released()
    }

    pub fn clients(&self) -> u32 {
        self.clients.amount() as u32
    }

    /// How many of its clients have been released. A queue's item releases only one.
    pub fn released_clients(&self) -> u32 {
        let parked = if self.is_released() { 0 } else { 1 + self.waiter.claim.others() };
        self.clients() - parked
    }

    /// Forgets some clients, but not all: first those that have been released.
    pub fn forget_clients(&mut self, clients: u32) {
        let left = self.clients() - clients;
        self.waiter.claim.keep_others(left - 1);
        self.clients.shrink_to(left as usize);
    }

    /// Takes off up to `clients` that are still parked, but never the last. Returns how many.
    pub fn withdraw_others(&mut self, clients: u32) -> u32 {
        let is_taken = |_: &u32| !self.is_released() && self.waiter.claim.take_other();
        let taken = (0..clients).take_while(is_taken).count() as u32;
        self.clients.shrink_to((self.clients() - taken) as usize);
        taken
    }

    /// Since when its client has been waiting, earlier tries included.
    pub fn since(&self) -> Instant {
        self.waiter.since
    }

    /// For a wait that is no sign of trouble, however long. [`Store::oldest_wait`] passes it over.
    pub fn set_expected(&mut self) {
        self.age = None;
    }

    /// Says that this try began later than [`Wait::since`].
    pub fn set_parked_at(&mut self, now: Instant) {
        self.parked_at = now;
    }

    pub fn parked_at(&self) -> Instant {
        self.parked_at
    }

    pub fn is_barrier(&self) -> bool {
        self.arrival_version.is_some()
    }

    /// The keys that were missing when the wait began.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Gives up the wait, as a closing connection does; a barrier keeps the arrival. Returns
    /// `None` if it had been released already.
    pub fn abandon(self) -> Option<Departure> {
        self.waiter.claim.abandon().then_some(Departure(self))
    }
}

/// A wait that is being listed on its keys. Nothing is allocated until one of them is missing.
#[derive(Debug)]
pub struct Filing {
    address: Address,
    since: Instant,
    keys_left: usize,
    clients: u32,
    wait: Option<Wait>,
    /// The keys listed so far, by identity. A key named twice is listed once, since a queue's item
    /// ticks only one listing.
    listed: Option<HashSet<usize>>,
}

impl Filing {
    /// `keys` is how many will be passed to [`Store::file`].
    pub fn new(address: Address, since: Instant, keys: usize) -> Self {
        Self { address, since, keys_left: keys, clients: 1, wait: None, listed: None }
    }

    /// For a wait that a relay has merged.
    pub fn for_clients(self, clients: u32) -> Self {
        Self { clients, ..self }
    }

    fn list(
        &mut self,
        store: &Store,
        name: &mut Name,
        entry: &mut Entry,
    ) -> Result<(), StoreError> {
        let wait = match &mut self.wait {
            Some(wait) => wait,
            None => {
                let keys_max = self.keys_left + 1;
                if keys_max >= claim::KEYS_MAX as usize {
                    return Err(StoreError::Overflow);
                }
                self.listed = (keys_max > 1).then(|| HashSet::with_capacity(keys_max));
                self.wait.insert(Wait::new(
                    store,
                    self.address,
                    self.since,
                    keys_max,
                    self.clients,
                )?)
            }
        };
        let key = name.share();
        if self.listed.as_mut().is_none_or(|listed| listed.insert(key.as_ptr().addr())) {
            entry.traffic().waiters.push(wait.waiter.clone());
            wait.keys.push(key);
        }
        Ok(())
    }

    /// Returns the wait to park, or `None` if every key has been present at some point.
    pub fn finish(self) -> Option<Wait> {
        let mut wait = self.wait?;
        if wait.waiter.claim.filed(wait.keys.len() as u32) == Tick::Released {
            return None;
        }
        wait.keys.shrink_to_fit();
        wait.bytes.shrink_to(Wait::cost(wait.keys.len()));
        Some(wait)
    }
}

/// An abandoned wait that is still listed on its keys.
#[derive(Debug)]
#[must_use = "the keys keep listing the waiter until this is withdrawn"]
pub struct Departure(pub(super) Wait);

impl Departure {
    pub fn wait(&self) -> &Wait {
        &self.0
    }
}

impl Store {
    /// Lists the wait on `key`, unless the key is present.
    #[inline]
    pub fn file(&self, filing: &mut Filing, key: &[u8]) -> Result<(), StoreError> {
        self.file_unless(filing, key, Entry::is_present)
    }

    /// Lists the wait on `key` for its next write, unless it has had one since `version`.
    pub fn file_past(
        &self,
        filing: &mut Filing,
        key: &[u8],
        version: u64,
    ) -> Result<(), StoreError> {
        self.file_unless(filing, key, |entry| entry.version != version)
    }

    #[inline]
    fn file_unless(
        &self,
        filing: &mut Filing,
        key: &[u8],
        satisfied: impl Fn(&Entry) -> bool,
    ) -> Result<(), StoreError> {
        filing.keys_left = filing.keys_left.saturating_sub(1);
        // Most keys are there, and then readers need not take turns.
        if self.look(key, |entry| entry.is_some_and(&satisfied)) {
            return Ok(());
        }
        self.update(key, |name, entry| match satisfied(entry) {
            true => Ok(()),
            false => filing.list(self, name, entry),
        })
    }

    /// Takes the wait off one of its keys. Returns the steps that took, or `None` once it is off
    /// them all.
    pub fn withdraw(&self, departure: &mut Departure) -> Option<usize> {
        let wait = &mut departure.0;
        let key = wait.keys.pop()?;
        let steps = self.update_existing(&key, |entry| match wait.arrival_version {
            Some(_) => entry.barrier().map(|barrier| barrier.arrivals.note_departure()),
            None => entry.traffic.as_mut().map(|traffic| traffic.waiters.note_departure()),
        });
        Some(steps.flatten().unwrap_or(1))
    }
}
