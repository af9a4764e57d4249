//! All that differs between the three clients: how bytes move and how time passes.

pub(crate) mod blocking;
#[cfg(feature = "tokio")]
pub(crate) mod tokio;
#[cfg(all(feature = "tokio-uring", target_os = "linux"))]
pub(crate) mod uring;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::Socket;

/// Holds most replies whole, and is cheap to keep for thousands of connections.
const RECEIVE_BYTES_MIN: usize = 512;
/// Past this, larger reads save nothing.
const RECEIVE_BYTES_MAX: usize = 1 << 20;

/// What an [`AsyncClient`](crate::AsyncClient) runs on: `Tokio` or `Uring`. Use it as a bound, to
/// write code for both. It cannot be implemented outside this crate.
pub trait Runtime: Transport + 'static {}

/// The number of bytes moved, or `None` if the time-out came first.
pub(crate) type Moved = Option<io::Result<usize>>;

/// A connected socket. Neither a time-out nor a dropped future may lose or repeat a byte.
///
/// Public only as a bound of [`Runtime`]: it is not exported, and is no part of the API.
#[expect(async_fn_in_trait, reason = "a future is `Send` exactly when its transport is")]
pub trait Transport: Sized {
    async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>>;

    async fn connect(socket: Socket, peer: SocketAddr, timeout: Duration) -> io::Result<Self>;

    async fn sleep(pause: Duration);

    /// Sends some of `bytes`. Until a call reports progress, the next starts with the same bytes.
    async fn send(&mut self, bytes: &[u8], timeout: Duration) -> Moved;

    /// Appends to `inbox`; 0 bytes is the end of the stream.
    async fn receive(&mut self, inbox: &mut Vec<u8>, timeout: Duration) -> Moved;
}

/// How much to read next. It grows with what has arrived, never with what was announced.
fn receive_bytes(inbox: &[u8]) -> usize {
    inbox.len().clamp(RECEIVE_BYTES_MIN, RECEIVE_BYTES_MAX)
}

/// Dialling a local port that nobody listens on connects the socket to itself, if the kernel
/// happens to pick that port as the source.
fn refuse_self_connection(local: SocketAddr, peer: SocketAddr) -> io::Result<()> {
    if local == peer { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(()) }
}
