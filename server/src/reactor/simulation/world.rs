//! One job and its clients, for stories about a dialect. A session runs only when the reactor has
//! reason to run it, so a lost wake-up shows as a missing reply.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_wire::Limits;

use super::{Network, Peer, SimulatedReactors, Trace};
use crate::accounts::{Account, Resource, Scope};
use crate::dialect::{Effect, protocol_states};
use crate::jobs::{Job, JobSpec, Refusal, Runtime, Tenant};
use crate::reactor::connection::Connection;
use crate::reactor::serve::RUN_STEPS;
use crate::reactor::{JOB_STEPS, Reactor};
use crate::settings::JobOptions;

/// Clients are spread over these in rotation. So any four in a row each have their own, and a story
/// can run one while another is in the middle of a request.
const REACTORS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Client(usize);

impl Client {
    /// Each has a host of its own, unless it came by [`World::connect_from`].
    pub fn peer(self) -> SocketAddr {
        (Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + self.0 as u32), 40_000).into()
    }
}

/// What has happened to one client's connection.
#[derive(Default)]
pub struct History {
    /// All that its session has asked for, timers included.
    pub effects: Vec<Effect>,
    pub wakes: usize,
    pub refusal: Option<Refusal>,
    /// The most memory that an outbox of its has held.
    pub outbox_footprint_max: usize,
}

pub struct World {
    pub job: Arc<Job>,
    pub limits: Limits,
    pub now: Instant,
    /// The budget that a session has in each turn.
    pub steps_per_turn: usize,
    pub steps_spent: usize,
    /// How long each wait that has ended was parked.
    pub parked: Vec<Duration>,
    clients: Vec<(Peer, History)>,
    reactors: SimulatedReactors,
}

