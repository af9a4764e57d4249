//! What one reactor counts. It shares none of it: a scrape asks for a copy.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::dialect::Operation;
use crate::jobs::Reason;

/// A day. Anything longer is recorded as this.
const MICROSECONDS_MAX: u64 = 86_400_000_000;

#[derive(Clone, Debug, Default)]
pub struct Durations {
    /// In microseconds, to two digits. At 30 KiB it is made only once there is a sample.
    histogram: Option<Box<Histogram<u64>>>,
    total: Duration,
}

impl Durations {
    #[inline]
    pub fn record(&mut self, duration: Duration, times: u32) {
        // Rounded up, so that a sample is never counted under a bound that it exceeded.
        let microseconds =
            duration.as_secs() * 1_000_000 + u64::from(duration.subsec_nanos().div_ceil(1000));
        self.histogram().saturating_record_n(microseconds, times.into());
        self.total = self.total.saturating_add(duration.saturating_mul(times));
    }

    fn histogram(&mut self) -> &mut Histogram<u64> {
        self.histogram.get_or_insert_with(|| {
            Box::new(Histogram::new_with_bounds(1, MICROSECONDS_MAX, 2).expect("valid bounds"))
        })
    }

    pub fn merge(&mut self, other: &Self) {
        if let Some(samples) = &other.histogram {
            self.histogram().add(&**samples).expect("equal bounds");
            self.total = self.total.saturating_add(other.total);
        }
    }

    pub fn count(&self) -> u64 {
        self.histogram.as_ref().map_or(0, |histogram| histogram.len())
    }

    pub fn count_up_to(&self, microseconds: u64) -> u64 {
        self.histogram.as_ref().map_or(0, |histogram| histogram.count_between(0, microseconds))
    }

    pub fn total(&self) -> Duration {
        self.total
    }
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// By [`Operation`]: from a request's arrival until it was answered, applied or parked.
    pub served: [Durations; Operation::ALL.len()],
    pub parked: Durations,
    /// By [`Reason`].
    pub refusals: [u64; Reason::ALL.len()],
    pub panics: u64,
    pub accepted: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    /// Filled in when the copy is made, like the next.
    pub connections: usize,
    pub cpu: Duration,
}
