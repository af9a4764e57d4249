//! Setting up a storm's jobs on a server: their scripts, their leases and their relays.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use anyhow::{Result, ensure};
use muster_api::{JobRequest, LaunchRequest};
use muster_cli::{Failure, Kind};

use super::Trial;
use crate::generator::{Kill, LiveJob, Load, Store};
use crate::relays::{Launch, Relays};
use crate::report::Case;
use crate::scenario::Scenario;
use crate::script::{Job, TICK};
use crate::server::Server;

/// What a storm's jobs have besides their load.
#[derive(Default)]
pub struct Jobs {
    /// Empty if they share the standing job.
    pub names: Vec<String>,
    pub relays: Vec<Relays>,
    pub kill: Option<Arc<Kill>>,
    has_sessions: bool,
}

impl Trial<'_> {
    /// `server_ip` is where the ranks' connections go, unless they have relay processes.
    pub(super) fn set_up(
        &self,
        server: &mut Server,
        server_ip: IpAddr,
        seed: u64,
        deadline: Instant,
    ) -> Result<(Load, Jobs)> {
        let (Case { scenario, ranks, jobs: count }, arguments) =
            (self.case, &self.invocation.arguments);
        let here = self.invocation.slice().ranks(ranks);
        let (mut seeds, mut jobs) = (fastrand::Rng::with_seed(seed), Jobs::default());
        let mut live_job = |index| {
            let job = Job {
                ranks,
                seed: seeds.u64(..),
                is_whole: here == (0..ranks),
                check_ins: Some(ranks * count),
                ticks: arguments.hold.div_duration_f64(TICK) as u32,
            };
            let store =
                self.store(server, format!("bench-{seed:x}-{index}"), &mut jobs, deadline)?;
            Ok(LiveJob { store, script: scenario.script(job) })
        };
        let live_jobs = (0..count).map(&mut live_job).collect::<Result<_>>()?;
        if arguments.kill_server {
            let is_protected = jobs.has_sessions || scenario == Scenario::Launch;
            ensure!(is_protected, "--kill-server needs a build that has a journal");
            jobs.kill = Some(Arc::new(Kill::new()));
        }
        let is_simulated = jobs.relays.is_empty();
        let load = Load {
            jobs: live_jobs,
            sources: self.sources(if is_simulated { server_ip } else { [127, 0, 0, 1].into() })?,
            ranks: here,
            ranks_per_node: self.invocation.ranks_per_node(self.spec).filter(|_| is_simulated),
            has_sessions: jobs.has_sessions,
            arrive_over: arguments.arrive_over,
            kill: jobs.kill.clone(),
            phases_ended: AtomicU64::new(0),
        };
        Ok((load, jobs))
    }

    fn store(
        &self,
        server: &mut Server,
        name: String,
        jobs: &mut Jobs,
        deadline: Instant,
    ) -> Result<Store> {
        let (case, invocation) = (self.case, self.invocation);
        let (ranks_per_node, is_journaled) =
            (invocation.ranks_per_node(self.spec), invocation.is_journaled(self.spec));
        let needs_no_lease = case.jobs == 1 && ranks_per_node.is_none() && !is_journaled;
        let leases = match (&mut server.leases, server.standing) {
            (None, Some(standing)) => return Ok(Store::At(standing)),
            (_, Some(standing)) if needs_no_lease => return Ok(Store::At(standing)),
            (leases, _) => leases.as_mut().expect("a target has one address or the other"),
        };
        leases.adopt(&name);
        jobs.names.push(name.clone());
        // A launcher tells the server how many ranks to expect.
        let request =
            JobRequest { ranks: ranks_per_node.map(|_| case.ranks), ..Default::default() };

        if let Some((muster, ranks_per_node)) =
            invocation.arguments.relay_processes.as_ref().zip(ranks_per_node)
        {
            let launch = Launch {
                api: &leases.api,
                muster: muster.as_deref(),
                name: &name,
                job_ranks: case.ranks,
                ranks: invocation.slice().ranks(case.ranks),
                ranks_per_node,
            };
            let relays = Relays::start(&launch, deadline)?;
            let addresses = relays.addresses.clone();
            jobs.relays.push(relays);
            return Ok(Store::BehindRelays { addresses, ranks_per_node });
        }
        if case.scenario == Scenario::Launch {
            return Ok(Store::ToLease { api: leases.api.clone(), name, request });
        }
        if is_journaled && let Some(address) = journaled(server, &name, &request)? {
            jobs.has_sessions = true;
            return Ok(Store::At(address));
        }
        server.job_address(&name, &request).map(Store::At)
    }

    fn sources(&self, server: IpAddr) -> Result<Vec<IpAddr>> {
        let given = &self.invocation.arguments.source;
        if given.is_empty() && server.is_ipv4() && server.is_loopback() {
            return Ok(self
                .invocation
                .limits
                .loopback_sources(self.invocation.connections_here(self.case)));
        }
        for source in given {
            ensure!(source.is_ipv4() == server.is_ipv4(), "{source} cannot send to {server}");
        }
        Ok(given.clone())
    }
}

/// `None` from a build that has no journal, and so does not know the field that asks for one. The
/// report then gives the job's protection as `none`.
fn journaled(server: &mut Server, name: &str, request: &JobRequest) -> Result<Option<SocketAddr>> {
    let launch = Some(LaunchRequest { relayed: true, round_of: None });
    let is_unknown = |it: &Failure| it.kind == Kind::Usage && it.message.contains("unknown field");
    match server.job_address(name, &JobRequest { launch, ..request.clone() }) {
        Err(error) if error.downcast_ref().is_some_and(is_unknown) => Ok(None),
        address => address.map(Some),
    }
}
