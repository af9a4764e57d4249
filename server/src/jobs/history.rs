//! What is remembered of jobs that have ended.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use super::live_job::EndReason;
use super::records::Record;
use super::{Caller, Diagnosis, JobError, Summary};

// Each bound is for one tenant, so that one tenant's churn cannot push out another's failed job.
/// The latest stay whatever their age and size.
pub const ENDED_JOBS_KEPT: usize = 256;
const AGE_MAX: Duration = Duration::from_hours(24);
/// As JSON. No quota pays for it.
const BYTES_MAX: usize = 16 << 20;

pub struct Ended {
    pub summary: Summary,
    // These are made just after the job leaves the registry, with the registry unlocked.
    pub diagnosis: OnceLock<StoredDiagnosis>,
    pub record: OnceLock<Record>,
    bytes: OnceLock<usize>,
}

#[derive(Clone, Debug, serde::Serialize)]
#[serde(untagged)]
pub enum StoredDiagnosis {
    Made(Box<Diagnosis>),
    /// From before an upgrade, in the words of the release that made it.
    Inherited(serde_json::Value),
}

impl Ended {
    pub fn diagnosis(&self) -> Result<&StoredDiagnosis, JobError> {
        self.diagnosis.get().ok_or_else(just_ending)
    }

    pub fn record(&self) -> Result<&Record, JobError> {
        self.record.get().ok_or_else(just_ending)
    }

    /// Call once it has all that it will have.
    pub fn weigh(&self) {
        let record = self.record.get().map(|it| (&it.reports, &it.faults));
        let json = serde_json::to_vec(&(&self.summary, self.diagnosis.get(), record));
        self.bytes.get_or_init(|| json.map_or(0, |json| json.len()));
    }
}

fn just_ending() -> JobError {
    JobError::Unavailable("the job is just ending; ask again".into())
}

#[derive(Default)]
pub struct History(pub(super) BTreeMap<String, VecDeque<Arc<Ended>>>);

impl History {
    /// `jobs_max` is the setting `history_max`.
    pub fn push(&mut self, summary: Summary, jobs_max: usize) -> Arc<Ended> {
        let jobs = self.0.entry(summary.tenant.clone()).or_default();
        jobs.truncate(jobs_max.max(ENDED_JOBS_KEPT) - 1);
        let (diagnosis, record, bytes) = Default::default();
        let ended = Arc::new(Ended { summary, diagnosis, record, bytes });
        jobs.push_front(ended.clone());
        ended
    }

    /// Takes out what is too old or does not fit, for the caller to free with the registry unlocked.
    pub fn trim(&mut self, now: SystemTime) -> Vec<Arc<Ended>> {
        let mut dropped = Vec::new();
        for jobs in self.0.values_mut().filter(|jobs| jobs.len() > ENDED_JOBS_KEPT) {
            let mut bytes = 0;
            let stays = |ended: &&Arc<Ended>| {
                bytes += ended.bytes.get().unwrap_or(&0);
                bytes <= BYTES_MAX && ended.summary.ended_at.is_some_and(|at| now < at.0 + AGE_MAX)
            };
            let kept = jobs.iter().take_while(stays).count();
            dropped.extend(jobs.drain(kept.max(ENDED_JOBS_KEPT)..));
        }
        dropped
    }

    /// The job's last attempt, if it ended to make way for another.
    pub fn replaced(&self, tenant: &str, name: &str) -> Option<&Summary> {
        let mut attempts = self.0.get(tenant)?.iter().map(|ended| &ended.summary);
        let last = attempts.find(|attempt| attempt.has_full_name(name))?;
        (last.end_reason.as_deref() == Some(EndReason::Replaced.label())).then_some(last)
    }

    /// Tenant by tenant, the latest first.
    pub fn seen_by<'a>(&'a self, caller: &'a Caller) -> impl Iterator<Item = &'a Arc<Ended>> {
        self.0.iter().filter(|(tenant, _)| caller.sees(tenant)).flat_map(|(_, jobs)| jobs)
    }
}
