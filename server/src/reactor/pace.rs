//! Letting a large job's batches gather.
//!
//! A reactor that keeps up with a storm wakes for one or two links at a time, and pays each time
//! for the wake-up and the journal's write. A short pause shares those among many. It comes only
//! while links are so many and so busy that each would wait far longer for the others.

use std::time::{Duration, Instant};

pub const PAUSE: Duration = Duration::from_micros(200);
/// Only a job with so many connections on the reactor counts.
pub const CONNECTIONS_MIN: usize = 128;
/// A storm is so many of its links running within [`WINDOW`].
const LINKS_MIN: usize = 16;
const WINDOW: Duration = Duration::from_millis(2);

pub struct Pace {
    window_start: Instant,
    /// The window's number, which is never 0.
    window: u16,
    links: usize,
    was_storm: bool,
    has_run: bool,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { window_start: now, window: 1, links: 0, was_storm: false, has_run: false }
    }

    /// `last_window` is the link's own, and begins as 0.
    #[inline]
    pub fn note_run(&mut self, last_window: &mut u16) {
        self.links += usize::from(std::mem::replace(last_window, self.window) != self.window);
        self.has_run = true;
    }

    /// Ask once after each turn.
    #[inline]
    pub fn is_storm(&mut self, now: Instant) -> bool {
        if !std::mem::take(&mut self.has_run) {
            return false;
        }
        let elapsed = now - self.window_start;
        if elapsed >= WINDOW {
            self.was_storm = std::mem::take(&mut self.links) >= LINKS_MIN && elapsed < 2 * WINDOW;
            (self.window_start, self.window) = (now, self.window.checked_add(1).unwrap_or(1));
        }
        self.was_storm
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of 1,000 turns ends with a pause, if `links` run one by one, `apart`.
    fn pauses(pace: &mut Pace, now: &mut Instant, links: usize, apart: Duration) -> Vec<bool> {
        let mut windows = vec![0; links];
        let turn = |turn: usize| {
            *now += apart;
            pace.note_run(&mut windows[turn % links]);
            pace.is_storm(*now)
        };
        (0..1000).map(turn).collect()
    }

    #[test]
    fn only_a_storm_pauses_and_only_while_it_lasts() {
        let (mut now, fast) = (Instant::now(), Duration::from_micros(20));
        let mut pace = Pace::new(now);
        assert!(!pauses(&mut pace, &mut now, LINKS_MIN - 1, fast).contains(&true));
        assert!(pauses(&mut pace, &mut now, 128, fast)[999]);
        assert!(!pace.is_storm(now), "a turn of other jobs alone");
        assert!(!pauses(&mut pace, &mut now, 128, Duration::from_secs(1)).contains(&true));
    }
}
