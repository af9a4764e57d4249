//! Asking the registry for records. Each is worked out with the registry unlocked.

use std::net::SocketAddr;
use std::sync::Arc;

use muster_api::{HostFault, Roster, Selection, Timeline};

use super::{Census, Record, RosterQuery, faults, roster, timeline};
use crate::jobs::history::{ENDED_JOBS_KEPT, Ended};
use crate::jobs::{Caller, Job, JobError, Registry, Runtime, Summary, Target, longest_wait};

/// Who asked for something that the log should account for.
#[derive(Clone)]
pub struct Actor {
    /// Its name, and never its secret.
    pub token: String,
    pub peer: SocketAddr,
}

pub enum Found {
    Live(Arc<Job>),
    Ended(Arc<Ended>),
}

impl<R: Runtime> Registry<R> {
    pub fn roster(
        &self,
        target: Target<'_>,
        query: &RosterQuery,
    ) -> Result<(Summary, Roster), JobError> {
        let (summary, found) = self.live_or_ended(target)?;
        let roster = match found {
            Found::Live(job) => roster::of(&Census::of(&job, self.runtime.now()), query),
            Found::Ended(ended) => query.narrow(ended.record()?.reports().roster),
        };
        Ok((summary, roster))
    }

    pub fn timeline(&self, target: Target<'_>) -> Result<(Summary, Timeline), JobError> {
        let (summary, found) = self.live_or_ended(target)?;
        let timeline = match found {
            Found::Live(job) => timeline::of(&Census::of(&job, self.runtime.now()), &summary),
            Found::Ended(ended) => ended.record()?.reports().timeline,
        };
        Ok((summary, timeline))
    }

    pub(in crate::jobs) fn live_or_ended(
        &self,
        target: Target<'_>,
    ) -> Result<(Summary, Found), JobError> {
        match self.with_job(target, |live_job| (live_job.summary(), live_job.job.clone())) {
            Ok((job, live)) => {
                Ok((Summary { stuck: self.observe(&live), ..job }, Found::Live(live)))
            }
            Err(JobError::NotFound(message)) => {
                let ended = self.table.lock().find_ended(target)?;
                let ended = ended.ok_or(JobError::NotFound(message))?;
                Ok((ended.summary.clone(), Found::Ended(ended)))
            }
            Err(error) => Err(error),
        }
    }

    /// Notes how long the job has been waiting, and returns whether it is stuck.
    pub(in crate::jobs) fn observe(&self, job: &Job) -> bool {
        job.attendance.note_wait(longest_wait(job, self.runtime.now()), self.settings.stuck_after)
    }

    pub fn list(&self, caller: &Caller, selection: &Selection, with_ended: bool) -> Vec<Summary> {
        let mut jobs = Vec::from_iter(self.live(caller).into_iter().map(|(summary, _)| summary));
        if with_ended {
            // Every torchrun agent lists the ended jobs, so a plain list stays short.
            let is_plain = selection.limit.is_none() && selection.sort.is_none();
            let each_max = if is_plain { ENDED_JOBS_KEPT } else { usize::MAX };
            for of_tenant in
                self.ended(caller).chunk_by(|a, b| a.summary.tenant == b.summary.tenant)
            {
                let matching =
                    of_tenant.iter().map(|it| &it.summary).filter(|it| selection.matches(it));
                jobs.extend(matching.take(each_max).cloned());
            }
        }
        selection.apply(&mut jobs);
        jobs
    }

    /// What the jobs that the caller may see have shown of their hosts.
    pub fn host_faults(&self, caller: &Caller) -> Vec<HostFault> {
        let mut all = Vec::new();
        for (summary, job) in self.live(caller) {
            all.extend(faults::of(&Census::of(&job, self.runtime.now()), &summary));
        }
        let ended = self.ended(caller);
        all.extend(ended.iter().filter_map(|it| it.record.get()).flat_map(|it| it.faults.clone()));
        faults::latest(all)
    }

    fn ended(&self, caller: &Caller) -> Vec<Arc<Ended>> {
        self.table.lock().history.seen_by(caller).cloned().collect()
    }

    /// For a job that has just left the registry, and still has its connections.
    pub(in crate::jobs) fn record_of(&self, job: &Job, summary: &Summary) -> Record {
        self.observe(job);
        Record::of(&Census::of(job, self.runtime.now()), summary)
    }
}

impl Ended {
    /// The job's last line in the log.
    pub(in crate::jobs) fn log(&self, by: Option<&Actor>) {
        let (job, failure) = (&self.summary, self.summary.first_failure.as_ref());
        let timeline = self.record.get().map(|it| it.reports().timeline).unwrap_or_default();
        let slowest = timeline.slowest.first();
        tracing::info!(
            target: "lifecycle",
            job = job.name,
            tenant = job.tenant,
            id = job.id,
            reason = job.end_reason,
            outcome = job.outcome,
            launch_id = job.launch_id,
            user = job.user,
            scheduler_id = job.scheduler_id,
            token = by.map(|by| &by.token),
            peer = by.map(|by| by.peer.to_string()),
            hosts = timeline.hosts,
            ranks_joined = timeline.ranks_joined,
            first_arrival_seconds = timeline.first_arrival_seconds,
            last_arrival_seconds = timeline.last_arrival_seconds,
            slowest_host = slowest.map(|it| &it.host),
            late_seconds = slowest.map(|it| it.late_seconds),
            longest_wait_seconds = timeline.longest_wait_seconds,
            restarts = timeline.restarts,
            failovers = timeline.failovers,
            failed_host = failure.map(|it| &it.host),
            failed_rank = failure.and_then(|it| it.rank),
            failed_status = failure.and_then(|it| it.status),
            "job ended"
        );
    }
}
