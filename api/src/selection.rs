//! Which jobs a list has, and in what order. A server and a pool choose by the same rules.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::Job;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub only: Option<Only>,
    pub user: Option<String>,
    /// Part of the full name, or of the scheduler's id.
    pub name: Option<String>,
    pub sort: Option<Sort>,
    pub limit: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Only {
    Running,
    Stuck,
    Ended,
    Failed,
    Succeeded,
}

/// Names go up, and the rest go down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    Name,
    Created,
    Stuck,
    Connections,
    Waiters,
    Bytes,
}

impl Selection {
    /// Whether only a job that has ended can match.
    pub fn needs_ended(&self) -> bool {
        matches!(self.only, Some(Only::Ended | Only::Failed | Only::Succeeded))
    }

    pub fn matches<O>(&self, job: &Job<O>) -> bool {
        let is_in_state = |only| match only {
            Only::Running => job.is_live(),
            Only::Stuck => job.stuck,
            Only::Ended => !job.is_live(),
            Only::Failed => job.outcome.as_deref() == Some(crate::FAILED),
            Only::Succeeded => job.outcome.as_deref() == Some(crate::SUCCEEDED),
        };
        let is_named = |part: &str| {
            job.full_name().contains(part)
                || job.scheduler_id.as_ref().is_some_and(|id| id.contains(part))
        };
        self.only.is_none_or(is_in_state)
            && (self.user.is_none() || self.user == job.user)
            && self.name.as_deref().is_none_or(is_named)
    }

    /// Jobs that sort alike keep their order.
    pub fn apply<O>(&self, jobs: &mut Vec<Job<O>>) {
        jobs.retain(|job| self.matches(job));
        match self.sort {
            None => {}
            Some(Sort::Name) => jobs.sort_by_cached_key(Job::full_name),
            Some(Sort::Created) => jobs.sort_by_cached_key(|job| Reverse(job.created_at)),
            Some(Sort::Stuck) => jobs.sort_by_cached_key(|job| !job.stuck),
            Some(Sort::Connections) => jobs.sort_by_cached_key(|job| Reverse(job.connections)),
            Some(Sort::Waiters) => jobs.sort_by_cached_key(|job| Reverse(job.waiters)),
            Some(Sort::Bytes) => jobs.sort_by_cached_key(|job| Reverse(job.bytes)),
        }
        jobs.truncate(self.limit.unwrap_or(usize::MAX));
    }
}
