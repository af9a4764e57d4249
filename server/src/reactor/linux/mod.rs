//! The real platform, and its two drivers.

mod accept;
mod arrivals;
mod buffer_ring;
mod epoll;
#[cfg(feature = "test-support")]
mod fault_injection;
mod socket;
mod uring;

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ahash::HashMap;
use rustix::event::{EventfdFlags, eventfd};
use socket2::SockRef;

pub use epoll::Epoll;
pub use socket::listen;
pub use uring::Uring;

use super::driver::SEND_BYTES_MAX;
use super::platform::Platform;
use crate::dialect::Outbox;

/// One poll stops collecting after this many events or bytes, so that serving gets its turn.
const POLL_EVENTS_MAX: usize = 4096;
const POLL_BYTES_MAX: usize = 2 << 20;

#[derive(Default)]
pub struct Linux {
    #[cfg(feature = "test-support")]
    pub faulty_peers: fault_injection::FaultyPeers,
}

impl Platform for Linux {
    type Socket = OwnedFd;
    /// An eventfd.
    type Doorbell = OwnedFd;
    /// An epoll instance.
    type Arrivals = OwnedFd;

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }

    fn dial(&self, to: SocketAddr) -> io::Result<OwnedFd> {
        socket::dial(to)
    }

    fn is_local(address: SocketAddr) -> bool {
        socket::is_local(address)
    }

    fn peer(socket: &OwnedFd) -> Option<SocketAddr> {
        socket::peer(socket)
    }

    // These three can fail only on a socket that is already dead, which its next receive reports.

    fn acknowledge_now(socket: &OwnedFd) {
        SockRef::from(socket).set_tcp_quickack(true).ok();
    }

    fn reset_on_close(socket: &OwnedFd) {
        SockRef::from(socket).set_linger(Some(Duration::ZERO)).ok();
    }

    fn finish_sending(socket: &OwnedFd) {
        SockRef::from(socket).shutdown(Shutdown::Write).ok();
    }

    fn new_doorbell() -> io::Result<OwnedFd> {
        Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
    }

    fn ring(doorbell: &OwnedFd) {
        // The write fails only if the count is about to overflow, and then it is ringing already.
        rustix::io::write(doorbell, &1_u64.to_ne_bytes()).ok();
    }

    fn silence(doorbell: &OwnedFd) {
        rustix::io::read(doorbell, &mut [0_u8; 8]).ok();
    }

    fn new_arrivals() -> io::Result<OwnedFd> {
        arrivals::create()
    }

    fn watch(arrivals: &OwnedFd, socket: &OwnedFd) -> Option<u64> {
        arrivals::watch(arrivals, socket)
    }

    fn positions(arrivals: &OwnedFd) -> HashMap<u64, usize> {
        arrivals::positions(arrivals)
    }

    #[cfg(feature = "test-support")]
    fn inject_fault(&self, peer: SocketAddr) {
        self.faulty_peers.panic_if_listed(peer);
    }
}

/// The front of `outbox` if it is all in one piece, which spares the scatter list.
fn contiguous_front(outbox: &Outbox) -> Option<&[u8]> {
    let first = outbox.slices().next()?;
    first.get(..outbox.unsent().min(SEND_BYTES_MAX))
}

/// The entry for `index` in a table that grows to fit.
fn slot<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
