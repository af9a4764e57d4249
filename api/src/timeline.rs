//! How a job started. Times are seconds since the job was created.

use serde::{Deserialize, Serialize};

/// `docs/reference/api.md` describes the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    pub hosts: u64,
    pub ranks_joined: u64,
    pub first_arrival_seconds: Option<f64>,
    pub last_arrival_seconds: Option<f64>,
    /// The latest first.
    pub slowest: Vec<SlowHost>,
    pub longest_wait_seconds: f64,
    pub restarts: u32,
    pub failovers: u32,
    /// For a round of torchrun: how many came before it.
    pub round: Option<u64>,
    pub curve: Vec<CurvePoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowHost {
    pub host: String,
    /// Behind the job's median host.
    pub late_seconds: f64,
    /// Some of its ranks have yet to connect.
    pub is_awaited: bool,
}

/// How many had come by this time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CurvePoint {
    pub seconds: f64,
    pub hosts: u64,
    pub ranks: u64,
}
