//! Times in a snapshot count from the moment that it was taken.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Nanoseconds after the snapshot, so negative for the past.
pub type Moment = i64;

/// When the snapshot was taken, or restored. The pause between the two ages nothing.
#[derive(Clone, Copy)]
pub struct Clock(pub Instant);

impl Clock {
    pub fn save(self, at: Instant) -> Moment {
        let nanoseconds = |span: Duration| span.as_nanos().try_into().unwrap_or(Moment::MAX);
        nanoseconds(at.saturating_duration_since(self.0))
            - nanoseconds(self.0.saturating_duration_since(at))
    }

    pub fn load(self, moment: Moment) -> Instant {
        let span = Duration::from_nanos(moment.unsigned_abs());
        if moment < 0 { self.0.checked_sub(span).unwrap_or(self.0) } else { self.0 + span }
    }
}

/// Nanoseconds since 1970, for times that are only ever shown.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WallTime(u64);

impl From<SystemTime> for WallTime {
    fn from(at: SystemTime) -> Self {
        Self(at.duration_since(UNIX_EPOCH).map_or(0, |span| span.as_nanos() as u64))
    }
}

impl From<WallTime> for SystemTime {
    fn from(WallTime(nanoseconds): WallTime) -> Self {
        UNIX_EPOCH + Duration::from_nanos(nanoseconds)
    }
}
