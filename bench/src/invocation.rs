//! What all runs of one invocation share.

use std::cell::Cell;
use std::net::ToSocketAddrs;

use anyhow::Result;
use muster_cli::Address;
use procfs::{CpuInfo, Current};

use crate::arguments::Arguments;
use crate::driver::Driver;
use crate::host::{self, Cpus, Limits};
use crate::report::{Case, Setup};
use crate::scenario::Scenario;
use crate::server::{Admitted, Kind, Spec, StartOptions};
use crate::slice::Slice;

pub struct Invocation {
    pub arguments: Arguments,
    /// The first is the one that the others are compared with.
    pub servers: Vec<Spec>,
    pub driver: Driver,
    pub threads: usize,
    /// How many cores the generator can count on.
    pub cores: usize,
    pub server_cpus: Cpus,
    pub limits: Limits,
    runs_started: Cell<u32>,
}

impl Invocation {
    /// Call before any thread is started.
    pub fn new(arguments: Arguments) -> Result<Self> {
        if arguments.isolate {
            host::isolate()?;
        }
        let servers = arguments.servers();
        let server_cpus = arguments.server_cpus.map_or_else(Cpus::of_this_thread, Ok)?;
        arguments.load_cpus.map(Cpus::confine_this_thread).transpose()?;

        let cores = std::thread::available_parallelism()?.get();
        let shares_cores = arguments.load_cpus.is_none() && servers.iter().any(is_on_loopback);
        let cores = if shares_cores { cores.div_ceil(2) } else { cores };
        let threads = arguments.threads.map_or(cores, usize::from);

        let source_count = match arguments.source.len() {
            0 if servers.iter().all(is_on_loopback) => None,
            count => Some(count.max(1)),
        };
        let other_sockets = arguments.jobs + arguments.quiet_job.unwrap_or(0);
        Ok(Self {
            limits: Limits::read(threads, other_sockets, source_count),
            driver: match arguments.simulates_nodes() {
                // A node waits for its link or a timer, and tokio-uring cannot cancel a receive.
                true => Driver::Epoll,
                false => crate::generator::choose_driver(arguments.io)?,
            },
            arguments,
            servers,
            threads,
            cores,
            server_cpus,
            runs_started: Cell::new(0),
        })
    }

    pub fn slice(&self) -> Slice {
        self.arguments.slice.unwrap_or(Slice::WHOLE)
    }

    /// The stock server knows no relay, so its ranks always connect directly.
    pub fn ranks_per_node(&self, spec: &Spec) -> Option<u32> {
        self.arguments.ranks_per_node.filter(|_| !matches!(spec.kind, Kind::Stock { .. }))
    }

    /// As under `muster run`, relayed jobs are, unless the server is told otherwise.
    pub fn is_journaled(&self, spec: &Spec) -> bool {
        spec.journal().unwrap_or(self.ranks_per_node(spec).is_some())
    }

    pub fn start_options(&self, spec: &Spec, case: Case) -> StartOptions {
        let arguments = &self.arguments;
        StartOptions {
            io: arguments.io,
            cpus: self.server_cpus,
            ranks: self.connections_here(case),
            timeout: arguments.timeout,
            is_journaled: self.is_journaled(spec),
            has_tls: case.scenario == Scenario::Launch,
            will_restart: arguments.kill_server,
            access: arguments.access.clone(),
            admitted: match (&arguments.access.network[..], arguments.slice) {
                ([], None) => Admitted::ThisHost(arguments.source.clone()),
                ([], Some(_)) => Admitted::Unknown,
                (networks, _) => Admitted::Networks(networks.into()),
            },
        }
    }

    /// Of ours, on the server that needs the most connections.
    pub fn ranks_per_connection(&self) -> u32 {
        let fewest = self.servers.iter().map(|it| self.ranks_per_node(it).unwrap_or(1)).min();
        fewest.filter(|_| self.arguments.simulates_nodes()).unwrap_or(1)
    }

    /// The most that this host makes to any one of the servers.
    pub fn connections_here(&self, case: Case) -> u32 {
        let ranks = self.slice().ranks(case.ranks).len() as u32;
        ranks.div_ceil(self.ranks_per_connection()) * case.jobs
    }

    /// Numbers the runs, alike on every slice.
    pub fn next_serial(&self) -> u32 {
        self.runs_started.replace(self.runs_started.get() + 1)
    }

    pub fn describe(&self) -> Setup {
        let arguments = &self.arguments;
        Setup {
            version: env!("CARGO_PKG_VERSION").into(),
            is_debug_build: cfg!(debug_assertions),
            cpu: CpuInfo::current().ok().and_then(|it| it.model_name(0).map(Into::into)),
            kernel: musterd::host::sysctl("kernel.osrelease"),
            generator_io: self.driver,
            generator_threads: self.threads,
            load_cpus: arguments.load_cpus.map(Cpus::numbers),
            server_cpus: arguments.server_cpus.map(Cpus::numbers),
            is_isolated: arguments.isolate,
            ranks_per_node: arguments.ranks_per_node,
            has_relay_processes: arguments.relay_processes.is_some(),
            arrive_over_seconds: arguments.arrive_over.as_secs_f64(),
            hold_seconds: arguments.hold.as_secs_f64(),
            meet: arguments.meet.clone(),
            slices: arguments.slice.into_iter().collect(),
        }
    }
}

/// On IPv4's loopback, that is, where any number of source addresses can be had.
pub fn is_on_loopback(spec: &Spec) -> bool {
    let Kind::Running { address, admin } = &spec.kind else { return true };
    let admin = || Some(Address::parse(admin.as_ref()?, false).ok()?.host_and_port());
    let address = address.clone().or_else(admin).unwrap_or_default();
    let mut found = address.to_socket_addrs().into_iter().flatten();
    found.any(|address| address.is_ipv4() && address.ip().is_loopback())
}
