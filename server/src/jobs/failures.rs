//! Communicators that have failed, kept for the ranks that have yet to check in. Without this, such
//! a rank would begin a new communicator and wait for peers that have given up.

use std::collections::VecDeque;
use std::time::Instant;

use muster_wire::bootstrap::{CheckIn, Magic};

use super::communicators::{ABANDONED_AFTER, RELAUNCH_AFTER};

/// In a job. A full quota may be what failed them, so no account pays, and the oldest makes room.
pub const FAILURES_MAX: usize = 256;

/// Oldest first.
#[derive(Default)]
pub struct Failures(pub(super) VecDeque<Failure>);

pub(super) struct Failure {
    pub magic: Magic,
    /// The communicator's size, and the size that the check-in which failed it gave.
    pub counts: [i32; 2],
    /// Counted and not listed, since ranks that are misnumbered are a common cause.
    pub ranks_to_come: usize,
    pub cause: String,
    pub at: Instant,
}

impl Failures {
    /// `misfit` has failed a communicator that had `members` of `ranks`.
    pub fn record(
        &mut self,
        misfit: &CheckIn<'_>,
        ranks: i32,
        members: usize,
        cause: String,
        now: Instant,
    ) {
        if self.0.len() >= FAILURES_MAX {
            self.0.pop_front();
        }
        let (magic, counts) = (misfit.magic, [ranks, misfit.ranks]);
        let launched = usize::try_from(ranks.max(misfit.ranks)).unwrap_or(0);
        let ranks_to_come = launched.saturating_sub(members + 1);
        self.0.push_back(Failure { magic, counts, ranks_to_come, cause, at: now });
    }

    /// Why the communicator of `check_in` has failed, if it has. A check-in that belongs to a later
    /// launch frees the magic.
    pub fn catch_latecomer(&mut self, check_in: &CheckIn<'_>, now: Instant) -> Option<&str> {
        let place = self.0.iter().position(|failure| failure.magic == check_in.magic)?;
        if !self.0[place].awaits(check_in, now) {
            self.0.remove(place);
            return None;
        }
        let failure = &mut self.0[place];
        failure.ranks_to_come = failure.ranks_to_come.saturating_sub(1);
        Some(&failure.cause)
    }

    pub fn drop_old(&mut self, is_old: impl Fn(Instant) -> bool) {
        self.0.retain(|failure| !is_old(failure.at));
        self.0.shrink_to_fit();
    }
}

impl Failure {
    fn awaits(&self, check_in: &CheckIn<'_>, now: Instant) -> bool {
        if self.magic.is_minted() {
            return now < self.at + ABANDONED_AFTER;
        }
        // The next launch may have the same magic, and must not be failed for this one's sake.
        self.ranks_to_come > 0
            && self.counts.contains(&check_in.ranks)
            && now < self.at + RELAUNCH_AFTER
    }
}
