//! What the kernel has counted.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::texts::{nanos_waiting_for_a_core, tcp_counter};

/// Totals for the network namespace, other programs' included.
#[derive(Clone, Copy)]
pub struct TcpCounters {
    pub listen_overflows: u64,
    pub syn_retransmits: u64,
}

impl TcpCounters {
    pub fn read() -> Option<Self> {
        let text = fs::read_to_string("/proc/net/netstat").ok()?;
        Some(Self {
            listen_overflows: tcp_counter(&text, "ListenOverflows")?,
            syn_retransmits: tcp_counter(&text, "TCPSynRetrans")?,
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
    Duration::from_nanos(nanos_waiting_for_a_core(&text).unwrap_or(0))
}
