//! What the kernel has counted.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Totals for the network namespace, other programs' included.
#[derive(Clone, Copy)]
pub struct TcpCounters {
    pub listen_overflows: u64,
    pub syn_retransmits: u64,
}

impl TcpCounters {
    pub fn read() -> Option<Self> {
        let text = fs::read_to_string("/proc/net/netstat").ok()?;
        let (names, rest) = text.split_once("\nTcpExt:")?;
        let names = names.rsplit_once("TcpExt:")?.1.split_whitespace();
        let column = |name| names.clone().position(|it| it == name);
        let count = |name| rest.split_whitespace().nth(column(name)?)?.parse().ok();
        Some(Self {
            listen_overflows: count("ListenOverflows")?,
            syn_retransmits: count("TCPSynRetrans")?,
        })
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            listen_overflows: self.listen_overflows.saturating_sub(earlier.listen_overflows),
            syn_retransmits: self.syn_retransmits.saturating_sub(earlier.syn_retransmits),
        }
    }
}

/// How long the calling thread has run, or waited for a core.
#[derive(Clone, Copy)]
pub struct ThreadTime(Duration);

impl ThreadTime {
    pub fn now() -> Self {
        let ran = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        Self(ran + core_wait(Path::new("/proc/thread-self")))
    }

    pub fn busy_since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// How long the thread with this directory in /proc has been ready to run and had no core. Zero if
/// the kernel does not say.
pub fn core_wait(thread: &Path) -> Duration {
    let text = fs::read_to_string(thread.join("schedstat")).unwrap_or_default();
    Duration::from_nanos(text.split(' ').nth(1).and_then(|nanos| nanos.parse().ok()).unwrap_or(0))
}
