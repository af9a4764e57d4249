//! The hosts that were late, lost or failed in recent jobs.

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// `docs/reference/api.md` describes the fields.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostList {
    /// The worst first.
    pub hosts: Vec<HostRecord>,
    pub hosts_omitted: u64,
    /// A sentence for each part of a pool that could not be asked.
    pub gaps: Vec<String>,
}

/// The counts are of launches, so torchrun's agents and rounds count once.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostRecord {
    pub host: String,
    pub launches: u64,
    pub late: u64,
    pub lost: u64,
    pub failed: u64,
    /// The most that it was late by.
    pub late_seconds: f64,
    /// The latest few, the latest first.
    pub faults: Vec<HostFault>,
}

/// What one job showed of one host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostFault {
    pub host: String,
    /// `late`, `lost` or `failed`.
    pub kind: String,
    pub late_seconds: Option<f64>,
    pub status: Option<i32>,
    pub tenant: String,
    /// The job's full name.
    pub job: String,
    pub id: String,
    /// When the job was created.
    pub at: Timestamp,
}
