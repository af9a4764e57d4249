//! The result of a run, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use crate::arguments::{Driver, spelling};
use crate::scenario::Scenario;
use crate::timings::PhaseSummary;

/// The field names are released: add to them, but never rename or remove one.
#[derive(Serialize)]
pub struct Report {
    pub scenario: Scenario,
    pub ranks: u32,
    /// `None` for bench's own server.
    pub target: Option<String>,
    /// Known only for bench's own server.
    pub server_io: Option<Driver>,
    pub generator_io: Driver,
    pub ready_seconds: f64,
    pub connect_retries: u64,
    pub phases: Vec<PhaseSummary>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, ready_seconds, connect_retries, generator_io, .. } = self;
        writeln!(f, "{}: {ranks} ranks ready in {ready_seconds:.3} s", spelling(self.scenario))?;
        write!(f, "server: {}", self.target.as_deref().unwrap_or("bench's own"))?;
        if let Some(driver) = self.server_io {
            write!(f, " on {driver}")?;
        }
        writeln!(f, "; ranks on {generator_io}; {connect_retries} connect retries\n")?;

        write!(f, "{:<14}{:>10}{:>10}{:>10}{:>10}", "phase (ms)", "p50", "p90", "p99", "max")?;
        for phase in &self.phases {
            write!(f, "\n{:<14}", phase.name)?;
            [phase.p50_seconds, phase.p90_seconds, phase.p99_seconds, phase.max_seconds]
                .iter()
                .try_for_each(|seconds| write!(f, "{:>10.2}", seconds * 1e3))?;
        }
        Ok(())
    }
}
