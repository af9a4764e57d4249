//! What a reactor needs of the operating system, besides its driver.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ahash::HashMap;

use crate::dialect::Effect;
use crate::jobs::Refusal;

/// The clock, and every call that does not wait. It is chosen at compile time, so it costs nothing.
pub trait Platform: Sized {
    /// A connection or a listener. Dropping it closes it.
    type Socket;
    /// Wakes a reactor's driver from another thread.
    type Doorbell;
    /// Notes the order in which sockets become readable while no reactor is reading them.
    type Arrivals;

    fn now(&self) -> Instant;
    /// The one call that waits. A simulation has nothing to wait for.
    fn sleep(&self, _: Duration) {}

    /// Starts a connection. A send on the socket waits for it, and reports its failure.
    fn dial(&self, to: SocketAddr) -> io::Result<Self::Socket>;
    /// Whether `address` is one of this host's.
    fn is_local(address: SocketAddr) -> bool;
    fn peer(socket: &Self::Socket) -> Option<SocketAddr>;
    fn acknowledge_now(socket: &Self::Socket);
    /// Sockets that a listener accepts inherit this.
    fn reset_on_close(socket: &Self::Socket);
    fn finish_sending(socket: &Self::Socket);

    fn new_doorbell() -> io::Result<Self::Doorbell>;
    fn ring(doorbell: &Self::Doorbell);
    fn silence(doorbell: &Self::Doorbell);

    fn new_arrivals() -> io::Result<Self::Arrivals>;
    /// Returns the socket's tag. One that cannot be watched is only served later than it might be.
    fn watch(arrivals: &Self::Arrivals, socket: &Self::Socket) -> Option<u64>;
    /// By tag: each socket's position in the order of arrival.
    fn positions(arrivals: &Self::Arrivals) -> HashMap<u64, usize>;

    /// Shows a simulation what cannot be seen from a socket.
    #[inline]
    fn trace(&self, _: &Self::Socket, _: impl FnOnce() -> Trace) {}

    /// Lets a test plant a bug. It is called whenever a session has run.
    #[inline]
    fn inject_fault(&self, _peer: SocketAddr) {}
}

/// Something that has happened to a connection.
#[derive(Debug)]
#[cfg_attr(not(feature = "test-support"), allow(dead_code))]
pub enum Trace {
    Effect(Effect),
    Refused(Refusal),
    Woken,
    /// One of its waits has ended, having been parked for this long with so many clients.
    Parked(Duration, u32),
    /// The driver is given an outbox that holds this much memory.
    Sending {
        footprint: usize,
    },
}
