//! Several runs in a few figures.

use serde::{Deserialize, Serialize};

use super::{Outcome, Run};

/// A thread that is busy for this share of a storm has had no time to wait for the server.
const BOTTLENECK_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub ready_seconds: Spread,
    pub server_cpu_seconds: Option<Spread>,
    pub server_memory_growth_bytes: Option<Spread>,
    pub relay_cpu_seconds: Option<Spread>,
    pub longest_unanswered_seconds: Option<Spread>,
    pub worst_stall_seconds: Spread,
    pub generator_busy_share: Spread,
    pub generator_was_bottleneck: bool,
}

/// The medians of the server `of` over this server's. Above 1, this one is the better.
#[derive(Serialize, Deserialize)]
pub struct Ratios {
    pub of: String,
    pub ready: Option<f64>,
    pub server_cpu: Option<f64>,
    pub worst_stall: Option<f64>,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (&min, &max, last) = (values.first()?, values.last()?, values.len() - 1);
        Some(Self { median: values[last / 2].midpoint(values[last.div_ceil(2)]), min, max })
    }
}

impl Summary {
    pub(super) fn of(runs: &[Run]) -> Self {
        let spread = |figure: fn(&Run) -> Option<f64>| Spread::of(runs.iter().filter_map(figure));
        let busy_share = spread(|run| Some(run.generator_busy_share)).unwrap_or_default();
        Self {
            ready_seconds: spread(|run| Some(run.ready_seconds)).unwrap_or_default(),
            server_cpu_seconds: spread(|run| run.server_cpu_seconds),
            server_memory_growth_bytes: spread(|run| Some(run.server_memory_growth_bytes? as f64)),
            relay_cpu_seconds: spread(|run| run.relay_cpu_seconds),
            longest_unanswered_seconds: spread(|run| Some(run.pause?.longest_unanswered_seconds)),
            worst_stall_seconds: spread(|run| Some(run.bystander.max_seconds)).unwrap_or_default(),
            generator_busy_share: busy_share,
            generator_was_bottleneck: busy_share.median >= BOTTLENECK_SHARE,
        }
    }
}

impl Ratios {
    pub(super) fn new(first: &Outcome, other: &Outcome) -> Self {
        let ratio = |figure: fn(&Summary) -> Option<Spread>| {
            let ratio = figure(&first.summary)?.median / figure(&other.summary)?.median;
            ratio.is_finite().then_some(ratio)
        };
        Self {
            of: first.server.clone(),
            ready: ratio(|summary| Some(summary.ready_seconds)),
            server_cpu: ratio(|summary| summary.server_cpu_seconds),
            worst_stall: ratio(|summary| Some(summary.worst_stall_seconds)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(Spread::of([]), None);
        assert_eq!(Spread::of([9.0, 1.0, 2.0]), Some(Spread { median: 2.0, min: 1.0, max: 9.0 }));
        assert_eq!(Spread::of([9.0, 4.0, 1.0, 2.0]).unwrap().median, 3.0);
    }
}
