//! How long ranks spent in each phase. It is told the time, so one reading can serve many ranks.

use std::time::Duration;

use crate::latency::Latencies;

/// Those of one thread, until they are added up. Times are since the start of the storm.
pub struct Timings {
    pub phases: Vec<Phase>,
    pub ranks_ready: u32,
    pub last_ready_at: Duration,
    pub connect_retries: u64,
}

pub struct Phase {
    pub name: &'static str,
    pub latencies: Latencies,
    ranks_inside: u32,
}

/// The phase that a rank is in, if any, and when that began.
#[derive(Default)]
pub struct Stopwatch(Option<(u8, Duration)>);

impl Stopwatch {
    pub fn phase(&self) -> Option<u8> {
        self.0.map(|(phase, _)| phase)
    }
}

impl Timings {
    pub fn new(phase_names: &[&'static str]) -> Self {
        let phase = |&name| Phase { name, latencies: Latencies::default(), ranks_inside: 0 };
        let phases = phase_names.iter().map(phase).collect();
        Self { phases, ranks_ready: 0, last_ready_at: Duration::ZERO, connect_retries: 0 }
    }

    pub fn enter(&mut self, stopwatch: &mut Stopwatch, phase: u8, now: Duration) {
        self.leave(stopwatch, now);
        self.phases[usize::from(phase)].ranks_inside += 1;
        stopwatch.0 = Some((phase, now));
    }

    pub fn leave(&mut self, stopwatch: &mut Stopwatch, now: Duration) {
        if let Some((phase, start)) = stopwatch.0.take() {
            let phase = &mut self.phases[usize::from(phase)];
            phase.ranks_inside -= 1;
            phase.latencies.record(now.saturating_sub(start), 1);
        }
    }

    pub fn ready(&mut self, stopwatch: &mut Stopwatch, now: Duration) {
        self.leave(stopwatch, now);
        (self.ranks_ready, self.last_ready_at) = (self.ranks_ready + 1, now);
    }

    pub fn add(&mut self, other: &Self) {
        for (ours, theirs) in self.phases.iter_mut().zip(&other.phases) {
            ours.latencies.add(&theirs.latencies);
            ours.ranks_inside += theirs.ranks_inside;
        }
        self.ranks_ready += other.ranks_ready;
        self.last_ready_at = self.last_ready_at.max(other.last_ready_at);
        self.connect_retries += other.connect_retries;
    }

    /// As in "1 of 4 ranks ready, 1 in connect, 2 in barrier".
    pub fn describe(&self, ranks: u32) -> String {
        let occupied = self.phases.iter().filter(|phase| phase.ranks_inside > 0);
        occupied.fold(format!("{} of {ranks} ranks ready", self.ranks_ready), |text, phase| {
            format!("{text}, {} in {}", phase.ranks_inside, phase.name)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unfinished_ranks_are_counted_by_phase_over_all_threads() {
        let mut sum = Timings::new(&["a", "b", "c"]);
        for (phases_entered, is_ready) in [(3, true), (3, false), (3, false), (1, false)] {
            let (mut thread, mut stopwatch) =
                (Timings::new(&["a", "b", "c"]), Stopwatch::default());
            (0..phases_entered).for_each(|it| thread.enter(&mut stopwatch, it, Duration::ZERO));
            if is_ready {
                thread.ready(&mut stopwatch, Duration::ZERO);
            }
            sum.add(&thread);
        }
        assert_eq!(sum.describe(4), "1 of 4 ranks ready, 1 in a, 2 in c");
    }
}
