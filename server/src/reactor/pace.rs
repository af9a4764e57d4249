//! Letting a large job's batches gather.
//!
//! A reactor that keeps up with a storm wakes for one or two links at a time, and pays each time
//! for the wake-up and the journal's write. A short pause shares those among many. It comes only
//! while links are so many and so busy that each would wait far longer for the others.

use std::time::{Duration, Instant};

pub const PAUSE: Duration = Duration::from_micros(200);
/// Only a job with so many connections on the reactor counts.
pub const CONNECTIONS_MIN: usize = 128;
/// A storm is so many runs of its links within [`WINDOW`].
const RUNS_MIN: usize = 32;
const WINDOW: Duration = Duration::from_millis(2);

pub struct Pace {
    window_start: Instant,
    runs: usize,
    was_storm: bool,
    has_run: bool,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { window_start: now, runs: 0, was_storm: false, has_run: false }
    }

    #[inline]
    pub fn note_run(&mut self) {
        (self.runs, self.has_run) = (self.runs + 1, true);
    }

    /// Ask once after each turn.
    #[inline]
    pub fn is_storm(&mut self, now: Instant) -> bool {
        if !std::mem::take(&mut self.has_run) {
            return false;
        }
        let elapsed = now - self.window_start;
        if elapsed >= WINDOW {
            self.was_storm = std::mem::take(&mut self.runs) >= RUNS_MIN && elapsed < 2 * WINDOW;
            self.window_start = now;
        }
        self.was_storm
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each turn ends with a pause, if each has one run and they are `apart`.
    fn pauses(pace: &mut Pace, now: &mut Instant, apart: Duration, turns: usize) -> Vec<bool> {
        let turn = |_| {
            *now += apart;
            pace.note_run();
            pace.is_storm(*now)
        };
        (0..turns).map(turn).collect()
    }

    #[test]
    fn only_a_storm_pauses_and_only_while_it_lasts() {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        let lone_rank = Duration::from_micros(100);
        assert!(!pauses(&mut pace, &mut now, lone_rank, 1000).contains(&true));
        assert!(pauses(&mut pace, &mut now, Duration::from_micros(20), 300)[299]);
        assert!(!pace.is_storm(now), "a turn of other jobs alone");
        assert_eq!(pauses(&mut pace, &mut now, Duration::from_secs(1), 1), [false]);
    }
}
