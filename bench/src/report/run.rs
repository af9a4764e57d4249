//! The figures of one run.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::latency::Percentiles;

/// `None` is a figure that cannot be had, as the CPU time of a server that bench did not start.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub server_io: Option<Driver>,
    /// Of a relayed job, as the job API gave it once the ranks were done.
    pub protection: Option<String>,
    pub ready_seconds: f64,
    pub teardown_seconds: Option<f64>,
    pub server_cpu_seconds: Option<f64>,
    pub server_core_wait_seconds: Option<f64>,
    pub server_memory_growth_bytes: Option<u64>,
    pub server_memory_before_bytes: Option<u64>,
    pub relay_cpu_seconds: Option<f64>,
    pub pause: Option<Pause>,
    pub connect_retries: u64,
    pub syn_retransmits: Option<u64>,
    pub listen_overflows: Option<u64>,
    pub generator_busy_share: f64,
    pub phases: Vec<Phase>,
    pub bystander: Percentiles,
    pub bystander_own_delay_seconds: f64,
    pub quiet_job: Option<Percentiles>,
}

/// What a kill of the server cost. Each time is counted from the kill.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pause {
    pub restart_seconds: f64,
    pub first_answer_seconds: f64,
    pub all_resumed_seconds: f64,
    /// The longest that a rank waited for one reply, which may be for other ranks.
    pub longest_unanswered_seconds: f64,
    pub sessions_resumed: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    #[serde(flatten)]
    pub times: Percentiles,
}

impl Run {
    /// Each set of percentiles, with what it times.
    pub(super) fn percentiles(&self) -> impl Iterator<Item = (&str, &Percentiles)> {
        let phases = self.phases.iter().map(|phase| (phase.name.as_str(), &phase.times));
        let quiet_job = self.quiet_job.iter().map(|times| ("quiet job's boot", times));
        phases.chain([("bystander's PING", &self.bystander)]).chain(quiet_job)
    }

    pub(super) fn percentiles_mut(&mut self) -> impl Iterator<Item = &mut Percentiles> {
        let phases = self.phases.iter_mut().map(|phase| &mut phase.times);
        phases.chain([&mut self.bystander]).chain(&mut self.quiet_job)
    }
}

/// One line, to show while further runs are under way.
impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ready in {:.0} ms", self.ready_seconds * 1e3)?;
        if let Some(seconds) = self.server_cpu_seconds {
            write!(f, ", server CPU {:.0} ms", seconds * 1e3)?;
        }
        if let Some(seconds) = self.relay_cpu_seconds {
            write!(f, ", relays' CPU {:.0} ms", seconds * 1e3)?;
        }
        if let Some(pause) = self.pause {
            write!(f, ", unanswered for {:.0} ms", pause.longest_unanswered_seconds * 1e3)?;
        }
        write!(f, ", worst stall {:.1} ms", self.bystander.max_seconds * 1e3)
    }
}
