//! What a job notes as it runs: when each host came, and how its launchers left.
//!
//! The job's `notes` are locked once for a node or a launcher, and never for a rank or a request.
//! They come after every other lock of the job's, and before a host's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use muster_api::{FAILED, Failure, SUCCEEDED};
use parking_lot::Mutex;

use crate::accounts::{Account, Charge, Resource};
use crate::journal::{Entry, HostTimes, Journal};

/// Besides its name.
const HOST_BYTES: usize = 192;
const EXIT_BYTES: usize = 32;
/// A host's ranks that come closer together than this share one time, and one journal entry.
const TICK_MILLIS: u64 = 50;

pub struct Attendance {
    account: Arc<Account>,
    journal: Arc<Journal>,
    /// A moment, and the job's age at it. A job may be older than this host's clock.
    pub(super) origin: Mutex<(Instant, Duration)>,
    /// A replay takes its times from the journal, since it happens later than what it repeats.
    is_replaying: AtomicBool,
    /// Whoever comes from now on is not part of the job's start.
    pub(super) has_started: AtomicBool,
    is_stuck: AtomicBool,
    pub(super) longest_wait_millis: AtomicU64,
    pub(super) failovers: AtomicU32,
    pub(super) notes: Mutex<Notes>,
}

#[derive(Clone, Debug, Default)]
pub struct Owner {
    pub user: Option<String>,
    pub scheduler_id: Option<String>,
}

#[derive(Default)]
pub(super) struct Notes {
    pub owner: Owner,
    pub hosts: BTreeMap<Arc<str>, SharedHost>,
    /// It may be only a holder that gave no status, until `has_failed`.
    pub first_unclean: Option<Failure>,
    pub has_failed: bool,
    pub has_succeeded: bool,
    /// Some command exited with a status above 0, which no other agent can make good.
    pub has_error: bool,
    charge: Option<Charge>,
}

pub type SharedHost = Arc<Mutex<Host>>;

#[derive(Clone, Default)]
pub struct Host {
    pub(super) times: HostTimes,
    pub(super) ranks_joined: u32,
    /// All that its named ranks have made.
    pub(super) connections: u64,
    /// A copy of the job's, so that a rank takes no lock that nodes share.
    origin: Option<(Instant, Duration)>,
    pub(super) leavings: Vec<Leaving>,
}

/// How a launcher left.
#[derive(Clone, Copy, Debug)]
pub struct Leaving {
    /// Its rank or node rank.
    pub rank: Option<u32>,
    /// `None` if it was killed, but also from `store()`, which cannot know how its process ends.
    pub status: Option<i32>,
    /// Its relay went while it was running.
    pub was_cut_off: bool,
}

impl Leaving {
    pub(super) fn is_failure(&self) -> bool {
        self.was_cut_off || self.status.is_some_and(|status| status != 0)
    }
}

fn age((moment, age): (Instant, Duration), now: Instant) -> u64 {
    (age + now.saturating_duration_since(moment)).as_millis() as u64
}

impl Attendance {
    pub fn new(account: Arc<Account>, journal: Arc<Journal>, now: Instant) -> Self {
        Self {
            account,
            journal,
            origin: Mutex::new((now, Duration::ZERO)),
            is_replaying: false.into(),
            has_started: false.into(),
            is_stuck: false.into(),
            longest_wait_millis: 0.into(),
            failovers: 0.into(),
            notes: Mutex::default(),
        }
    }

    pub(super) fn age_millis(&self, now: Instant) -> u64 {
        age(*self.origin.lock(), now)
    }

    pub fn owner(&self) -> Owner {
        self.notes.lock().owner.clone()
    }

    /// The first to be given of each stays.
    pub fn note_owner(&self, given: &Owner) {
        let Owner { user, scheduler_id } = &mut self.notes.lock().owner;
        *user = user.take().or_else(|| given.user.clone());
        *scheduler_id = scheduler_id.take().or_else(|| given.scheduler_id.clone());
    }

    /// `None` if the job has no memory to spare, since no client should be refused for a record.
    pub fn host(&self, name: &str) -> Option<SharedHost> {
        self.host_in(&mut self.notes.lock(), name)
    }

    fn host_in(&self, notes: &mut Notes, name: &str) -> Option<SharedHost> {
        if let Some(host) = notes.hosts.get(name) {
            return Some(host.clone());
        }
        self.pay(notes, HOST_BYTES + name.len())
            .then(|| notes.hosts.entry(name.into()).or_default().clone())
    }

    fn pay(&self, notes: &mut Notes, bytes: usize) -> bool {
        match &mut notes.charge {
            Some(charge) => charge.grow_into_spare(charge.amount() + bytes),
            none => {
                *none = self.account.charge_spare(Resource::Bytes, bytes);
                none.is_some()
            }
        }
    }

    /// For a host from a snapshot.
    pub(super) fn insert(&self, name: &str, host: Host) {
        let mut notes = self.notes.lock();
        if self.pay(&mut notes, HOST_BYTES + name.len() + host.leavings.len() * EXIT_BYTES) {
            notes.hosts.insert(name.into(), Arc::new(Mutex::new(host)));
        }
    }

