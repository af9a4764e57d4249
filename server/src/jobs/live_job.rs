//! A live job as the registry keeps it, when it is over, and how it is shown.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use muster_api::{LinkTerms, Timestamp};

use super::holds::{HoldEnd, Holds};
use super::launchers::LaunchState;
use super::records::Owner;
use super::{Job, JobRequest};
use crate::accounts::{Charge, Resource};
use crate::settings::JobOptions;

/// How long a launcher's job waits for its first link. A relay that dials again asks again first.
const LINK_PATIENCE: Duration = Duration::from_secs(20);
/// How long a job waits for the rest of its launchers, so that a command that fails at
/// once does not cost each of them a port.
pub(super) const LAUNCHER_PATIENCE: Duration = Duration::from_secs(60);

/// One of this server's jobs, as the API shows it.
pub type Summary = muster_api::Job<JobOptions>;

labels! {
    pub enum Kind {
        Standing => "standing",
        Leased => "leased",
    }
}

labels! {
    pub enum EndReason {
        Requested => "requested",
        Finished => "finished",
        Expired => "expired",
        Replaced => "replaced",
        Failed => "failed",
        Lost => "lost",
        Evicted => "evicted",
        Moved => "moved",
    }
}

pub struct LiveJob {
    pub job: Arc<Job>,
    pub kind: Kind,
    pub holds: Holds,
    /// The full name that its first launcher asked for. A job made ahead goes to the first launch.
    pub launched_as: Option<String>,
    pub created_at: SystemTime,
    /// When a caller was last given its port, and so is owed time to connect.
    pub joined_at: Option<Instant>,
    /// Its count against the tenant's quota of jobs, and the memory that even an empty job takes.
    pub _charges: Vec<Charge>,
}

impl LiveJob {
    /// Unless it has failed or a relaunch has come, never while it has a client, a launcher or a hold.
    pub fn due_to_end(&self, job_idle: Duration, now: Instant) -> Option<EndReason> {
        if self.job.has_failed() {
            return Some(EndReason::Failed);
        }
        let launch_state = self.job.launch_state();
        match launch_state {
            _ if self.kind == Kind::Standing => return None,
            LaunchState::Superseded => return Some(EndReason::Replaced),
            _ if self.holders() > 0 => return None,
            _ => {}
        }
        let vacant_since = self.job.idle_since()?;
        let is_training = self.job.needed_until().is_some_and(|until| now < until);
        let (idle_since, patience) = match (launch_state, self.holds.all_gone()) {
            // It may be only the relay that was killed.
            (LaunchState::Gone { was_killed: true }, _) if is_training => return None,
            (LaunchState::Incomplete(at), _) => {
                return (now >= at + LAUNCHER_PATIENCE).then_some(EndReason::Finished);
            }
            (LaunchState::Gone { .. }, _) | (_, Some(HoldEnd::Dropped)) => {
                return Some(EndReason::Finished);
            }
            // The holder may only be cut off, with its command yet to connect.
            (_, Some(HoldEnd::Lapsed(at))) => (at.max(vacant_since), job_idle),
            _ if self.launched_as.is_some() => (vacant_since, LINK_PATIENCE),
            _ => (vacant_since, job_idle),
        };
        let idle_since = self.joined_at.map_or(idle_since, |at| at.max(idle_since));
        (now >= idle_since + patience && !is_training).then_some(EndReason::Expired)
    }

    pub(super) fn holders(&self) -> usize {
        self.holds.count() + self.job.launchers().count()
    }

    /// Whether any launcher or rank counts on it.
    pub fn is_in_use(&self, now: Instant) -> bool {
        self.holders() > 0
            || self.job.idle_since().is_none()
            || self.job.needed_until().is_some_and(|until| now < until)
    }

    /// A launcher gets the credential too, so that a node asks only once.
    pub fn summary_for(&self, request: &JobRequest) -> Summary {
        let link = request.launch.as_ref().map(|_| LinkTerms {
            credential: self.job.credential(),
            launch_token: Some(self.job.launch_token()),
            offers_tls: self.job.tenant.tls().for_relays.is_some(),
            servers: Vec::new(),
        });
        Summary { link, ..self.summary() }
    }

    pub fn last_summary(&self, reason: EndReason, at: SystemTime) -> Summary {
        let launchers = self.job.launchers();
        let outcome = self.job.attendance.outcome(launchers.count(), launchers.has_agents);
        drop(launchers);
        Summary { outcome: outcome.map(Into::into), ..self.summary().ended(reason.label(), at) }
    }

    pub fn summary(&self) -> Summary {
        let (job, used) = (&self.job, |resource| self.job.account.used(resource));
        let (status, Owner { user, scheduler_id }) =
            (job.journal.status().clone(), job.attendance.owner());
        Summary {
            name: job.name().into(),
            launch_id: job.spec.launch_id.clone(),
            tenant: job.tenant.name.clone(),
            id: job.id_text(),
            kind: self.kind.label().into(),
            state: "running".into(),
            host: job.spec.address.ip().to_string(),
            port: job.spec.address.port(),
            options: job.options(),
            closed: job.spec.is_closed,
            created_at: Timestamp(self.created_at),
            ended_at: None,
            end_reason: None,
            connections: used(Resource::Connections),
            clients_seen: job.clients_ever(),
            waiters: used(Resource::Waits),
            keys: used(Resource::Keys),
            bytes: used(Resource::Bytes),
            holds: self.holders(),
            protection: status.protection().into(),
            recoveries: status.recoveries,
            stuck: job.attendance.is_stuck(),
            user,
            scheduler_id,
            outcome: None,
            first_failure: job.attendance.first_failure(),
            link: None,
            other_fields: Default::default(),
        }
    }
}
