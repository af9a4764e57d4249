//! The kernel's own counts, read afresh for each scrape.

use std::fs;
use std::sync::OnceLock;

use rustix::param::{clock_ticks_per_second, page_size};

use super::Process;

/// Totals for every listener in the network namespace, other programs' included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenOverflows {
    /// Handshakes that met a full accept queue.
    pub overflows: u64,
    /// Handshakes dropped for any reason, overflows among them.
    pub drops: u64,
}

/// The standard Prometheus `process_*` figures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProcessUsage {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    pub open_fds: u64,
    pub max_fds: u64,
    /// Since the Unix epoch.
    pub start_time_seconds: f64,
}

pub fn listen_overflows() -> Option<ListenOverflows> {
    parse_netstat(&fs::read_to_string("/proc/net/netstat").ok()?)
}

pub fn process_usage() -> Option<ProcessUsage> {
    let stat = Process::this()?;
    let seconds = |ticks: u64| ticks as f64 / clock_ticks_per_second() as f64;
    Some(ProcessUsage {
        cpu_seconds: seconds(stat.cpu_ticks),
        resident_bytes: stat.resident_pages * page_size() as u64,
        open_fds: open_descriptors()?,
        max_fds: super::open_file_limit(),
        start_time_seconds: boot_time_seconds()? as f64 + seconds(stat.start_ticks),
    })
}

pub fn parse_netstat(text: &str) -> Option<ListenOverflows> {
    let mut rows = text.lines().filter_map(|line| line.strip_prefix("TcpExt:"));
    let columns = rows.next()?.split_whitespace().zip(rows.next()?.split_whitespace());
    let count = |wanted| columns.clone().find(|&(name, _)| name == wanted)?.1.parse().ok();
    Some(ListenOverflows { overflows: count("ListenOverflows")?, drops: count("ListenDrops")? })
}

fn open_descriptors() -> Option<u64> {
    // From Linux 6.2 the directory's size is the count, which spares listing it.
    match fs::metadata("/proc/self/fd").ok()?.len() {
        // The listing shows its own descriptor.
        0 => Some(fs::read_dir("/proc/self/fd").ok()?.skip(1).count() as u64),
        count => Some(count),
    }
}

/// Read once: it shifts when the clock is set, and a shifting start time looks like a restart.
fn boot_time_seconds() -> Option<u64> {
    static BOOT_TIME: OnceLock<u64> = OnceLock::new();
    if let Some(&seconds) = BOOT_TIME.get() {
        return Some(seconds);
    }
    let seconds = parse_boot_time(&fs::read_to_string("/proc/stat").ok()?)?;
    Some(*BOOT_TIME.get_or_init(|| seconds))
}

pub fn parse_boot_time(text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn netstat_columns_are_found_by_name() {
        let text = "MPTcpExt: ListenDrops\nMPTcpExt: 1\n\
                    TcpExt: TW ListenOverflows ListenDrops\nTcpExt: 5 7 9\n";
        assert_eq!(parse_netstat(text), Some(ListenOverflows { overflows: 7, drops: 9 }));
        assert_eq!(parse_netstat("TcpExt: TW\nTcpExt: 5\n"), None);
    }

    #[test]
    fn this_process_can_be_measured() {
        let held: Vec<_> = (0..50).map(|_| tempfile::tempfile().unwrap()).collect();
        let usage = process_usage().unwrap();
        assert!((held.len() as u64..=usage.max_fds).contains(&usage.open_fds), "{usage:?}");
        assert!(usage.resident_bytes > 0, "{usage:?}");
    }
}
