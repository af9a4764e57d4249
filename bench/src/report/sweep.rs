//! The answer to "how many ranks within so many seconds?".

use serde::{Deserialize, Serialize};

use crate::scenario::Scenario;

/// For one scenario and one server. Ranks are those of one job.
#[derive(Serialize, Deserialize)]
pub struct Sweep {
    pub scenario: Scenario,
    pub server: String,
    pub within_seconds: f64,
    /// The largest size that was ready in time.
    pub measured: Option<Measured>,
    pub stopped_by: Limit,
    pub projected: Option<Projected>,
    /// Why nothing is `projected`, and what to do.
    pub no_projection: Option<String>,
    pub changes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub ranks: u32,
    pub ready_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// A size was not ready in time.
    Time,
    /// The host cannot hold more.
    Host,
    /// The size that was asked for was ready in time.
    Ranks,
}

/// From `seconds = c * ranks ^ exponent`, fitted to the largest sizes that were measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Projected {
    pub ranks: u32,
    /// Below the time allowed where the projection is cut short.
    pub ready_seconds: f64,
    pub exponent: f64,
}
