//! Meetings at which ranks say who they are, so that the absent are known and not inferred.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::ranges::Ranges;
use super::seconds;

/// A meeting that some have joined and that cannot finish without the rest.
#[derive(Clone, Debug, Serialize)]
pub struct Gathering {
    /// Its name in a sentence: "Communicator 1122334455667788".
    pub what: String,
    pub arrived: usize,
    pub expected: u32,
    /// Empty if those who came did not give their ranks.
    pub missing: Ranges,
    #[serde(serialize_with = "seconds")]
    pub longest_seconds: Duration,
}

impl Gathering {
    /// Of members who have no rank yet. The first came at `since`.
    pub fn counted(
        what: String,
        arrived: usize,
        expected: u32,
        since: Instant,
        now: Instant,
    ) -> Self {
        Self { what, arrived, expected, missing: Ranges::default(), longest_seconds: now - since }
    }

    /// Of the ranks `present`, which is sorted.
    pub fn ranked(
        what: String,
        present: &[u32],
        expected: u32,
        since: Instant,
        now: Instant,
    ) -> Self {
        let missing = Ranges::gaps(present, 0, expected);
        Self { missing, ..Self::counted(what, present.len(), expected, since, now) }
    }
}
