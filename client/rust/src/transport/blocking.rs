//! A socket of the standard library. Its futures block, and are ready when first polled.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use socket2::Socket;

use super::{Moved, Runtime, Transport, receive_bytes, refuse_self_connection};
use crate::backoff::Deadline;

/// Stands in for zero, which to a socket means no time-out.
const SOCKET_TIMEOUT_MIN: Duration = Duration::from_micros(1);

pub(crate) struct Blocking(TcpStream);

impl Runtime for Blocking {}

impl Transport for Blocking {
    async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(address.to_socket_addrs()?.collect())
    }

    async fn connect(socket: Socket, peer: SocketAddr, timeout: Duration) -> io::Result<Self> {
        socket.connect_timeout(&peer.into(), timeout)?;
        let stream = TcpStream::from(socket);
        refuse_self_connection(stream.local_addr()?, peer)?;
        Ok(Self(stream))
    }

    async fn sleep(pause: Duration) {
        std::thread::sleep(pause);
    }

    async fn send(&mut self, bytes: &[u8], timeout: Duration) -> Moved {
        through_signals(timeout, |time_left| {
            self.0.set_write_timeout(Some(time_left))?;
            self.0.write(bytes)
        })
    }

    async fn receive(&mut self, inbox: &mut Vec<u8>, timeout: Duration) -> Moved {
        let filled = inbox.len();
        inbox.resize(filled + receive_bytes(inbox), 0);
        let moved = through_signals(timeout, |time_left| {
            self.0.set_read_timeout(Some(time_left))?;
            self.0.read(&mut inbox[filled..])
        });
        inbox.truncate(filled + if let Some(Ok(byte_count)) = moved { byte_count } else { 0 });
        moved
    }
}

/// Repeats a system call that a signal interrupted, with the time that is left.
fn through_signals(
    timeout: Duration,
    mut call: impl FnMut(Duration) -> io::Result<usize>,
) -> Moved {
    let deadline = Deadline::after(timeout);
    loop {
        match call(deadline.time_left().max(SOCKET_TIMEOUT_MIN)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            moved => return Some(moved),
        }
    }
}
