//! The connection to the server, plain or in TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use muster_wire::relay::{Hello, VERSION, Welcome};
use rustls::ClientConnection;
use socket2::{SockRef, TcpKeepalive};

use super::{Trust, host_name, would_block};
use crate::{Clients, LinkError, Relay, read_welcome};

/// Allows for two lost SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// For each step of the greeting, which waits its turn among all the other nodes'.
const GREETING_TIMEOUT: Duration = Duration::from_secs(15);

/// Probes keep an idle link open through a firewall, and find a host that has rebooted. Silence is
/// borne for half an hour, as the server bears it.
const PROBE_PAUSE: Duration = Duration::from_secs(30);
const PROBES_MAX: u32 = 60;

const READ_BYTES_MAX: usize = 256 << 10;

/// Then the ranks have a turn, to pass on what has come.
const BYTES_IN_TURN_MAX: usize = 1 << 20;

/// What the buffer of a sent batch may keep for the next.
const SPARE_BYTES_MAX: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// Another attempt may succeed.
    #[error(transparent)]
    Passing(io::Error),
    #[error("TLS failed: {0}")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Greeting(#[from] LinkError),
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        match error.downcast::<rustls::Error>() {
            Ok(error) => Self::Tls(error),
            Err(error) if would_block(&error) => Self::Passing(ErrorKind::TimedOut.into()),
            Err(error) => Self::Passing(error),
        }
    }
}

pub struct Link {
    stream: Stream,
    pub(super) welcome: Welcome,
    /// The start of a frame.
    input: Vec<u8>,
    scratch: Box<[u8]>,
    /// One batch.
    output: Vec<u8>,
    sent: usize,
    pub is_readable: bool,
    /// Bytes have gone or come since this was last cleared.
    pub(super) has_moved: bool,
}

impl Link {
    /// One attempt. With `trust`, the link runs in TLS. `patience` shortens the wait for each step.
    pub fn dial(
        host: &str,
        port: u16,
        credential: &str,
        trust: Option<&Trust>,
        patience: Duration,
    ) -> Result<Self, DialError> {
        let tls = trust.map(|trust| trust.start(host)).transpose()?;
        let mut stream = Stream { socket: connect(host, port, patience)?, tls };
        if let Some(tls) = &mut stream.tls {
            while tls.is_handshaking() {
                tls.complete_io(&mut stream.socket)?;
            }
        }
        let mut hello = Vec::new();
        Hello { version: VERSION, credential: credential.as_bytes(), host: &host_name() }
            .encode(&mut hello);
        stream.write_all(&hello)?;
        stream.flush()?;

        let (mut input, mut scratch) = (Vec::new(), vec![0; READ_BYTES_MAX].into_boxed_slice());
        let (welcome, bytes) = loop {
            input.extend_from_slice(stream.receive(&mut scratch)?);
            if let Some(found) = read_welcome(&input)? {
                break found;
            }
        };
        input.drain(..bytes);
        stream.socket.set_nonblocking(true)?;
        let (output, sent, has_moved) = Default::default();
        Ok(Self { stream, welcome, input, scratch, output, sent, is_readable: true, has_moved })
    }

    /// Call before anything is sent or received.
    pub fn resume(&mut self, relay: &mut Relay, clients: &mut impl Clients) {
        relay.resume(&mut self.output, clients);
    }

    /// By a reset, since the server takes a close for the relay's end.
    pub(super) fn abandon(self) {
        SockRef::from(&self.stream.socket).set_linger(Some(Duration::ZERO)).ok();
    }

    pub(super) fn own_address(&self) -> io::Result<IpAddr> {
        Ok(self.stream.socket.local_addr()?.ip().to_canonical())
    }

    pub fn receive(&mut self, relay: &mut Relay, clients: &mut impl Clients) -> io::Result<()> {
        let mut received = 0;
        while self.is_readable && received < BYTES_IN_TURN_MAX {
            let bytes = match self.stream.receive(&mut self.scratch) {
                Err(error) if would_block(&error) => {
                    self.is_readable = false;
                    &[]
                }
                outcome => outcome?,
            };
            received += bytes.len();
            self.has_moved |= !bytes.is_empty();
            self.input.extend_from_slice(bytes);
            let taken = relay.handle_link(&self.input, clients).map_err(io::Error::other)?;
            self.input.drain(..taken);
        }
        Ok(())
    }

    /// Returns whether the core gave a new batch.
    pub fn send(&mut self, relay: &mut Relay) -> io::Result<bool> {
        let is_new = self.output.is_empty() && relay.poll_batch(&mut self.output);
        match self.flush() {
            Err(error) if !would_block(&error) => Err(error),
            _ => Ok(is_new),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.sent < self.output.len() {
            self.sent += self.stream.write(&self.output[self.sent..])?;
            self.has_moved = true;
        }
        self.sent = 0;
        self.output.clear();
        self.output.shrink_to(SPARE_BYTES_MAX);
        self.stream.flush()
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.socket.as_raw_fd()
    }
}

fn connect(host: &str, port: u16, patience: Duration) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in (host, port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| connect_to(address, patience));
    }
    outcome
}

fn connect_to(address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT.min(patience))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(GREETING_TIMEOUT.min(patience)))?;
    socket.set_write_timeout(Some(GREETING_TIMEOUT.min(patience)))?;
    SockRef::from(&socket).set_tcp_keepalive(&keepalive())?;
    Ok(socket)
}

pub(super) fn keepalive() -> TcpKeepalive {
    TcpKeepalive::new().with_time(PROBE_PAUSE).with_interval(PROBE_PAUSE).with_retries(PROBES_MAX)
}

/// `rustls::Stream` will not read while it has something to write, and the link must always read.
struct Stream {
    socket: TcpStream,
    tls: Option<ClientConnection>,
}

impl Stream {
    /// At least a byte. The link has no orderly end, so any is an error.
    fn receive<'a>(&mut self, scratch: &'a mut [u8]) -> io::Result<&'a [u8]> {
        loop {
            match self.read(scratch) {
                Ok(bytes @ 1..) => return Ok(&scratch[..bytes]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error),
                _ => return Err(io::Error::other("the server closed the connection")),
            }
        }
    }

    fn read(&mut self, scratch: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.read(scratch) };
        loop {
            match tls.reader().read(scratch) {
                Err(error) if would_block(&error) => {}
                outcome => return outcome,
            }
            tls.read_tls(&mut self.socket)?;
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write(bytes),
            None => self.socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }
}
