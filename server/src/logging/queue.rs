//! The lines on their way from any thread to the writer.

use std::mem;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Some 30,000 ordinary lines. The writer may hold as much again.
pub(super) const QUEUE_BYTES_MAX: usize = 4 << 20;

/// Losses are gathered for this long, so that reporting them is no flood of its own.
const REPORT_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
    is_drained: Condvar,
}

#[derive(Default)]
struct State {
    lines: String,
    dropped: u64,
    /// Set only while there are losses to report, so an idle writer has no timer.
    report_at: Option<Instant>,
    /// The writer has taken a turn and not come back for the next.
    is_writing: bool,
}

/// What the writer does next.
pub(super) struct Turn {
    pub lines: String,
    /// If a report is due, the lines that found the queue full since the last one.
    pub report_losses: Option<u64>,
}

impl Queue {
    /// False if there was no room, in which case the line is dropped.
    pub(super) fn push(&self, line: &str) -> bool {
        let mut state = self.state.lock();
        let fits = state.lines.len() + line.len() <= QUEUE_BYTES_MAX;
        if fits {
            state.lines.push_str(line);
            self.has_work.notify_one();
        } else {
            state.dropped += 1;
            self.schedule_report(&mut state);
        }
        fits
    }

    /// Has the writer report losses soon, even if nothing more is ever logged.
    pub(super) fn owe_report(&self) {
        self.schedule_report(&mut self.state.lock());
    }

    fn schedule_report(&self, state: &mut State) {
        if state.report_at.is_none() {
            state.report_at = Some(Instant::now() + REPORT_DELAY);
            self.has_work.notify_one();
        }
    }

    /// Blocks until there is work. Calling it says that the previous turn is written.
    pub(super) fn next_turn(&self) -> Turn {
        let mut state = self.state.lock();
        state.is_writing = false;
        loop {
            let is_due = state.report_at.take_if(|at| *at <= Instant::now()).is_some();
            if is_due || !state.lines.is_empty() {
                state.is_writing = true;
                let report_losses = is_due.then(|| mem::take(&mut state.dropped));
                return Turn { lines: mem::take(&mut state.lines), report_losses };
            }
            self.is_drained.notify_all();
            match state.report_at {
                Some(at) => _ = self.has_work.wait_until(&mut state, at),
                None => self.has_work.wait(&mut state),
            }
        }
    }

    /// Waits until every line and any report owed is written, or `patience` runs out.
    pub(super) fn flush(&self, patience: Duration) {
        let mut state = self.state.lock();
        state.report_at = Some(Instant::now());
        self.has_work.notify_one();
        let is_busy = |state: &mut State| {
            state.is_writing || !state.lines.is_empty() || state.report_at.is_some()
        };
        self.is_drained.wait_while_for(&mut state, is_busy, patience);
    }
}
