//! One job: a name, a port and a private key space.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::incidents::Incidents;
use super::launchers::{LaunchState, Launchers};
use super::stalls::Stalls;
use super::{Attendance, JobKey, ProtocolStates, Refusal, Tenant, full_name};
use crate::accounts::{Account, Charge, Resource};
use crate::journal::{Entry, Journal};
use crate::settings::JobOptions;
use crate::store::{Retired, Store};

/// A store this small is freed on the spot. A larger one would hold up the reactor that reset it.
const FREED_IN_PLACE_BYTES_MAX: u64 = 256 << 10;

/// How the keys of PyTorch's process groups begin: from 2.6, and before it.
const GROUP_PREFIXES: [&[u8]; 2] = [b"/default_pg/", b"//worker/attempt_"];
/// A rank that has met nobody has written fewer.
const LONE_RANK_KEYS_MAX: u64 = 64;

/// Random, so that it also tells apart the attempts of a job across a restart of the server.
pub type JobId = u64;

/// What is fixed about a job for its whole life.
#[derive(Clone, Debug)]
pub struct JobSpec {
    pub id: JobId,
    pub name: String,
    pub launch_id: Option<String>,
    pub address: SocketAddr,
    pub options: JobOptions,
    /// It admits only the hosts of its tenant's launches, and the networks that are named.
    pub is_closed: bool,
    /// The reactor that holds its listener.
    pub home: usize,
    pub reactors: usize,
}

pub struct Job {
    pub spec: JobSpec,
    pub tenant: Arc<Tenant>,
    pub account: Arc<Account>,
    pub journal: Arc<Journal>,
    pub attendance: Arc<Attendance>,
    /// 0 until somebody says.
    pub(super) ranks: AtomicU32,
    pub(super) requests: AtomicU64,
    pub(super) ended: AtomicBool,
    pub(super) failed: AtomicBool,
    pub(super) occupancy: Mutex<Occupancy>,
    pub(super) incidents: Mutex<Incidents>,
    pub(super) stalls: Mutex<Stalls>,
    pub(super) launchers: Mutex<Launchers>,
    /// What its relays must show.
    pub(super) secret: u128,
    pub(super) launch_secret: u128,
    pub(super) states: ProtocolStates,
}

/// A client is a connection that has spoken a protocol. A port scan or a health check is not one,
/// so it neither arms a reset nor keeps keys alive.
pub(super) struct Occupancy {
    pub store: Arc<Store>,
    /// Replaced stores, for housekeeping to free.
    pub retired: Vec<Arc<Retired>>,
    pub clients: usize,
    pub clients_ever: u64,
    /// The most clients at once since there were none.
    pub peak: usize,
    /// Whether a second launch on the same port starts with an empty key space.
    pub resets: bool,
    pub reset_armed: bool,
    /// When the last client left, or the job began.
    pub vacated: Instant,
    /// Whether any client has opened the present store.
    pub used: bool,
}