    pub fn note_launcher(&self, name: &str, now: Instant) {
        if let Some(host) = self.host(name).filter(|_| !self.has_started.load(Relaxed)) {
            self.stamp(name, &mut host.lock(), now, |times, at| _ = times.came.get_or_insert(at));
        }
    }

    /// `is_first` says that the rank has not connected before.
    pub fn note_rank(&self, name: &str, host: &SharedHost, is_first: bool, now: Instant) {
        let mut host = host.lock();
        host.connections += 1;
        let is_second_visit = host.ranks_joined > 0 && !host.leavings.is_empty();
        if is_first && !is_second_visit && !self.has_started.load(Relaxed) {
            host.ranks_joined = host.ranks_joined.saturating_add(1);
            self.stamp(name, &mut host, now, |times, at| {
                times.first_rank.get_or_insert(at);
                advance(&mut times.last_rank, at);
            });
        }
    }

    pub fn note_leaving(&self, name: &str, leaving: Leaving, now: Instant) {
        let mut notes = self.notes.lock();
        let Leaving { rank, status, .. } = leaving;
        let takes_first_place = match &notes.first_unclean {
            // A holder with no rank is inside another launcher, which will know the status.
            None => leaving.is_failure() || (status.is_none() && rank.is_some()),
            Some(first) => !notes.has_failed && leaving.is_failure() && first.host == name,
        };
        if takes_first_place {
            notes.first_unclean = Some(Failure { host: name.into(), rank, status });
        }
        notes.has_failed |= leaving.is_failure();
        notes.has_succeeded |= status == Some(0);
        notes.has_error |= status.is_some_and(|status| status > 0);
        if let Some(host) = self.host_in(&mut notes, name)
            && self.pay(&mut notes, EXIT_BYTES)
        {
            let mut host = host.lock();
            host.leavings.push(leaving);
            self.stamp(name, &mut host, now, |times, at| advance(&mut times.left, at));
        }
    }

    fn stamp(&self, name: &str, host: &mut Host, now: Instant, set: impl Fn(&mut HostTimes, u64)) {
        if self.is_replaying.load(Relaxed) {
            return;
        }
        let (before, origin) =
            (host.times, *host.origin.get_or_insert_with(|| *self.origin.lock()));
        set(&mut host.times, age(origin, now));
        if host.times != before {
            self.journal.record(Entry::HostTimes { host: name, times: host.times });
        }
    }

    pub fn set_replaying(&self, is_replaying: bool) {
        self.is_replaying.store(is_replaying, Relaxed);
    }

    /// Two relays of one host may have committed theirs in either order.
    pub fn replay_times(&self, name: &str, given: HostTimes) {
        let Some(host) = self.host(name) else { return };
        let HostTimes { came, first_rank, last_rank, left } = &mut host.lock().times;
        (*came, *first_rank) = (came.or(given.came), first_rank.or(given.first_rank));
        (*last_rank, *left) = (given.last_rank.max(*last_rank), given.left.max(*left));
    }

    pub fn note_start_is_over(&self) {
        self.has_started.store(true, Relaxed);
    }

    pub fn note_failover(&self) {
        self.failovers.fetch_add(1, Relaxed);
    }

    /// `wait` is the age of the job's oldest. Returns whether that makes it stuck.
    pub fn note_wait(&self, wait: Option<Duration>, stuck_after: Duration) -> bool {
        let is_stuck = wait.is_some_and(|wait| wait >= stuck_after);
        self.is_stuck.store(is_stuck, Relaxed);
        self.note_longest_wait(wait.unwrap_or_default().as_millis() as u64);
        is_stuck
    }

    pub fn note_longest_wait(&self, millis: u64) {
        // In whole seconds, so that frequent callers cannot fill the journal.
        if self.longest_wait_millis.fetch_max(millis, Relaxed) / 1000 < millis / 1000 {
            self.journal.record(Entry::LongestWait { millis });
        }
    }

    /// As last noted, which is at most about a second ago.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    pub fn first_failure(&self) -> Option<Failure> {
        let notes = self.notes.lock();
        notes.first_unclean.clone().filter(|_| notes.has_failed)
    }

    /// For a job that ends with so many `launchers` still running.
    pub fn outcome(&self, launchers: usize, has_agents: bool) -> Option<&'static str> {
        let notes = self.notes.lock();
        // torchrun's agents go on without one that was killed.
        let went_on = has_agents && notes.has_succeeded && !notes.has_error;
        if notes.has_failed && !went_on {
            return Some(FAILED);
        }
        let is_clean = notes.has_succeeded && notes.first_unclean.is_none();
        (launchers == 0 && (is_clean || went_on)).then_some(SUCCEEDED)
    }
}

fn advance(time: &mut Option<u64>, to: u64) {
    if time.is_none_or(|time| to >= time.saturating_add(TICK_MILLIS)) {
        *time = Some(to);
    }
}
