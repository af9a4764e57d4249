//! Who took part in a job, and what happened. `docs/guide/records.md` describes what is shown.
//!
//! Reactors note a few facts for each host in the job's [`Attendance`]. All else is worked out on
//! the asker's thread, from a [`Census`].

mod attendance;
mod census;
mod faults;
mod handover;
mod queries;
mod roster;
#[cfg(test)]
mod tests;
mod timeline;

use muster_api::{HostFault, Roster, Timeline};
use serde::{Deserialize, Serialize};

pub use attendance::{Attendance, Leaving, Owner, SharedHost};
use census::Census;
pub use census::NodeRanks;
pub use faults::rank_hosts;
pub use queries::{Actor, Found};
pub use roster::{HOSTS_LISTED, HOSTS_LISTED_MAX, RosterQuery};

use super::Summary;

/// The worst hosts, which stay in an ended job's roster.
const HOSTS_KEPT: usize = 16;

/// What stays with a job that has ended.
#[derive(Default)]
pub struct Record {
    /// [`Reports`] as JSON, which is compact, and costs an upgrade only a copy.
    pub reports: String,
    pub faults: Vec<HostFault>,
}

#[derive(Default, Serialize, Deserialize)]
struct Reports {
    roster: Roster,
    timeline: Timeline,
}

impl Record {
    fn of(census: &Census, job: &Summary) -> Self {
        let roster = roster::of(census, &RosterQuery { limit: HOSTS_KEPT, ..Default::default() });
        let reports = Reports { roster, timeline: timeline::of(census, job) };
        let reports = serde_json::to_string(&reports).expect("its maps' keys are text");
        Self { reports, faults: faults::of(census, job) }
    }

    /// Empty for a job that ended under a release that kept none.
    fn reports(&self) -> Reports {
        serde_json::from_str(&self.reports).unwrap_or_default()
    }
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}
