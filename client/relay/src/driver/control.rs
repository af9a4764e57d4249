//! What a launcher and its relay say to each other, a line at a time.
//!
//! The connection is the launcher's hold on the relay. It leaves by shutting down its sending side.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::host_name;

/// It is in the socket's name, so builds that differ in it run a relay each.
const VERSION: u32 = 1;

/// A longer message is cut short.
pub const LINE_BYTES_MAX: usize = 1024;

// From the launcher, each with a rank.
/// Its command is this rank.
pub const RANK: &str = "rank";
/// Its command starts this rank, among others.
pub const EXPECT: &str = "expect";

// From the relay.
/// With the address for ranks.
pub const READY: &str = "ready";
/// With a line for the user.
pub const NOTICE: &str = "notice";
/// With the cause. The relay is exiting.
pub const FAILED: &str = "failed";
/// The launcher may exit, and nothing will be lost.
pub const BYE: &str = "bye";

pub fn line(word: &str, text: &str) -> String {
    let mut line = format!("{word} {text}").replace('\n', " ");
    line.truncate(line.floor_char_boundary(LINE_BYTES_MAX - 1));
    line + "\n"
}

/// An abstract name vanishes with its socket, so it is never stale, and it reaches as far as
/// loopback does. Containers that share a network still get a relay each, since one could neither
/// see another's processes nor outlive its own container.
pub fn address(job_id: &str) -> io::Result<SocketAddr> {
    let mut node = DefaultHasher::new();
    (host_name(), std::fs::read_link("/proc/self/ns/pid").ok()).hash(&mut node);
    let (user, node) = (rustix::process::geteuid().as_raw(), node.finish());
    SocketAddr::from_abstract_name(format!("muster-relay-{VERSION}/{user}/{job_id}/{node:016x}"))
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
