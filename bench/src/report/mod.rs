//! What was measured, and its three forms: JSON, text and a page.
//!
//! The field names are released: add to them, but never rename or remove one.

mod escape;
mod html;
mod merge;
mod plot;
mod pool;
mod run;
mod sections;
mod summary;
mod sweep;
mod text;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::merge::merge;
use self::pool::Pool;
pub use self::run::{Pause, Phase, Run};
pub use self::summary::{Ratios, Summary};
pub use self::sweep::{Limit, Measured, Projected, Sweep};
use crate::driver::Driver;
use crate::scenario::Scenario;
use crate::slice::Slice;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub setup: Setup,
    pub results: Vec<Outcome>,
    pub sweeps: Vec<Sweep>,
    #[serde(default)]
    pub pools: Vec<Pool>,
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub version: String,
    pub is_debug_build: bool,
    pub cpu: Option<String>,
    pub kernel: Option<String>,
    pub generator_io: Driver,
    pub generator_threads: usize,
    pub load_cpus: Option<Vec<usize>>,
    pub server_cpus: Option<Vec<usize>>,
    pub is_isolated: bool,
    pub ranks_per_node: Option<u32>,
    #[serde(default)]
    pub has_relay_processes: bool,
    pub arrive_over_seconds: f64,
    pub hold_seconds: f64,
    pub meet: Option<String>,
    /// Those that the report covers. Empty if one host played every rank.
    pub slices: Vec<Slice>,
}

/// A storm: `jobs` jobs of `ranks` ranks each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub scenario: Scenario,
    pub ranks: u32,
    pub jobs: u32,
}

/// All runs of one case against one server.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub case: Case,
    pub server: String,
    #[serde(flatten)]
    pub summary: Summary,
    /// `None` for the first server of a case, with which the others are compared.
    pub ratios: Option<Ratios>,
    pub runs: Vec<Run>,
}

impl Outcome {
    /// `runs` must not be empty.
    pub fn new(case: Case, server: String, runs: Vec<Run>) -> Self {
        Self { case, server, summary: Summary::of(&runs), ratios: None, runs }
    }
}

impl Report {
    pub fn new(setup: Setup, mut results: Vec<Outcome>, sweeps: Vec<Sweep>) -> Self {
        for outcomes in results.chunk_by_mut(|a, b| a.case == b.case) {
            let (first, others) = outcomes.split_first_mut().expect("a chunk is not empty");
            for other in others {
                other.ratios = Some(Ratios::new(first, other));
            }
        }
        if !setup.is_partial() {
            let runs = results.iter_mut().flat_map(|outcome| &mut outcome.runs);
            runs.flat_map(Run::percentiles_mut).for_each(|it| it.buckets = Vec::new());
        }
        Self { setup, results, sweeps, pools: Vec::new() }
    }

    /// Answers, from each result, what so many such jobs need to be ready within the time.
    pub fn size_pools(&mut self, jobs: u32, within_seconds: f64) {
        self.pools = self.results.iter().map(|it| Pool::new(it, jobs, within_seconds)).collect();
    }

    /// The outcomes of each case, one for each server.
    fn comparisons(&self) -> impl Iterator<Item = &[Outcome]> {
        self.results.chunk_by(|a, b| a.case == b.case)
    }
}

impl Setup {
    fn is_partial(&self) -> bool {
        self.slices.first().is_some_and(|slice| self.slices.len() < slice.count as usize)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ", self.scenario)?;
        if self.jobs > 1 {
            write!(f, "{} jobs of ", self.jobs)?;
        }
        write!(f, "{} rank{}", self.ranks, if self.ranks == 1 { "" } else { "s" })
    }
}
