//! What is kept in etcd, and what servers tell each other. `docs/internals/formats.md` lists it.
//!
//! Servers of different releases share these, so no name may change and a new field needs
//! `#[serde(default)]`. If a reader would go wrong by ignoring it, it also needs a new [`FORMAT`].

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use muster_api::Job;
use serde::{Deserialize, Serialize};

use super::failover::CopyId;
use crate::jobs::{EndReason, JobKey, Summary, split_full_name};
use crate::settings::Url;

const FORMAT: &str = "v1";

/// The prefixes, each ending with a slash.
pub struct Keys {
    pub servers: String,
    pub alive: String,
    pub jobs: String,
    pub lost: String,
    predecessors: String,
}

impl Keys {
    pub fn new(prefix: &str) -> Self {
        let under = |folder| format!("{}/{FORMAT}/{folder}/", prefix.trim_end_matches('/'));
        let [servers, alive, jobs, lost] = ["servers", "alive", "jobs", "lost"].map(under);
        Self { servers, alive, jobs, lost, predecessors: under("predecessors") }
    }

    pub fn server(&self, id: &str) -> String {
        format!("{}{id}", self.servers)
    }

    pub fn alive(&self, id: &str) -> String {
        format!("{}{id}", self.alive)
    }

    /// The tenant comes first, so that its jobs can be counted.
    pub fn jobs_of(&self, tenant: &str) -> String {
        format!("{}{tenant}/", self.jobs)
    }

    pub fn job(&self, JobKey { name, tenant }: &JobKey) -> String {
        self.jobs_of(tenant) + name
    }

    pub fn predecessor(&self, JobKey { name, tenant }: &JobKey) -> String {
        format!("{}{tenant}/{name}", self.predecessors)
    }

    pub fn job_key_of(&self, key: &str) -> Option<JobKey> {
        let (tenant, name) = key.strip_prefix(&self.jobs)?.split_once('/')?;
        Some(JobKey::new(name, tenant))
    }

    /// The name comes first, since the operator may ask with no tenant.
    pub fn lost_named(&self, name: &str) -> String {
        format!("{}{}/", self.lost, split_full_name(name).0)
    }

    pub fn lost(&self, JobKey { name, tenant }: &JobKey, id: &str) -> String {
        format!("{}{tenant}/{id}", self.lost_named(name))
    }
}

/// A server from its start to its stop, through any upgrades.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: String,
    pub url: Url,
}

/// Under a server's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    pub load: u64,
    pub takes_jobs: bool,
}

/// Which server has a job's name.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub server: Peer,
    /// Missing between the claim and the creation.
    pub attempt: Option<Attempt>,
    /// In Unix time, by that server's clock.
    #[serde(default)]
    since_micros: u64,
    /// The server that may swap itself in for `server`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<StandbyRecord>,
    /// The copy with which `server` has just taken over, by which it knows its own swap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promoted: Option<CopyId>,
}

#[derive(Serialize, Deserialize)]
pub struct StandbyRecord {
    pub server: Peer,
    pub copy: CopyId,
}

impl Claim {
    pub fn new(server: Peer, attempt: Option<Attempt>) -> Self {
        let since = attempt.as_ref().map(|it| it.created_micros);
        let since_micros = since.unwrap_or_else(|| micros(SystemTime::now()));
        Self { server, attempt, since_micros, standby: None, promoted: None }
    }

    pub fn copy(&self) -> Option<CopyId> {
        self.standby.as_ref().map(|standby| standby.copy)
    }

    /// Whether an attempt on its server was made under it. Others may have followed an older one.
    pub fn covers(&self, attempt: &Attempt) -> bool {
        attempt.created_micros >= self.since_micros
    }

    pub fn id(&self) -> Option<&str> {
        self.attempt.as_ref().map(|attempt| &*attempt.job.id)
    }
}

/// A job whose server has gone.
#[derive(Serialize, Deserialize)]
pub struct Lost {
    pub server: Url,
    pub attempt: Attempt,
}

#[derive(Serialize, Deserialize)]
pub struct Attempt {
    /// In Unix time. It tells the latest of a job's attempts, which may be milliseconds apart.
    pub created_micros: u64,
    pub job: Job,
}

impl Attempt {
    pub fn is_of(&self, JobKey { name, tenant }: &JobKey) -> bool {
        self.job.full_name() == *name && self.job.tenant == *tenant
    }

    /// How long ago it ended, if that was to make way for another.
    pub fn replaced_for(&self) -> Option<Duration> {
        let is_replaced = self.job.end_reason.as_deref() == Some(EndReason::Replaced.label());
        self.job.ended_at.filter(|_| is_replaced).map(|at| at.0.elapsed().unwrap_or_default())
    }
}

impl From<Summary> for Attempt {
    fn from(job: Summary) -> Self {
        let created_micros = micros(job.created_at.0);
        let job = serde_json::from_value(serde_json::json!(job));
        Self { created_micros, job: job.expect("what the API shows, its readers can read") }
    }
}

fn micros(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}
