//! When in a storm the server is killed, and how long the ranks then go without it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::report::Pause;

/// What all threads know of the kill. Times are in nanoseconds.
pub struct Kill {
    ranks_in_last_phase: AtomicU64,
    at: OnceLock<Instant>,
    first_resumed: AtomicU64,
    last_resumed: AtomicU64,
    sessions_resumed: AtomicU64,
    longest_unanswered: AtomicU64,
}

impl Kill {
    pub fn new() -> Self {
        Self {
            ranks_in_last_phase: AtomicU64::new(0),
            at: OnceLock::new(),
            first_resumed: AtomicU64::new(u64::MAX),
            last_resumed: AtomicU64::new(0),
            sessions_resumed: AtomicU64::new(0),
            longest_unanswered: AtomicU64::new(0),
        }
    }

    /// Counts a rank into its last phase. True for the one that makes it half of all `ranks`.
    pub(super) fn is_due(&self, ranks: usize) -> bool {
        self.ranks_in_last_phase.fetch_add(1, Relaxed) + 1 == ranks.div_ceil(2) as u64
    }

    /// Call just before the signal, so that no node takes its broken link for a failure.
    pub fn note_signal(&self) {
        self.at.get_or_init(Instant::now);
    }

    pub(super) fn has_happened(&self) -> bool {
        self.at.get().is_some()
    }

    pub(super) fn note_resumed(&self) {
        let since_kill = self.since_kill().as_nanos() as u64;
        self.first_resumed.fetch_min(since_kill, Relaxed);
        self.last_resumed.fetch_max(since_kill, Relaxed);
        self.sessions_resumed.fetch_add(1, Relaxed);
    }

    /// Only the part of a rank's wait that came after the kill counts.
    pub(super) fn note_answer(&self, asked: Instant, answered: Instant) {
        if let Some(&kill) = self.at.get() {
            let waited = answered.saturating_duration_since(asked.max(kill));
            self.longest_unanswered.fetch_max(waited.as_nanos() as u64, Relaxed);
        }
    }

    pub fn since_kill(&self) -> Duration {
        self.at.get().map_or(Duration::ZERO, Instant::elapsed)
    }

    /// `None` if no session was resumed.
    pub fn pause(&self, restart: Duration) -> Option<Pause> {
        let seconds = |nanos: &AtomicU64| Duration::from_nanos(nanos.load(Relaxed)).as_secs_f64();
        let sessions_resumed = self.sessions_resumed.load(Relaxed);
        (sessions_resumed > 0).then(|| Pause {
            restart_seconds: restart.as_secs_f64(),
            first_answer_seconds: seconds(&self.first_resumed),
            all_resumed_seconds: seconds(&self.last_resumed),
            longest_unanswered_seconds: seconds(&self.longest_unanswered),
            sessions_resumed,
        })
    }
}
