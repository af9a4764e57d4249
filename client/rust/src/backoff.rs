//! Pauses between retries, and the time left for them.

use std::time::{Duration, Instant};

/// Short, because the server is often starting at the same moment.
const PAUSE_FIRST: Duration = Duration::from_millis(10);
/// Bounds how long a job idles after a late server has come up.
const PAUSE_MAX: Duration = Duration::from_secs(2);

/// Pauses that double. Each is drawn from the upper half of its range, so that ranks which failed
/// together do not return together.
pub(crate) struct Backoff {
    ceiling: Duration,
}

impl Backoff {
    pub(crate) fn new() -> Self {
        Self { ceiling: PAUSE_FIRST }
    }

    /// The next pause, or `None` if no time is left to try again.
    pub(crate) fn next_pause(&mut self, time_left: Duration) -> Option<Duration> {
        let pause = self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.ceiling = PAUSE_MAX.min(self.ceiling * 2);
        (!time_left.is_zero()).then(|| pause.min(time_left))
    }
}

/// A time-out that has begun to run. Unlike an [`Instant`], it can be [`Duration::MAX`] away.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(crate) fn time_left(self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_the_cap_and_differ_between_clients() {
        let pauses = || {
            let mut backoff = Backoff::new();
            [(); 100].map(|()| backoff.next_pause(Duration::MAX).unwrap())
        };
        let ours = pauses();
        assert!((PAUSE_FIRST / 2..=PAUSE_FIRST).contains(&ours[0]));
        assert!(ours[8..].iter().all(|pause| (PAUSE_MAX / 2..=PAUSE_MAX).contains(pause)));
        assert_ne!(ours, pauses());
    }

    #[test]
    fn no_pause_outlasts_the_time_left() {
        let moment = Duration::from_micros(1);
        assert_eq!(Backoff::new().next_pause(moment), Some(moment));
        assert_eq!(Backoff::new().next_pause(Duration::ZERO), None);
    }
}
