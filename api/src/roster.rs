//! Which of a job's ranks are on which host, and what has become of them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// `docs/reference/api.md` describes the fields, and lists the states.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roster {
    pub ranks_by_state: BTreeMap<String, u64>,
    pub hosts_by_state: BTreeMap<String, u64>,
    pub rank_grid: Grid,
    /// Hosts go in the order of their lowest ranks.
    pub host_grid: Grid,
    /// The worst first.
    pub hosts: Vec<RosterHost>,
    /// Hosts that match the query and come after those listed, or that an ended job has not kept.
    pub hosts_omitted: u64,
}

/// Every rank or host, in a bounded number of cells.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    pub per_cell: u64,
    /// A state, and how many cells in a row have it as their worst.
    pub runs: Vec<(String, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RosterHost {
    pub host: String,
    pub state: String,
    /// Of its first command that failed, or 0 once all have succeeded.
    pub status: Option<i32>,
    pub arrived_seconds: Option<f64>,
    pub late_seconds: f64,
    pub ranks: Vec<RankGroup>,
}

/// Ranks of one host that are alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankGroup {
    pub state: String,
    pub status: Option<i32>,
    pub count: u64,
    /// Each one's first and last rank.
    pub ranges: Vec<[u32; 2]>,
}

impl RosterHost {
    pub fn has_rank(&self, rank: u32) -> bool {
        let mut ranges = self.ranks.iter().flat_map(|group| &group.ranges);
        ranges.any(|&[first, last]| (first..=last).contains(&rank))
    }
}
