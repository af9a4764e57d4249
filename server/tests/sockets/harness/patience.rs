//! Waiting for what must happen, without saying how soon.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Only there so that a hang fails. Nothing takes nearly this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Looks until it sees `expected`.
#[track_caller]
pub fn eventually<T: PartialEq + Debug>(what: &str, expected: T, mut look: impl FnMut() -> T) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = look();
        if seen == expected {
            return;
        }
        assert!(Instant::now() < deadline, "{what} is still {seen:?}, not {expected:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
