//! Whether this host can hold a connection for every rank.

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Descriptors that a process needs besides its connections. The server asks for as many.
const DESCRIPTORS_RESERVED: u64 = 256;
/// Ephemeral ports left for our own server's listeners and for other programs.
const PORTS_RESERVED: u64 = 64;
/// The widest ephemeral range that leaves the privileged ports alone.
const PORTS_WIDEST: (u64, u64) = (1024, 65535);
const PORT_RANGE_FILE: &str = "/proc/sys/net/ipv4/ip_local_port_range";

/// Raises the soft limit on open files, or fails with every limit that is too low and its cure.
pub fn make_room(ranks: u32) -> Result<()> {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    let shortfalls = [
        hard_limit.and_then(|limit| files_shortfall(ranks.into(), limit)),
        ephemeral_port_count().and_then(|count| ports_shortfall(ranks.into(), count)),
    ];
    let shortfalls = Vec::from_iter(shortfalls.into_iter().flatten());
    if !shortfalls.is_empty() {
        bail!("this host cannot hold {ranks} ranks:\n  {}", shortfalls.join("\n  "));
    }
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })
        .context("cannot raise the soft limit on open files")
}

/// `None` where a sandbox hides the range.
fn ephemeral_port_count() -> Option<u64> {
    let range = std::fs::read_to_string(PORT_RANGE_FILE).ok()?;
    let mut ends = range.split_whitespace().map(|port| port.parse::<u64>().ok());
    let (low, high) = (ends.next()??, ends.next()??);
    (high + 1).checked_sub(low)
}

fn files_shortfall(ranks: u64, limit: u64) -> Option<String> {
    let needed = ranks + DESCRIPTORS_RESERVED;
    (limit < needed).then(|| {
        format!(
            "the hard limit on open files is {limit}, and {needed} are needed; \
             as root, run `ulimit -n {needed}` (Docker: --ulimit nofile={needed})"
        )
    })
}

fn ports_shortfall(ranks: u64, port_count: u64) -> Option<String> {
    let needed = ranks + PORTS_RESERVED;
    let (lowest, highest) = PORTS_WIDEST;
    (port_count < needed).then(|| {
        let cure = match (highest + 1).checked_sub(needed).filter(|&low| low >= lowest) {
            Some(low) => {
                format!("run `sysctl -w net.ipv4.ip_local_port_range=\"{low} {highest}\"`")
            }
            None => {
                let ranks_max = highest + 1 - lowest - PORTS_RESERVED;
                format!("one source address holds at most {ranks_max} ranks")
            }
        };
        format!("there are {port_count} ephemeral ports, and {needed} are needed; {cure}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cure_for_too_few_ports_is_just_enough() {
        assert_eq!(ports_shortfall(28_168, 28_232), None);
        assert!(ports_shortfall(28_169, 28_232).unwrap().contains("\"37303 65535\""));
        assert!(ports_shortfall(64_448, 28_232).unwrap().contains("\"1024 65535\""));
        assert!(ports_shortfall(64_449, 28_232).unwrap().contains("at most 64448 ranks"));
    }
}
