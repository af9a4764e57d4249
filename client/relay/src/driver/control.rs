//! What a launcher and its relay say to each other, in lines of JSON.
//!
//! The connection is the launcher's hold on the relay, and through the link on the job.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddrV4};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use muster_wire::relay::{AwaitedRound, Claim, Master};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Deserialize, Serialize};

use super::host_name;

/// It is in the socket's name, so builds that differ in it run a relay each.
const VERSION: u32 = 3;

/// The job's description fits, with all its networks.
pub const LINE_BYTES_MAX: usize = 128 << 10;

/// What a launcher wants of its launch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JoinRequest {
    pub claim: Claim,
    /// The rank that its command is, as opposed to a node's.
    pub command_rank: Option<u32>,
    /// That rank's process, if it is not below the launcher's.
    pub rank_pid: Option<u32>,
    /// Its ranks dial the server, where the relay cannot see them.
    pub is_direct: bool,
    pub master: MasterRole,
}

/// Where `MASTER_ADDR` and `MASTER_PORT` come from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum MasterRole {
    #[default]
    None,
    /// From rank 0's launcher.
    Await,
    /// The relay listens. If `port` is taken it takes another, unless `is_exact`.
    Listen { host: String, port: Option<u16>, is_exact: bool, publishes: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The answer to [`Answer::Linked`].
    Join(JoinRequest),
    /// Its command starts this rank, among others.
    Expect(u32),
    /// Its command starts processes on these hosts, with no launcher.
    Hosts(Vec<IpAddr>),
    /// It holds the job for torchrun's agent, which now waits for this round, or for none.
    Awaits(Option<AwaitedRound>),
    /// On this port, or on any. Answered by [`Answer::Listening`].
    Listen(Option<u16>),
    /// Answered by [`Answer::Stopped`].
    StopListening(u16),
    /// With the command's status, or minus its signal.
    Leave(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// With the job, as the job API shows it.
    Linked(serde_json::Value),
    /// For now. The relay goes on claiming.
    Taken {
        has_succeeded: bool,
    },
    Ready {
        relay: SocketAddrV4,
        master: Option<Master>,
    },
    /// With the port, or why it cannot be had.
    Listening(Result<u16, String>),
    Stopped,
    /// This relay's attempt of the job is over, so start another relay.
    Again,
    /// A line for the user.
    Notice(String),
    /// With the exit status that `muster` has for the cause.
    Failed {
        cause: String,
        status: u8,
    },
    /// The launcher may exit, and nothing will be lost.
    Bye(Departure),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Departure {
    /// The job has no other launcher, on any node.
    pub is_last: bool,
    /// The job has had a client.
    pub was_reached: bool,
}

impl Answer {
    pub fn failed(cause: impl ToString) -> Self {
        Self::Failed { cause: cause.to_string(), status: 1 }
    }
}

/// A peer that cannot be told has gone, which its next read shows.
pub fn say(mut socket: impl Write, message: &impl Serialize) {
    let _ = socket.write_all(format!("{}\n", serde_json::json!(message)).as_bytes());
}

/// An abstract name vanishes with its socket, so it is never stale, and it reaches as far as
/// loopback does. Containers that share a network still get a relay each, since one could neither
/// see another's processes nor outlive its own container.
pub fn address(launch: impl Hash) -> io::Result<SocketAddr> {
    let mut node = DefaultHasher::new();
    (host_name(), std::fs::read_link("/proc/self/ns/pid").ok(), launch).hash(&mut node);
    let (user, node) = (rustix::process::geteuid().as_raw(), node.finish());
    SocketAddr::from_abstract_name(format!("muster-relay-{VERSION}/{user}/{node:016x}"))
}

/// The process at the other end, if it is our user's. Anyone can bind or dial an abstract name.
pub fn peer(socket: impl AsFd) -> io::Result<u32> {
    let peer = getsockopt(&socket, PeerCredentials)?;
    if peer.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("user {} has taken its socket", peer.uid())));
    }
    match peer.pid() {
        0 => Err(io::Error::other("a process outside this container has taken its socket")),
        pid => Ok(pid.cast_unsigned()),
    }
}
