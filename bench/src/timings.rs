//! How long each rank spent in each phase, and the progress bar that follows them.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub struct Timings {
    ranks: usize,
    phases: Vec<Phase>,
    /// Drawn only if stderr is a terminal.
    progress: ProgressBar,
}

struct Phase {
    name: &'static str,
    samples: RefCell<Vec<Duration>>,
}

/// Times one rank's phases, which follow one another without a gap.
pub struct Stopwatch<'a> {
    timings: &'a Timings,
    phase: usize,
    phase_start: Instant,
}

/// Percentiles over the ranks. The field names are those of the JSON report.
#[derive(Debug, PartialEq, Serialize)]
pub struct PhaseSummary {
    pub name: &'static str,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
}

impl Timings {
    pub fn new(phase_names: &[&'static str], ranks: u32) -> Self {
        let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}% {elapsed}");
        let progress = ProgressBar::new(u64::from(ranks) * phase_names.len() as u64)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_message(format!("{ranks} ranks"))
            .with_finish(ProgressFinish::AndClear);
        let phase = |&name| Phase { name, samples: RefCell::default() };
        Self { ranks: ranks as usize, phases: phase_names.iter().map(phase).collect(), progress }
    }

    /// Every rank is timed from the storm's `start`, so that its wait for a first turn counts.
    pub fn stopwatch(&self, start: Instant) -> Stopwatch<'_> {
        Stopwatch { timings: self, phase: 0, phase_start: start }
    }

    /// Where the ranks are that are not ready, as in "3 in connect, 61 in barrier".
    pub fn describe_unfinished(&self) -> String {
        let mut entered = self.ranks;
        let mut places = Vec::new();
        for phase in &self.phases {
            let left = phase.samples.borrow().len();
            if entered > left {
                places.push(format!("{} in {}", entered - left, phase.name));
            }
            entered = left;
        }
        format!("{entered} of {} ranks ready ({})", self.ranks, places.join(", "))
    }

    /// Call once every rank is ready.
    pub fn summarise(&self) -> Vec<PhaseSummary> {
        self.phases.iter().map(|it| summarise(it.name, &mut it.samples.borrow_mut())).collect()
    }
}

impl Stopwatch<'_> {
    /// Ends the current phase, which must be `name`, and starts the next.
    pub fn lap(&mut self, name: &str) {
        let phase = &self.timings.phases[self.phase];
        assert_eq!(phase.name, name, "a script goes through its phases in order");
        let now = Instant::now();
        phase.samples.borrow_mut().push(now - self.phase_start);
        (self.phase, self.phase_start) = (self.phase + 1, now);
        self.timings.progress.inc(1);
    }
}

/// By nearest rank, so that every figure is one that was measured.
fn summarise(name: &'static str, samples: &mut [Duration]) -> PhaseSummary {
    samples.sort_unstable();
    let at = |percent: usize| samples[(samples.len() * percent).div_ceil(100) - 1].as_secs_f64();
    PhaseSummary {
        name,
        p50_seconds: at(50),
        p90_seconds: at(90),
        p99_seconds: at(99),
        max_seconds: at(100),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let figures = |count| {
            let mut samples = Vec::from_iter((1..=count).rev().map(Duration::from_secs));
            let summary = summarise("phase", &mut samples);
            [summary.p50_seconds, summary.p90_seconds, summary.p99_seconds, summary.max_seconds]
        };
        assert_eq!(figures(1), [1.0; 4]);
        assert_eq!(figures(3), [2.0, 3.0, 3.0, 3.0]);
        assert_eq!(figures(200), [100.0, 180.0, 198.0, 200.0]);
    }

    #[test]
    fn unfinished_ranks_are_counted_by_phase() {
        let timings = Timings::new(&["a", "b", "c"], 4);
        for laps in [&["a", "b", "c"][..], &["a", "b"], &["a", "b"]] {
            let mut stopwatch = timings.stopwatch(Instant::now());
            laps.iter().for_each(|name| stopwatch.lap(name));
        }
        assert_eq!(timings.describe_unfinished(), "1 of 4 ranks ready (1 in a, 2 in c)");
    }
}
