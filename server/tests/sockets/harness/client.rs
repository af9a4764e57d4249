//! A blocking client that hides nothing: tests say which bytes go out and which come back.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use muster_wire::pytorch::{Encoder, STOP_WAITING};
use socket2::SockRef;

use super::PATIENCE;

pub fn request() -> Encoder {
    Encoder::default()
}

pub struct Client {
    pub socket: TcpStream,
}

/// For any protocol.
impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { socket }
    }

    #[track_caller]
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket.write_all(bytes.as_ref()).unwrap();
    }

    /// Writes as much as the kernel takes without waiting, and returns how much that was.
    pub fn write_what_fits(&mut self, bytes: &[u8]) -> usize {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        match SockRef::from(&self.socket).send_with_flags(bytes, flags) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            written => written.unwrap(),
        }
    }

    #[track_caller]
    pub fn read(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// A server that closes with input unread causes a reset, so that counts as closed too.
    #[track_caller]
    pub fn read_until_closed(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Err(error) = self.socket.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        bytes
    }

    /// Closes as a killed process with unread replies does.
    pub fn reset(self) {
        SockRef::from(&self.socket).set_linger(Some(Duration::ZERO)).unwrap();
    }
}

/// For PyTorch's.
impl Client {
    /// Connects and goes through the handshake.
    #[track_caller]
    pub fn join(address: SocketAddr) -> Self {
        let mut client = Self::connect(address);
        client.send(request().validate()).sync();
        client
    }

    #[track_caller]
    pub fn send(&mut self, requests: &Encoder) -> &mut Self {
        self.write(requests.bytes());
        self
    }

    /// Proves that all requests so far were applied or parked, and that no reply was waiting.
    #[track_caller]
    pub fn sync(&mut self) {
        assert_eq!(self.send(request().ping(*b"sync")).read(4), b"sync");
    }

    #[track_caller]
    pub fn byte(&mut self) -> u8 {
        self.read(1)[0]
    }

    #[track_caller]
    pub fn number(&mut self) -> i64 {
        i64::from_le_bytes(self.read(8).try_into().unwrap())
    }

    #[track_caller]
    pub fn blob(&mut self) -> Vec<u8> {
        let length = self.number();
        self.read(length.try_into().unwrap())
    }

    #[track_caller]
    pub fn expect_release(&mut self) -> &mut Self {
        assert_eq!(self.byte(), STOP_WAITING);
        self
    }

    /// As PyTorch does it: WAIT, then GET.
    #[track_caller]
    pub fn get(&mut self, key: &str) -> Vec<u8> {
        self.send(request().wait(&[key])).expect_release().send(request().get(key)).blob()
    }

    #[track_caller]
    pub fn add(&mut self, key: &str, delta: i64) -> i64 {
        self.send(request().add(key, delta)).number()
    }
}
