//! Logs that can never hold up a reactor.
//!
//! The thread that logs asks the `limiter`, formats a `line` and adds it to the `queue`. Only the
//! writer thread touches standard error. Spans are not recorded: put context in an event's fields.

mod limiter;
mod line;
mod queue;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::settings::LogFormat;
use limiter::Limiter;
use line::Line;
use queue::{Queue, Turn};

/// Events with this target are the record of what the server did, and skip the rate limit.
const LIFECYCLE: &str = "lifecycle";

/// How long a reader that has stopped can delay our exit.
const FLUSH_WAIT_MAX: Duration = Duration::from_millis(500);

/// Writes out the queued lines when dropped.
#[must_use = "dropping the guard is what flushes the log before exit"]
pub struct LogGuard(Option<Arc<Log>>);

impl Drop for LogGuard {
    fn drop(&mut self) {
        if let Some(log) = &self.0 {
            log.queue.flush(FLUSH_WAIT_MAX);
        }
    }
}

/// Sends `tracing` events to standard error, unless the process already has a subscriber.
///
/// If the metrics recorder is installed first, the counters of lost lines start at zero instead
/// of appearing with the first loss.
pub fn start(format: LogFormat, level: Level) -> LogGuard {
    let log = Arc::new(Log::new(format, level));
    if tracing::subscriber::set_global_default(Arc::clone(&log)).is_err() {
        return LogGuard(None);
    }
    metrics::describe_counter!(LOST_LINES, "Log lines that were not written");
    for loss in [Loss::RateLimit, Loss::QueueFull, Loss::WriteFailed] {
        loss.counter().increment(0);
    }
    let writer = Arc::clone(&log);
    match thread::Builder::new().name("log".into()).spawn(move || writer.write_to(Stderr)) {
        Ok(_) => LogGuard(Some(log)),
        Err(error) => {
            let _ = writeln!(Stderr, "musterd: no logs, since their thread cannot start: {error}");
            LogGuard(None)
        }
    }
}

/// The default report goes straight to standard error, where a stalled reader would block it.
pub fn capture_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let (thread, cause) = (thread::current(), panic.payload_as_str());
        let source = panic.location().map(ToString::to_string);
        tracing::error!(thread = thread.name(), source, cause, "panic, which is a bug in Muster");
    }));
}

const LOST_LINES: &str = "muster_log_lines_dropped_total";

#[derive(Clone, Copy)]
enum Loss {
    RateLimit,
    QueueFull,
    WriteFailed,
}

impl Loss {
    fn counter(self) -> metrics::Counter {
        match self {
            Self::RateLimit => metrics::counter!(LOST_LINES, "reason" => "rate_limit"),
            Self::QueueFull => metrics::counter!(LOST_LINES, "reason" => "queue_full"),
            Self::WriteFailed => metrics::counter!(LOST_LINES, "reason" => "write_failed"),
        }
    }
}

/// Neither lock is held while formatting, while writing, or while taking the other.
struct Log {
    format: LogFormat,
    level: Level,
    limiter: Mutex<Limiter<Identifier>>,
    queue: Queue,
}

impl Log {
    fn new(format: LogFormat, level: Level) -> Self {
        Self { format, level, limiter: Mutex::default(), queue: Queue::default() }
    }

    /// The writer thread. It lives as long as the process, as the subscriber does.
    fn write_to(&self, mut sink: impl Write) {
        loop {
            self.write_turn(self.queue.next_turn(), &mut sink);
        }
    }

    fn write_turn(&self, turn: Turn, sink: &mut impl Write) {
        let mut lines = turn.lines;
        if let Some(dropped) = turn.report_losses {
            lines += &self.loss_report(dropped);
        }
        // A write for each line, so that other writers to the same pipe cannot split one.
        for line in lines.split_inclusive('\n') {
            if sink.write_all(line.as_bytes()).is_err() {
                Loss::WriteFailed.counter().increment(1);
            }
        }
    }

    fn loss_report(&self, dropped: u64) -> String {
        let mut lines = String::new();
        let suppressed = self.limiter.lock().take_suppressed();
        for (Identifier(site), count) in suppressed {
            let site = site.metadata();
            let mut line = Line::new(self.format, *site.level(), "repeated log lines suppressed");
            line.number("suppressed", count);
            let (file, number) = (site.file().unwrap_or("?"), site.line().unwrap_or(0));
            line.text("source", format_args!("{file}:{number}"));
            lines += &line.finish();
        }
        if dropped > 0 {
            let message = "log lines dropped, because standard error is read too slowly";
            let mut line = Line::new(self.format, Level::WARN, message);
            line.number("dropped", dropped);
            lines += &line.finish();
        }
        lines
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !metadata.is_span() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event<'_>) {
        let site = event.metadata();
        if site.target() != LIFECYCLE && !self.limiter.lock().admit(site.callsite(), Instant::now())
        {
            Loss::RateLimit.counter().increment(1);
            self.queue.owe_report();
            return;
        }
        let mut line = Line::new(self.format, *site.level(), "");
        event.record(&mut line);
        if !self.queue.push(&line.finish()) {
            Loss::QueueFull.counter().increment(1);
        }
    }

    // `enabled` turns every span away, so none of these has anything to do.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Standard error without the standard library's lock, which a blocked write would keep.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stderr = io::stderr();
        loop {
            match rustix::io::write(&stderr, bytes) {
                // Whoever started us may have left the descriptor non-blocking.
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], None)?,
                outcome => return Ok(outcome?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
