//! What a job has noted of its hosts. Times are milliseconds since the job was created.

use serde::{Deserialize, Serialize};

/// A host, a rank and a status.
pub type Failure = (String, Option<u32>, Option<i32>);

#[derive(Default, Serialize, Deserialize)]
pub struct Attendance {
    pub user: Option<String>,
    pub scheduler_id: Option<String>,
    pub hosts: Vec<AttendingHost>,
    pub has_started: bool,
    pub longest_wait_millis: u64,
    pub failovers: u32,
    pub first_unclean: Option<Failure>,
    pub has_failed: bool,
    pub has_succeeded: bool,
    pub has_error: bool,
}

#[derive(Serialize, Deserialize)]
pub struct AttendingHost {
    pub name: String,
    /// When its first launcher came, its first and last ranks connected, and its last launcher left.
    pub times: [Option<u64>; 4],
    pub ranks: u32,
    pub connections: u64,
    /// Each launcher's rank and status, and whether it was cut off.
    pub leavings: Vec<(Option<u32>, Option<i32>, bool)>,
}

/// What stays with a job that has ended.
#[derive(Default, Serialize, Deserialize)]
pub struct EndedRecord {
    pub user: Option<String>,
    pub scheduler_id: Option<String>,
    pub outcome: Option<String>,
    pub first_failure: Option<Failure>,
    /// These two are JSON, as the job API gives them.
    pub reports: String,
    pub faults: String,
}
