//! One run: one storm against one server, and everything that is measured around it.

mod jobs;
mod watch;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use muster_api::JobRequest;

use self::jobs::Jobs;
use self::watch::Watch;
use crate::bystander::Bystander;
use crate::generator::{Played, Storm};
use crate::host::TcpCounters;
use crate::invocation::Invocation;
use crate::meter::Meter;
use crate::relays::Relays;
use crate::report::{Case, Phase, Run};
use crate::scenario::Scenario;
use crate::server::{Server, Spec};
use crate::slice::Meeting;

pub struct Trial<'a> {
    pub invocation: &'a Invocation,
    pub case: Case,
    pub spec: &'a Spec,
    /// Counts the runs of this invocation, alike on every slice.
    pub serial: u32,
}

impl Trial<'_> {
    pub fn run(&self) -> Result<Run> {
        let mut server =
            Server::open(self.spec, self.invocation.start_options(self.spec, self.case))?;
        let deadline = Instant::now() + self.invocation.arguments.timeout;
        let Some((mut meeting, its_job)) = self.meet(&mut server, deadline)? else {
            return self.measure(&mut server, fastrand::u64(..), |_| Ok(()), deadline);
        };
        let run = self.measure(&mut server, meeting.seed, |it| meeting.gather_at(it), deadline)?;
        // No slice may end a job while another still uses it.
        meeting.gather_at("exit")?;
        if !meeting.leave()? {
            server.leases.iter_mut().for_each(|leases| leases.disown(&its_job));
        }
        Ok(run)
    }

    /// With the name of the job that it takes, on a server that has no standing one.
    fn meet(&self, server: &mut Server, deadline: Instant) -> Result<Option<(Meeting, String)>> {
        let arguments = &self.invocation.arguments;
        let Some((slice, name)) = arguments.slice.zip(arguments.meet.as_ref()) else {
            return Ok(None);
        };
        let terms = format!(
            "{}, arrivals over {:?}, a hold of {:?}, {} runs",
            self.case, arguments.arrive_over, arguments.hold, arguments.runs
        );
        let job = format!("bench-{name}-{}", self.serial);
        let address = match server.standing {
            Some(standing) => standing,
            None => server.job_address(&job, &JobRequest::default())?,
        };
        let name = format!("{name}/{}", self.serial);
        Ok(Some((Meeting::join(address, &name, slice, &terms, deadline)?, job)))
    }

    fn measure(
        &self,
        server: &mut Server,
        seed: u64,
        mut gather_at: impl FnMut(&str) -> Result<()>,
        deadline: Instant,
    ) -> Result<Run> {
        let (invocation, arguments) = (self.invocation, &self.invocation.arguments);
        // Before any lease, which would expire while a late slice was awaited.
        gather_at("start")?;
        let quiet = server.job_address(&format!("bench-{seed:x}-quiet"), &JobRequest::default())?;
        let (load, jobs) = self.set_up(server, quiet.ip(), seed, deadline)?;
        let storm = Storm::prepare(load, invocation.driver, invocation.threads)?;
        server.meter().map(|meter| meter.settle(None, deadline)).transpose()?;
        gather_at("storm")?;

        let pinger = Bystander::pinging(quiet, deadline)?;
        let (counters_before, relays_before) = (TcpCounters::read(), relay_cpu_time(&jobs)?);
        let mut watch = Watch::new(server, &pinger, jobs.kill.clone(), deadline)?;
        let quiet_job = (arguments.quiet_job)
            .map(|ranks| Bystander::booting(quiet, ranks, invocation.driver, deadline));

        let (before, start) = (own_cpu_time(&jobs)?, Instant::now());
        let title = format!("{} on {}", self.case, self.spec.name);
        let Played { timings, busy_share } = watch.play(&storm, title)?;
        let cores_used = (own_cpu_time(&jobs)? - before).div_duration_f64(start.elapsed());
        let protection = self.protection(watch.server, &jobs)?;
        gather_at("end")?;
        let teardown = self.tear_down(&storm, &jobs, &mut watch, deadline)?;

        let (usage, pause) = (watch.usage()?, watch.pause()?);
        let relay_cpu_time =
            relay_cpu_time(&jobs)?.zip(relays_before).map(|(now, then)| now - then);
        let counters = TcpCounters::read().zip(counters_before).map(|(now, then)| now.since(then));
        let (pings, boots) = (pinger.finish()?, quiet_job.map(Bystander::finish).transpose()?);
        // Leases and relays run outside the ranks' threads, but on their cores.
        let has_helpers = self.case.scenario == Scenario::Launch || !jobs.relays.is_empty();
        let cores_share = if has_helpers { cores_used / invocation.cores as f64 } else { 0.0 };
        jobs.relays.into_iter().try_for_each(|relays| relays.finish(deadline))?;

        let phases = timings.phases.iter();
        Ok(Run {
            server_io: server.driver,
            protection,
            ready_seconds: timings.last_ready_at.as_secs_f64(),
            teardown_seconds: usage.map(|_| teardown.as_secs_f64()),
            server_cpu_seconds: usage.map(|usage| usage.cpu_time.as_secs_f64()),
            server_core_wait_seconds: usage.map(|usage| usage.core_wait.as_secs_f64()),
            server_memory_growth_bytes: usage.map(|usage| usage.memory_growth_bytes),
            server_memory_before_bytes: usage.map(|usage| usage.memory_before_bytes),
            relay_cpu_seconds: relay_cpu_time.map(|time| time.as_secs_f64()),
            pause,
            connect_retries: timings.connect_retries,
            syn_retransmits: counters.map(|counters| counters.syn_retransmits),
            listen_overflows: (counters.filter(|_| quiet.ip().is_loopback()))
                .map(|counters| counters.listen_overflows),
            generator_busy_share: busy_share.max(cores_share.min(1.0)),
            phases: Vec::from_iter(
                phases.map(|it| Phase { name: it.name.into(), times: it.latencies.percentiles() }),
            ),
            bystander: pings.latencies.percentiles(),
            bystander_own_delay_seconds: pings.own_delay_max.as_secs_f64(),
            quiet_job: boots.map(|boots| boots.latencies.percentiles()),
        })
    }

    /// What the server says of the first job, if that is relayed. A journal that could not be
    /// written, or a standby that was not found, would otherwise flatter it unseen.
    fn protection(&self, server: &Server, jobs: &Jobs) -> Result<Option<String>> {
        let relayed =
            jobs.names.first().filter(|_| self.invocation.ranks_per_node(self.spec).is_some());
        let job = server.leases.as_ref().zip(relayed).map(|(leases, name)| leases.api.show(name));
        Ok(job.transpose().context("cannot look the job up")?.map(|job| job.protection))
    }

    /// Returns how long it took.
    fn tear_down(
        &self,
        storm: &Storm,
        jobs: &Jobs,
        watch: &mut Watch,
        deadline: Instant,
    ) -> Result<Duration> {
        let settle_relays = || jobs.relays.iter().try_for_each(|relays| relays.settle(deadline));
        if self.case.scenario.leaves_ranks_waiting() {
            // A reset would discard the WAITs that have not been read yet.
            settle_relays()?;
            watch.await_idle_server()?;
        }
        let start = Instant::now();
        storm.leave(deadline)?;
        settle_relays()?;
        // As the last launcher has it done. Other slices' launchers may still be leaving.
        if self.case.scenario == Scenario::Launch
            && self.invocation.arguments.slice.is_none()
            && let Some(leases) = &mut watch.server.leases
        {
            jobs.names.iter().try_for_each(|name| leases.end(name))?;
        }
        watch.await_closed_connections()?;
        Ok(start.elapsed())
    }
}

fn relay_cpu_time(jobs: &Jobs) -> Result<Option<Duration>> {
    let sum = jobs.relays.iter().map(Relays::cpu_time).sum::<Result<_>>()?;
    Ok((!jobs.relays.is_empty()).then_some(sum))
}

/// Of bench and its relays.
fn own_cpu_time(jobs: &Jobs) -> Result<Duration> {
    Ok(Meter(std::process::id()).cpu_time()? + relay_cpu_time(jobs)?.unwrap_or_default())
}