impl Job {
    pub fn new(
        spec: JobSpec,
        tenant: Arc<Tenant>,
        account: Arc<Account>,
        states: ProtocolStates,
        now: Instant,
    ) -> Self {
        let journal = Arc::<Journal>::default();
        let occupancy = Occupancy {
            store: Arc::new(Store::with_journal(account.clone(), spec.reactors, journal.clone())),
            retired: Vec::new(),
            clients: 0,
            clients_ever: 0,
            peak: 0,
            resets: false,
            reset_armed: false,
            vacated: now,
            used: false,
        };
        let attendance = Arc::new(Attendance::new(account.clone(), journal.clone(), now));
        Self {
            ranks: AtomicU32::new(spec.options.ranks.unwrap_or(0)),
            spec,
            tenant,
            account,
            journal,
            requests: AtomicU64::new(0),
            ended: AtomicBool::new(false),
            failed: AtomicBool::new(false),
            occupancy: Mutex::new(occupancy),
            incidents: Mutex::default(),
            stalls: Mutex::default(),
            launchers: Mutex::new(Launchers::noting_in(attendance.clone())),
            attendance,
            secret: secret(),
            launch_secret: secret(),
            states,
        }
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn full_name(&self) -> String {
        full_name(self.name(), self.spec.launch_id.as_deref())
    }

    pub fn key(&self) -> JobKey {
        JobKey::new(self.full_name(), &self.tenant.name)
    }

    pub fn id_text(&self) -> String {
        format!("{:016x}", self.spec.id)
    }

    pub fn ranks(&self) -> Option<u32> {
        Some(self.ranks.load(Relaxed)).filter(|&ranks| ranks > 0)
    }

    pub fn set_ranks(&self, ranks: u32) {
        self.ranks.store(ranks, Relaxed);
    }

    /// As specified, with `ranks` as it now is.
    pub fn options(&self) -> JobOptions {
        JobOptions { ranks: self.ranks(), ..self.spec.options.clone() }
    }

    pub fn requires_tls(&self) -> bool {
        self.spec.options.tls == Some(true)
    }

    pub fn reset_between_launches(&self, resets: bool) {
        self.occupancy.lock().resets = resets;
    }

    /// Lets a new connection in. It counts against the job until the charge is dropped.
    pub fn admit(&self, peer: IpAddr) -> Result<Charge, Refusal> {
        let networks = &self.spec.options.networks;
        // A closed job decides later, since a relay on any host may show the credential.
        let is_listed = networks.iter().any(|network| network.contains(&peer));
        if !(networks.is_empty() || is_listed || self.spec.is_closed) {
            return Err(Refusal::Network);
        }
        Ok(self.account.charge(Resource::Connections, 1)?)
    }

    pub fn clients_arrived(&self, clients: usize) {
        let mut occupancy = self.occupancy.lock();
        occupancy.clients += clients;
        occupancy.clients_ever += clients as u64;
        occupancy.peak = occupancy.peak.max(occupancy.clients);
    }

    /// Counts a client that says one thing and goes. Its going is no sign that a launch has ended.
    pub fn client_called(&self) {
        let mut occupancy = self.occupancy.lock();
        occupancy.clients_ever += 1;
        occupancy.used = true;
    }

    pub fn client_left(&self, now: Instant) {
        let mut occupancy = self.occupancy.lock();
        occupancy.clients -= 1;
        if occupancy.clients == 0 {
            // One client at a time is a script that leaves keys for the next, unless it was a rank.
            let is_small = self.account.used(Resource::Keys) <= LONE_RANK_KEYS_MAX;
            let was_a_launch =
                occupancy.peak > 1 || (is_small && has_a_groups_key(&occupancy.store));
            occupancy.reset_armed |= occupancy.resets && was_a_launch;
            occupancy.peak = 0;
            occupancy.vacated = now;
        }
    }

    /// The store, for a client's first request to it. If a launch has ended and that request
    /// `starts_a_launch`, the store is a new one. It is never replaced while a client holds it.
    pub fn open_store(&self, starts_a_launch: bool) -> Arc<Store> {
        let mut occupancy = self.occupancy.lock();
        if std::mem::take(&mut occupancy.reset_armed) && starts_a_launch {
            self.reset(&mut occupancy, "a new launch began");
        }
        occupancy.used = true;
        occupancy.store.clone()
    }

    /// Whether the next [`Job::open_store`] may replace it.
    pub fn is_reset_armed(&self) -> bool {
        self.occupancy.lock().reset_armed
    }

    /// The store, for looking at.
    pub fn store(&self) -> Arc<Store> {
        self.occupancy.lock().store.clone()
    }

    /// How many clients are connected, directly or through relays.
    pub fn clients(&self) -> u64 {
        self.occupancy.lock().clients as u64
    }

    /// How many clients have ever connected.
    pub fn clients_ever(&self) -> u64 {
        self.occupancy.lock().clients_ever
    }

    /// Since when the job has had no client. A connection that has not spoken keeps nothing alive.
    pub fn vacant_since(&self) -> Option<Instant> {
        self.vacancy(&self.occupancy.lock())
    }

    fn vacancy(&self, occupancy: &Occupancy) -> Option<Instant> {
        (occupancy.clients == 0).then_some(occupancy.vacated)
    }

    /// Like [`Job::vacant_since`], but ranks that wait to be dialled count as present.
    pub fn idle_since(&self) -> Option<Instant> {
        self.idleness(&self.occupancy.lock())
    }

    fn idleness(&self, occupancy: &Occupancy) -> Option<Instant> {
        self.states.iter().try_fold(self.vacancy(occupancy)?, |since, it| it.idle_since(since))
    }

    /// Drops the keys if nobody has been connected for `idle`.
    pub fn clear_if_idle(&self, idle: Duration, now: Instant) {
        let mut occupancy = self.occupancy.lock();
        if occupancy.used && self.idleness(&occupancy).is_some_and(|since| now - since >= idle) {
            self.reset(&mut occupancy, "it was idle");
        }
    }

    /// Frees replaced stores. That takes a while, so it is not for a reactor to call.
    pub fn free_retired_stores(&self) {
        let retired = std::mem::take(&mut self.occupancy.lock().retired);
        retired.iter().for_each(|store| store.free());
    }

    /// For a job that is coming back from its journal, with only its relays' ranks.
    pub fn set_clients(&self, clients: usize) {
        self.occupancy.lock().clients = clients;
    }

    pub(super) fn reset(&self, occupancy: &mut Occupancy, cause: &str) {
        self.journal.record(Entry::Reset);
        self.attendance.note_start_is_over();
        let (account, journal) = (self.account.clone(), self.journal.clone());
        let fresh = Arc::new(Store::with_journal(account, self.spec.reactors, journal));
        let old = std::mem::replace(&mut occupancy.store, fresh);
        tracing::info!(job = self.name(), keys = old.value_count(), cause, "keys reset");
        if self.account.used(Resource::Bytes) > FREED_IN_PLACE_BYTES_MAX {
            occupancy.retired.push(Retired::new(old));
        }
        self.states.iter().for_each(|state| state.reset(occupancy.vacated));
        (occupancy.used, occupancy.reset_armed) = (false, false);
        *self.incidents() = Incidents::default();
    }

    pub fn launchers(&self) -> MutexGuard<'_, Launchers> {
        self.launchers.lock()
    }

