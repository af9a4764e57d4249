//! Emptying a server: no new jobs, while those that it has run to their end.

use std::sync::atomic::Ordering::SeqCst;

use super::live_job::{Kind, LiveJob};
use super::table::JobTable;
use super::{Job, JobError, JobRequest, Registry, Runtime, Summary, Tenant};
use crate::accounts::Resource;

impl Job {
    /// Whether it has a connection that cannot resume, and so would not follow it in a move.
    pub fn has_direct_clients(&self) -> bool {
        self.account.used(Resource::Connections) > self.sessions().linked() as u64
    }
}

impl<R: Runtime> Registry<R> {
    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    pub fn set_draining(&self, draining: bool) {
        if self.is_draining.swap(draining, SeqCst) != draining {
            tracing::info!(target: "lifecycle", "{}", if draining { "draining" } else { "drain undone" });
        }
    }

    /// The jobs that stopping the server would break.
    pub fn in_use(&self) -> Vec<Summary> {
        let now = self.runtime.now();
        // No launcher tells a standing job that its ranks were killed, so silence must.
        let is_idle = |since| now >= since + self.settings.standing_idle;
        let is_in_use = |it: &&LiveJob| {
            let is_abandoned = it.holders() == 0 && it.job.idle_since().is_some_and(is_idle);
            it.kind == Kind::Leased || (it.is_in_use(now) && !is_abandoned)
        };
        self.table.lock().live.values().filter(is_in_use).map(LiveJob::summary).collect()
    }

    /// A launch that is under way may go on making jobs, as torchrun does for each round.
    pub(super) fn check_drain(
        &self,
        table: &JobTable,
        tenant: &Tenant,
        request: &JobRequest,
    ) -> Result<(), JobError> {
        let round_of = request.launch.as_ref().and_then(|launch| launch.round_of.as_deref());
        let is_callers = |live_job: &LiveJob| {
            let is_held =
                request.hold.as_ref().is_some_and(|it| live_job.holds.live.contains_key(&it.id));
            live_job.job.tenant.name == tenant.name
                && (is_held || round_of == Some(&live_job.job.id_text()))
        };
        if !self.is_draining() || table.live.values().any(is_callers) {
            return Ok(());
        }
        Err(JobError::Unavailable("the server is draining, and takes no new jobs".into()))
    }
}
