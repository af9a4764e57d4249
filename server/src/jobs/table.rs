//! The registry's tables, and how a name is looked up in them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::history::{Ended, History};
use super::journals::Journaled;
use super::live_job::{Kind, LiveJob};
use super::ports::Ports;
use super::request::NAME_BYTES_MAX;
use super::{Caller, Job, JobError, JobId, JobSpec, split_full_name};
use crate::settings::DEFAULT_TENANT;

/// What tells live jobs apart. They are listed in this order, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    /// With its launch id, if it has one.
    pub name: String,
    pub tenant: String,
}

impl JobKey {
    pub fn new(name: impl Into<String>, tenant: impl Into<String>) -> Self {
        Self { name: name.into(), tenant: tenant.into() }
    }
}

/// Which job a request is about.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub caller: &'a Caller,
    pub name: &'a str,
    /// Only this attempt will do.
    pub id: Option<&'a str>,
}

pub struct JobTable {
    pub live: BTreeMap<JobKey, LiveJob>,
    pub history: History,
    pub ports: Ports,
    /// Ended jobs that a reactor may still refer to. Freeing a large store takes a while, so the
    /// last reference must be ours.
    pub unfreed: Vec<Arc<Job>>,
    /// Standing jobs that have failed, and whose ports are yet to be opened again.
    pub failed_standing: Vec<JobSpec>,
    /// By reactor: how many jobs have their home there.
    pub homes: Vec<usize>,
    /// The live jobs whose journals are on.
    pub journaled: BTreeMap<JobId, Journaled>,
}

impl JobTable {
    /// For a job that has been restored.
    pub fn insert(&mut self, live_job: LiveJob, now: Instant) {
        let job = &live_job.job;
        self.homes[job.spec.home] += 1;
        if job.journal.is_on() {
            self.journaled.insert(job.spec.id, Journaled::new(job.clone(), now));
        }
        self.live.insert(job.key(), live_job);
    }

    pub fn find(&self, target: Target<'_>) -> Result<JobKey, JobError> {
        let found = self.matching(target);
        let is_launch = |key: &&JobKey| key.name.contains('@');
        if found.len() > 1 && found.iter().all(|it| is_launch(it) && it.tenant == found[0].tenant) {
            return Err(JobError::several_launches(found.iter().map(|key| &*key.name)));
        }
        match only_one(found, target.name, |key| &key.tenant)? {
            Some(job_key) => Ok(job_key.clone()),
            None => Err(self.not_found(target)),
        }
    }

    pub fn matching(&self, target: Target<'_>) -> Vec<&JobKey> {
        let mut found = visible(self.named(target.name), target);
        if found.is_empty() {
            let prefix = format!("{}@", target.name);
            let launches = self.live.range(JobKey::new(&prefix, "")..);
            found = visible(launches.take_while(|(it, _)| it.name.starts_with(&prefix)), target);
        }
        if let (true, (name, Some(_))) = (found.is_empty(), split_full_name(target.name)) {
            // A job that was made ahead keeps its plain name when a launch takes it.
            let is_taken =
                |live_job: &LiveJob| live_job.launched_as.as_deref() == Some(target.name);
            found = visible(self.named(name).filter(|(_, live_job)| is_taken(live_job)), target);
        }
        // Standing jobs are the operator's own, so it finds one before a tenant's of that name.
        if target.caller.sees(DEFAULT_TENANT) && (target.id.is_none() || found.is_empty()) {
            found.extend(visible(self.standing_on(target.name), target));
        }
        found
    }

    fn named(&self, full_name: &str) -> impl Iterator<Item = (&JobKey, &LiveJob)> {
        let from = JobKey::new(full_name, "");
        self.live.range(from..).take_while(move |(key, _)| key.name == full_name)
    }

    /// Refuses a new job a name by which its tenant finds a standing one.
    pub fn check_unclaimed(&self, JobKey { name, tenant }: &JobKey) -> Result<(), JobError> {
        if tenant == DEFAULT_TENANT && self.standing_on(name).next().is_some() {
            let message = format!("{name} is a standing job's port; use another name");
            return Err(JobError::Conflict(message));
        }
        Ok(())
    }

    /// The standing jobs whose port is `name`, in plain decimal.
    fn standing_on(&self, name: &str) -> impl Iterator<Item = (&JobKey, &LiveJob)> {
        let port = name.parse::<u16>().ok().filter(|port| port.to_string() == name);
        port.into_iter().flat_map(|port| {
            self.live.iter().filter(move |(_, live_job)| {
                live_job.kind == Kind::Standing && live_job.job.spec.address.port() == port
            })
        })
    }

    /// The latest attempt that has ended.
    pub fn find_ended(&self, target: Target<'_>) -> Result<Option<Arc<Ended>>, JobError> {
        Ok(only_one(self.matching_ended(target), target.name, |it| &it.summary.tenant)?.cloned())
    }

    /// Each tenant's latest.
    pub fn matching_ended<'a>(&'a self, target: Target<'a>) -> Vec<&'a Arc<Ended>> {
        let is_it = |ended: &&Arc<Ended>| {
            (ended.summary.name == target.name || ended.summary.has_full_name(target.name))
                && target.id.is_none_or(|id| id == ended.summary.id)
        };
        let mut found: Vec<_> = self.history.seen_by(target.caller).filter(is_it).collect();
        found.dedup_by_key(|ended| &ended.summary.tenant);
        found
    }

    fn not_found(&self, target: Target<'_>) -> JobError {
        let name: String =
            target.name.chars().take(NAME_BYTES_MAX).flat_map(char::escape_default).collect();
        JobError::NotFound(match self.find_ended(target) {
            Ok(Some(ended)) => format!(
                "the job {name} has ended ({}); `muster why {name}` says how it stood",
                ended.summary.end_reason.as_deref().unwrap_or_default()
            ),
            _ => format!("there is no job named \"{name}\""),
        })
    }
}

fn visible<'a>(
    live_jobs: impl Iterator<Item = (&'a JobKey, &'a LiveJob)>,
    target: Target<'_>,
) -> Vec<&'a JobKey> {
    live_jobs
        .filter(|(key, _)| target.caller.sees(&key.tenant))
        .filter(|(_, live_job)| target.id.is_none_or(|id| id == live_job.job.id_text()))
        .map(|(job_key, _)| job_key)
        .collect()
}

/// Only the operator can find several. Its own comes first, and otherwise it must choose.
fn only_one<'a, T>(
    found: Vec<&'a T>,
    name: &str,
    tenant: impl Fn(&T) -> &String,
) -> Result<Option<&'a T>, JobError> {
    let own: Vec<_> = found.iter().copied().filter(|it| tenant(it) == DEFAULT_TENANT).collect();
    match (&found[..], &own[..]) {
        ([], _) => Ok(None),
        ([one], _) | (_, [one]) => Ok(Some(one)),
        (_, []) => {
            let tenants: Vec<_> = found.iter().map(|it| tenant(it).as_str()).collect();
            Err(JobError::ambiguous(name, &tenants))
        }
        _ => Err(JobError::Conflict(format!(
            "several jobs go by {name}; give a standing job's address"
        ))),
    }
}