impl World {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::with_spec(|_| {})
    }

    pub fn with_spec(adjust: impl FnOnce(&mut JobSpec)) -> Self {
        let mut spec = JobSpec {
            id: 0,
            name: "story".into(),
            launch_id: None,
            address: (Ipv4Addr::LOCALHOST, 29500).into(),
            options: JobOptions::default(),
            is_closed: false,
            home: 0,
            reactors: REACTORS,
        };
        adjust(&mut spec);
        let limits = Limits::default();
        let reactors = SimulatedReactors::new(Network::default(), REACTORS, 0, limits, None);
        let (now, tenant) = (reactors.now(), Tenant::new("storyteller", &Account::server()));
        let account = tenant.account.child(Scope::Job);
        let job = Arc::new(Job::new(spec, tenant, account, protocol_states(), now));
        job.reset_between_launches(true);
        reactors.serve(job.clone(), reactors.bind(job.spec.address).unwrap().0);
        reactors.settle(JOB_STEPS);
        let (steps_spent, parked, clients) = Default::default();
        Self { job, limits, now, steps_per_turn: JOB_STEPS, steps_spent, parked, clients, reactors }
    }

    pub fn connect(&mut self) -> Client {
        self.connect_from(Client(self.clients.len()).peer())
    }

    pub fn connect_from(&mut self, address: SocketAddr) -> Client {
        let peer = self.reactors.network().connect(address, self.job.spec.address, usize::MAX);
        self.clients.push((peer, History::default()));
        // The home reactor goes first, so one round is enough to start the client's receive.
        self.run(|reactors, steps| reactors.round(steps).unwrap_or(0));
        Client(self.clients.len() - 1)
    }

    /// Delivers bytes, and runs until everyone is idle.
    pub fn send(&mut self, client: Client, bytes: &[u8]) {
        self.deliver(client, bytes);
        self.settle();
    }

    /// Delivers bytes and runs nothing, so that a story can set the order with [`World::run_turn`].
    pub fn deliver(&mut self, client: Client, bytes: &[u8]) {
        self.clients[client.0].0.write(bytes);
    }

    /// Takes what the client has been sent since the last call.
    pub fn replies(&mut self, client: Client) -> Vec<u8> {
        self.read(client, usize::MAX)
    }

    pub fn read(&mut self, client: Client, bytes_max: usize) -> Vec<u8> {
        self.clients[client.0].0.read(bytes_max)
    }

    /// The client hangs up. What it had delivered is served first.
    pub fn close(&mut self, client: Client) {
        self.clients[client.0].0.finish_sending();
        self.settle();
    }

    pub fn is_open(&self, client: Client) -> bool {
        self.clients[client.0].0.is_open()
    }

    /// Moves the clock on, stopping at each timer on the way.
    pub fn advance(&mut self, by: Duration) {
        let until = self.now + by;
        while self.now < until {
            self.now = self.reactors.next_timer().map_or(until, |at| at.clamp(self.now, until));
            self.reactors.network().set_clock(self.now);
            self.settle();
        }
    }

    /// What the job is charged, apart from the fixed cost of each connection.
    pub fn used(&self, resource: Resource) -> u64 {
        let connections = self.job.account.used(Resource::Connections);
        self.job.account.used(resource) - connections * fixed_cost(resource)
    }

    /// A quota that leaves room for so many more connections, and for nothing that they ask.
    pub fn tight_quota(&self, resource: Resource, connections: u64) -> Option<u64> {
        Some(self.job.account.used(resource) + connections * fixed_cost(resource))
    }

    pub fn settle(&mut self) {
        self.run(SimulatedReactors::settle);
    }

    /// Gives the client's reactor one turn. Returns whether that was enough for the client.
    pub fn run_turn(&mut self, client: Client) -> bool {
        let reactor = self.with_connection(client, |reactor, _| reactor.index).unwrap();
        self.run(|reactors, steps| reactors.turn(reactor, steps).unwrap_or(0));
        self.with_connection(client, |reactor, at| reactor.connections[at].queued) != Some(true)
    }

    /// Has the server end the connection wherever its session has got to, as a quota may.
    pub fn stop_serving(&mut self, client: Client) {
        self.with_connection(client, |reactor, index| {
            reactor.connections[index].stop_serving();
            reactor.jobs.enqueue(&mut reactor.connections[index]);
        });
    }

    /// Changes bytes that have been received and not served.
    pub fn edit_inbox(&mut self, client: Client, edit: impl FnOnce(&mut [u8])) {
        self.with_connection(client, |reactor, index| {
            let inbox = &mut reactor.connections[index].inbox;
            let mut bytes = inbox.unserved().to_vec();
            edit(&mut bytes);
            inbox.discard();
            inbox.extend(&bytes, bytes.len());
        });
    }

    /// Gives `work` the client's reactor and its index there, unless it has closed.
    fn with_connection<T>(
        &mut self,
        client: Client,
        work: impl FnOnce(&mut Reactor<Network>, usize) -> T,
    ) -> Option<T> {
        let (reactor, index) = self.reactors.cores.get_mut().iter_mut().find_map(|core| {
            let is_its = |it: &&Connection<Network>| it.socket.peer_number() == Some(client.0);
            let index = core.reactor.connections.iter().find(is_its)?.token.index();
            Some((&mut core.reactor, index))
        })?;
        Some(work(reactor, index))
    }

    /// `turns` is given each job's budget, and returns the steps spent.
    fn run(&mut self, turns: impl FnOnce(&SimulatedReactors, usize) -> usize) {
        self.reactors.cores.get_mut().iter_mut().for_each(|it| it.reactor.limits = self.limits);
        self.steps_spent += turns(&self.reactors, RUN_STEPS + self.steps_per_turn);
        for (client, trace) in self.reactors.network().take_traces() {
            let history = &mut self.clients[client].1;
            match trace {
                Trace::Effect(effect) => history.effects.push(effect),
                Trace::Refused(refusal) => history.refusal = Some(refusal),
                Trace::Woken => history.wakes += 1,
                Trace::Parked(time, clients) => self.parked.extend((0..clients).map(|_| time)),
                Trace::Sending { footprint } => {
                    history.outbox_footprint_max = history.outbox_footprint_max.max(footprint);
                }
            }
        }
    }
}

fn fixed_cost(resource: Resource) -> u64 {
    if resource == Resource::Bytes { Connection::<Network>::BYTES as u64 } else { 0 }
}

impl Index<Client> for World {
    type Output = History;

    fn index(&self, client: Client) -> &History {
        &self.clients[client.0].1
    }
}

impl IndexMut<Client> for World {
    fn index_mut(&mut self, client: Client) -> &mut History {
        &mut self.clients[client.0].1
    }
}
