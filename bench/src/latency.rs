//! Durations, counted so that those of several threads and hosts can be added up.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Above the longest time-out.
const MICROS_MAX: u64 = 1 << 37;

/// In microseconds, to three digits.
#[derive(Clone)]
pub struct Latencies(Histogram<u64>);

/// The field names are those of the JSON report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
    /// Microseconds and a count. Only a slice's report has them, for merging.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub buckets: Vec<(u64, u64)>,
}

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(MICROS_MAX, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration, count: u64) {
        self.0.saturating_record_n(latency.as_micros() as u64, count);
    }

    /// For a probe that is due every `interval` and waits for its answer. The probes that a slow
    /// answer kept from being sent would have waited too, so they are counted as if they had.
    pub fn record_with_omitted(&mut self, latency: Duration, interval: Duration) {
        let mut waited = latency;
        self.record(waited, 1);
        while waited >= 2 * interval {
            waited -= interval;
            self.record(waited, 1);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("the bounds are the same");
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e6;
        let buckets =
            self.0.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value()));
        Percentiles {
            p50_seconds: at(0.5),
            p90_seconds: at(0.9),
            p99_seconds: at(0.99),
            max_seconds: at(1.0),
            buckets: buckets.collect(),
        }
    }
}

impl Percentiles {
    pub fn figures(&self) -> [f64; 4] {
        [self.p50_seconds, self.p90_seconds, self.p99_seconds, self.max_seconds]
    }

    pub fn merge(&mut self, other: &Self) {
        let mut sum = Latencies::default();
        for &(micros, count) in self.buckets.iter().chain(&other.buckets) {
            sum.record(Duration::from_micros(micros), count);
        }
        *self = sum.percentiles();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(micros: impl Iterator<Item = u64>) -> Percentiles {
        let mut latencies = Latencies::default();
        micros.for_each(|micros| latencies.record(Duration::from_micros(micros), 1));
        latencies.percentiles()
    }

    #[test]
    fn percentiles_are_by_nearest_rank() {
        assert_eq!(of(1..=1).figures(), [1e-6; 4]);
        assert_eq!(of(1..=3).figures(), [2e-6, 3e-6, 3e-6, 3e-6]);
        assert_eq!(of(1..=200).figures(), [100e-6, 180e-6, 198e-6, 200e-6]);
    }

    #[test]
    fn merged_parts_equal_the_whole() {
        let mut merged = of(1..=300);
        merged.merge(&of(301..=90_000));
        assert_eq!(merged, of(1..=90_000));
    }

    #[test]
    fn one_stall_counts_for_every_probe_that_it_held_back() {
        let (mut latencies, micros) = (Latencies::default(), Duration::from_micros);
        (0..100).for_each(|_| latencies.record_with_omitted(micros(1), micros(10)));
        latencies.record_with_omitted(micros(1000), micros(10));
        assert_eq!(latencies.percentiles().figures(), [1e-6, 800e-6, 980e-6, 1000e-6]);
    }
}
