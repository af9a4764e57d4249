//! What the files of /proc say. Nothing here opens one.

/// A column of `net/netstat`'s two `TcpExt` rows.
pub fn tcp_counter(netstat: &str, name: &str) -> Option<u64> {
    let mut rows = netstat.lines().filter_map(|line| line.strip_prefix("TcpExt:"));
    let mut columns = rows.next()?.split_whitespace().zip(rows.next()?.split_whitespace());
    columns.find(|&(heading, _)| heading == name)?.1.parse().ok()
}

pub fn nanos_waiting_for_a_core(schedstat: &str) -> Option<u64> {
    schedstat.split(' ').nth(1)?.parse().ok()
}

/// It follows the thread's name, which may hold anything.
pub fn thread_state(stat: &str) -> Option<char> {
    stat.rsplit_once(") ")?.1.chars().next()
}

/// The value in a file whose lines read `name: value`.
pub fn labelled<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    Some(fields.find(|(label, _)| label.trim() == name)?.1.trim())
}

pub fn memory_bytes(status: &str, name: &str) -> Option<u64> {
    labelled(status, name)?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}

pub fn port_count(range: &str) -> Option<u64> {
    let mut ends = range.split_whitespace().map(|port| port.parse::<u16>().ok());
    let (low, high) = (ends.next()??, ends.next()??);
    Some(u64::from(high.checked_sub(low)?) + 1)
}
