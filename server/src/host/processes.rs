//! Other processes, as `/proc` shows them. A pid of 0 is one outside this PID namespace.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

/// Ends a walk that reused pids have bent into a circle.
const ANCESTORS_MAX: usize = 256;

/// A process's `stat` file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
    pub session: u32,
    pub has_terminal: bool,
    pub ignores_ctrl_z: bool,
    pub cpu_ticks: u64,
    pub start_ticks: u64,
    pub resident_pages: u64,
}

impl Process {
    pub fn this() -> Option<Self> {
        Self::read("self")
    }

    fn read(entry: impl AsRef<Path>) -> Option<Self> {
        let bytes = fs::read(Path::new("/proc").join(entry).join("stat")).ok()?;
        Self::parse(&String::from_utf8_lossy(&bytes))
    }

    pub fn parse(stat: &str) -> Option<Self> {
        // The name may hold spaces and parentheses.
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(')')?;
        let from_third: Vec<_> = rest.split_whitespace().collect();
        // Numbered as in proc(5).
        let field = |number: usize| from_third.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.into(),
            parent: field(4)?.try_into().ok()?,
            session: field(6)?.try_into().ok()?,
            has_terminal: field(7) != Some(0),
            ignores_ctrl_z: field(33)? & 1 << (libc::SIGTSTP - 1) != 0,
            cpu_ticks: field(14)?.checked_add(field(15)?)?,
            start_ticks: field(22)?,
            resident_pages: field(24)?,
        })
    }

    /// Itself, and then each ancestor for as long as they can be seen.
    pub fn lineage(self) -> Vec<Self> {
        let line = std::iter::successors(Some(self), |it| Self::read(it.parent.to_string()));
        line.take(ANCESTORS_MAX).collect()
    }

    /// Whether it is a shell that takes its commands from a person: it does job control on a
    /// terminal, and was given no script.
    pub fn is_interactive_shell(&self) -> bool {
        let has_only_options = |line: Vec<u8>| {
            let words = Vec::from_iter(line.split(|&byte| byte == 0));
            words.windows(2).all(|pair| {
                matches!(pair, [_, [] | [b'-', ..]] | [b"--rcfile" | b"--init-file", _])
            })
        };
        self.has_terminal
            && self.ignores_ctrl_z
            && fs::read(format!("/proc/{}/cmdline", self.pid)).is_ok_and(has_only_options)
    }

    /// Whichever has the TCP socket from one port to the other. This reads every socket's entry.
    pub fn connected(from: u16, to: u16) -> Option<Self> {
        let files = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
        let lines = files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        let mut sockets = lines.filter_map(|line| parse_socket(&line));
        let (_, inode) = sockets.find(|&(ports, inode)| ports == [from, to] && inode != 0)?;
        let socket = format!("socket:[{inode}]");
        let holder = fs::read_dir("/proc").ok()?.flatten().find(|process| {
            let files = fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
            files.flat_map(|file| fs::read_link(file.path())).any(|it| it == Path::new(&socket))
        });
        Self::read(holder?.file_name())
    }
}

/// The local and remote ports, and the inode, in a line of `/proc/net/tcp`.
pub fn parse_socket(line: &str) -> Option<([u16; 2], u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, remote, _, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let port = |address: &str| u16::from_str_radix(address.split_once(':')?.1, 16).ok();
    Some(([port(local)?, port(remote)?], inode.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_odd_program_name_does_not_shift_the_fields() {
        let fields = String::from_iter((4..=52).map(|number| format!(" {number}")));
        let it = Process::parse(&format!("1 (a) b (c) S{fields}")).unwrap();
        assert_eq!((it.pid, &*it.name, it.parent, it.session), (1, "a) b (c", 4, 6));
        assert_eq!((it.cpu_ticks, it.start_ticks, it.resident_pages), (14 + 15, 22, 24));
    }

    #[test]
    fn a_connection_leads_to_its_process() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let to = listener.local_addr().unwrap();
        let client = TcpStream::connect(to).unwrap();
        let from = client.local_addr().unwrap().port();
        // The kernel's list can skip an entry while other tests close their sockets.
        let holder = (0..10).find_map(|_| Process::connected(from, to.port()));
        assert!(holder.unwrap().lineage().iter().any(|it| it.pid == std::process::id()));
    }
}