    pub fn is_used(&self) -> bool {
        self.clients_ever() > 0
    }

    pub(super) fn launch_state(&self) -> LaunchState {
        let is_used = self.is_used();
        self.launchers().launch_state(is_used)
    }

    pub fn credential(&self) -> String {
        format!("{:032x}", self.secret)
    }

    pub fn incidents(&self) -> MutexGuard<'_, Incidents> {
        self.incidents.lock()
    }

    /// No other lock is taken while this one is held.
    pub fn stalls(&self) -> MutexGuard<'_, Stalls> {
        self.stalls.lock()
    }

    pub fn count_requests(&self, requests: u64) {
        self.requests.fetch_add(requests, Relaxed);
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Comes before the reactors are told, so that a socket in the mail cannot outlive the job.
    pub fn mark_ended(&self) {
        self.ended.store(true, SeqCst);
    }

    /// Says that a bug may have left the job's state in any shape, so that the registry ends it.
    /// Returns false if that was known.
    pub fn mark_failed(&self) -> bool {
        self.mark_ended();
        !self.failed.swap(true, SeqCst)
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }
}

fn has_a_groups_key(store: &Store) -> bool {
    let mut is_found = false;
    store.visit(|view| is_found |= GROUP_PREFIXES.iter().any(|it| view.name().starts_with(it)));
    is_found
}

fn secret() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("Linux has had getrandom since 3.17");
    u128::from_ne_bytes(bytes)
}
