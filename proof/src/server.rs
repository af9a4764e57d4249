//! The real registry and reactors, on a simulated network.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use musterd::Settings;
use musterd::accounts::{Account, Resource};
use musterd::jobs::{Caller, Job, JobRequest, Registry, Runtime, Target};
use musterd::journal::Recovery;
use musterd::reactor::PausedReactors;
use musterd::reactor::simulation::{Network, Peer, SimulatedReactors, Socket};
use musterd::settings::{Quota, TenantSettings, Token};
use musterd::snapshot::{Descriptor, Snapshot, Unfit};
use serde_json::json;

pub const TENANTS: [&str; 2] = ["a", "b"];
const PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 40_000);
/// Few enough that the simulator's small jobs both stay at home and spread.
const SPREAD_AFTER_MAX: usize = 4;

/// A job's tenant and name, which outlast an upgrade.
pub type JobName = (&'static str, &'static str);
pub type Paused = PausedReactors<Network>;

pub struct Server {
    pub registry: Registry<SimulatedReactors>,
}

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let tenants = TENANTS.map(|name| TenantSettings {
        name: name.into(),
        tokens: [("default".into(), Token::new(name).unwrap())].into(),
        quota: Quota::default(),
        client_ca: None,
        networks: vec!["0.0.0.0/0".parse().unwrap()],
    });
    let (job_ports, port_rest) = (20000..=20063, Duration::from_secs(1));
    Settings { tenants: tenants.into(), job_ports, port_rest, ..Settings::default() }
});

#[track_caller]
pub fn assert_nothing_is_charged(account: &Account) {
    use Resource::*;
    let used = [Jobs, Connections, Keys, Bytes, Waits].map(|it| account.used(it));
    assert_eq!(used, [0; 5], "jobs, connections, keys, bytes and waits are still charged");
}

impl Server {
    pub fn new(reactors: usize, rng: &mut Rng) -> Self {
        let server = Self::unconfigured(Network::default(), reactors, rng);
        server.configure();
        server
    }

    /// One that is ready to restore a snapshot.
    pub fn unconfigured(network: Network, reactors: usize, rng: &mut Rng) -> Self {
        let (spread_after, limits) = (rng.usize(..=SPREAD_AFTER_MAX), SETTINGS.limits.into());
        let host =
            SimulatedReactors::new(network, reactors, spread_after, limits, Some(rng.fork()));
        let registry = Registry::new(host, Settings { reactors, ..SETTINGS.clone() }, 1000);
        registry.on_journal_change(|| {});
        Self { registry }
    }

    fn configure(&self) {
        self.registry.tenants.apply(&SETTINGS, &Default::default());
    }

    pub fn reactors(&self) -> &SimulatedReactors {
        &self.registry.runtime
    }

    pub fn account(&self) -> Arc<Account> {
        self.registry.account.clone()
    }

    fn caller(&self, tenant: &str) -> Caller {
        Caller::Tenant(self.registry.tenants.named(tenant).unwrap())
    }

    pub fn create(&self, (tenant, name): JobName, request: &JobRequest) {
        let target = Target { caller: &self.caller(tenant), name, id: None };
        assert!(self.registry.create(target, request).unwrap().1, "the job is there already");
    }

    /// As a relayed launch makes it, and held so that it never expires.
    pub fn create_journaled(&self, job: JobName) {
        let fields = json!({ "launch": { "relayed": true }, "hold": { "id": "test" } });
        let mut request = JobRequest::parse(serde_json::from_value(fields).unwrap()).unwrap();
        request.hold.iter_mut().for_each(|hold| hold.ttl_seconds = 1 << 30);
        self.create(job, &request);
    }

    /// One on another host, with the jobs of these journals.
    pub fn recovered<'a>(
        journals: impl IntoIterator<Item = &'a [u8]>,
        reactors: usize,
        rng: &mut Rng,
    ) -> Self {
        let server = Self::new(reactors, rng);
        for journal in journals {
            server.registry.recover(journal, Recovery::Failover).expect("the journal is refused");
        }
        server
    }

    pub fn job(&self, (tenant, name): JobName) -> Arc<Job> {
        let mut jobs = self.registry.live(&self.caller(tenant)).into_iter().map(|(_, job)| job);
        jobs.find(|job| job.name() == name).expect("the job has gone")
    }

    /// Ends the job under its clients, and checks that all it was charged comes back.
    pub fn end(&self, job @ (tenant, name): JobName) {
        let account = self.job(job).account.clone();
        self.registry.end(Target { caller: &self.caller(tenant), name, id: None }, None).unwrap();
        self.registry.sweep();
        assert_nothing_is_charged(&account);
    }

    pub fn connect(&self, job: JobName, window: usize) -> Peer {
        self.reactors().network().connect(PEER, self.job(job).spec.address, window)
    }

    /// Returns whether any timer is due.
    pub fn advance(&self, by: Duration) -> bool {
        let now = self.reactors().now() + by;
        self.reactors().network().set_clock(now);
        self.reactors().next_timer().is_some_and(|at| at <= now)
    }

    /// Hands everything to a new server, which takes this one's place only if `commits`.
    pub fn upgrade(&mut self, reactors: usize, commits: bool, rng: &mut Rng) {
        let mut other = Self::unconfigured(self.reactors().network().clone(), reactors, rng);
        let mut old = self.reactors().pause(rng.usize(1..20));
        let (bytes, sockets) = self.save(&old).unwrap();
        let new = other.restore(&bytes, |descriptor| Ok(sockets[descriptor].clone()));
        let mut new = new.expect("the snapshot is refused");
        if commits {
            old.own_sockets(false);
            new.own_sockets(true);
            std::mem::swap(self, &mut other);
        }
        let account = other.account();
        drop((old, new, other));
        assert_nothing_is_charged(&account);
    }

    /// Returns the snapshot, and the sockets that it refers to.
    pub fn save(&self, paused: &Paused) -> Result<(Vec<u8>, Vec<Socket>), Unfit> {
        let (mut bytes, mut sockets) = (Vec::new(), Vec::new());
        let mut enclose = |socket: &Socket| {
            sockets.push(socket.clone());
            sockets.len() - 1
        };
        let snapshot =
            self.registry.save(0, 0, |job, saver| paused.save(job, saver, &mut enclose))?;
        snapshot.write(&mut bytes).unwrap();
        Ok((bytes, sockets))
    }

    /// Leaves the reactors paused, with sockets that are not theirs yet.
    pub fn restore(
        &self,
        bytes: &[u8],
        mut claim: impl FnMut(Descriptor) -> Result<Socket, Unfit>,
    ) -> Option<Paused> {
        let (snapshot, mut paused) = (Snapshot::read(bytes).ok()?, self.reactors().pause(1));
        paused.own_sockets(false);
        (self.registry)
            .restore(snapshot, |job, from, loader| paused.restore(job, from, loader, &mut claim))
            .ok()?;
        self.configure();
        Some(paused)
    }
}
