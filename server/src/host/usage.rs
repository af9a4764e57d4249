//! The kernel's own counts, read afresh for each scrape.

use std::fs;
use std::sync::OnceLock;

use rustix::param::{clock_ticks_per_second, page_size};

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
    let stat = parse_stat(&String::from_utf8_lossy(&fs::read("/proc/self/stat").ok()?))?;
    let seconds = |ticks: u64| ticks as f64 / clock_ticks_per_second() as f64;
    Some(ProcessUsage {
        cpu_seconds: seconds(stat.cpu_ticks),
        resident_bytes: stat.resident_pages * page_size() as u64,
        open_fds: open_descriptors()?,
        max_fds: super::open_file_limit(),
        start_time_seconds: boot_time_seconds()? as f64 + seconds(stat.start_ticks),
    })
}

fn parse_netstat(text: &str) -> Option<ListenOverflows> {
    let mut rows = text.lines().filter_map(|line| line.strip_prefix("TcpExt:"));
    let columns = rows.next()?.split_whitespace().zip(rows.next()?.split_whitespace());
    let count = |wanted| columns.clone().find(|&(name, _)| name == wanted)?.1.parse().ok();
    Some(ListenOverflows { overflows: count("ListenOverflows")?, drops: count("ListenDrops")? })
}

#[derive(Debug, PartialEq, Eq)]
struct Stat {
    cpu_ticks: u64,
    start_ticks: u64,
    resident_pages: u64,
}

fn parse_stat(text: &str) -> Option<Stat> {
    // The second field is the program's name, which may hold spaces and parentheses.
    let from_third: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
    // Numbered as in proc(5).
    let field = |number: usize| from_third.get(number - 3)?.parse::<u64>().ok();
    Some(Stat {
        cpu_ticks: field(14)? + field(15)?,
        start_ticks: field(22)?,
        resident_pages: field(24)?,
    })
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
    let text = fs::read_to_string("/proc/stat").ok()?;
    let seconds = text.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    Some(*BOOT_TIME.get_or_init(|| seconds))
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
    fn an_odd_program_name_does_not_shift_the_fields() {
        let text = "1 (a) b (c) S 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25";
        let stat = Stat { cpu_ticks: 14 + 15, start_ticks: 22, resident_pages: 24 };
        assert_eq!(parse_stat(text), Some(stat));
    }

    #[test]
    fn this_process_can_be_measured() {
        let held: Vec<_> = (0..50).map(|_| tempfile::tempfile().unwrap()).collect();
        let usage = process_usage().unwrap();
        assert!((held.len() as u64..=usage.max_fds).contains(&usage.open_fds), "{usage:?}");
        assert!(usage.resident_bytes > 0, "{usage:?}");
    }
}
