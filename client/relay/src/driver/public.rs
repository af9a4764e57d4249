//! The ports that other hosts can dial: `MASTER_PORT`, on rank 0's node.
//!
//! A caller is a store's client, whose host the server must admit, or a launcher that knows only
//! this address and asks which job it is.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry};
use muster_wire::relay::{CLIENTS_MAX, Report};
use slab::Slab;
use socket2::{Domain, Socket, Type};

use super::acceptor::Acceptor;
use super::owner::{self, Owner, as_v4};
use super::{Source, link, would_block};
use crate::Relay;

/// No store's client begins with its first byte.
const WHICH_JOB: &[u8] = b"MUSTRWHO";
const THIS_JOB: &str = "muster ";
const ANSWER_BYTES_MAX: u64 = 512;

/// A caller that is silent for this long is an old PyTorch's.
const FIRST_BYTES_PATIENCE: Duration = Duration::from_millis(500);
/// Before accepting again, when descriptors or room have run out.
const PAUSE: Duration = Duration::from_millis(100);
const PORTS_MAX: usize = 64;

pub struct PublicPorts {
    registry: Registry,
    /// What a launcher that asks is told.
    identity: String,
    /// Ours, as the server sees it.
    pub address: IpAddr,
    listeners: BTreeMap<u16, TcpListener>,
    accept_at: Option<Instant>,
    silent: Slab<Caller>,
    /// Soonest first. Some have spoken since.
    deadlines: VecDeque<(Instant, usize)>,
    /// By the host that the server has been asked about.
    unadmitted: BTreeMap<IpAddr, Vec<TcpStream>>,
    unadmitted_count: usize,
}

struct Caller {
    socket: TcpStream,
    host: IpAddr,
    /// If it is our own user's, on this host.
    local: Option<(SocketAddrV4, Owner)>,
    deadline: Instant,
}

/// Listens on every address, as PyTorch's own server does.
pub fn listen(port: u16) -> io::Result<net::TcpListener> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::STREAM.nonblocking(), None) {
        Ok(socket) => (socket.set_only_v6(false).map(|()| socket)?, Ipv6Addr::UNSPECIFIED.into()),
        Err(_) => {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
            (socket, IpAddr::from(Ipv4Addr::UNSPECIFIED))
        }
    };
    socket.set_reuse_address(true)?;
    socket.set_tcp_keepalive(&link::keepalive())?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    socket.listen(CLIENTS_MAX as i32)?;
    Ok(socket.into())
}

/// The identity that the relay at the other end was given. `None` if something else listens there.
pub fn ask_which_job(mut socket: net::TcpStream) -> io::Result<Option<String>> {
    socket.write_all(WHICH_JOB)?;
    // PyTorch's own server would wait for more.
    socket.shutdown(net::Shutdown::Write)?;
    let mut line = Vec::new();
    BufReader::new(socket.take(ANSWER_BYTES_MAX)).read_until(b'\n', &mut line)?;
    let line = String::from_utf8_lossy(&line);
    Ok(line.strip_prefix(THIS_JOB).and_then(|it| it.strip_suffix('\n')).map(Into::into))
}

impl PublicPorts {
    pub fn new(registry: &Registry, identity: String, address: IpAddr) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            identity,
            address,
            listeners: BTreeMap::new(),
            accept_at: None,
            silent: Slab::new(),
            deadlines: VecDeque::new(),
            unadmitted: BTreeMap::new(),
            unadmitted_count: 0,
        })
    }

    /// Returns the port. With none given, any will do.
    pub fn open(&mut self, port: Option<u16>) -> io::Result<u16> {
        if let Some(&open) = self.listeners.keys().find(|&&it| port.is_none_or(|port| port == it)) {
            return Ok(open);
        }
        if self.listeners.len() >= PORTS_MAX {
            return Err(io::Error::other(format!("the relay listens on {PORTS_MAX} already")));
        }
        let mut listener = TcpListener::from_std(listen(port.unwrap_or(0))?);
        self.registry.register(&mut listener, Source::PublicListener.into(), Interest::READABLE)?;
        let port = listener.local_addr()?.port();
        self.listeners.insert(port, listener);
        Ok(port)
    }

    pub fn close(&mut self, port: u16) {
        self.listeners.remove(&port);
    }

    pub fn close_all(&mut self) {
        self.listeners.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.silent.is_empty() && self.unadmitted.is_empty()
    }

    pub fn note_caller(&mut self, now: Instant) {
        self.accept_at = Some(now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|&(at, _)| at).into_iter().chain(self.accept_at).min()
    }

    pub fn advance(&mut self, relay: &mut Relay, acceptor: &mut Acceptor, now: Instant) {
        if self.accept_at.take_if(|at| *at <= now).is_some() {
            self.accept(now);
        }
        while let Some((at, key)) = self.deadlines.pop_front_if(|(at, _)| *at <= now) {
            if self.silent.get(key).is_some_and(|caller| caller.deadline == at) {
                self.classify(key, relay, acceptor, now);
            }
        }
    }

    fn accept(&mut self, now: Instant) {
        for listener in self.listeners.values() {
            loop {
                let has_room = self.silent.len() + self.unadmitted_count < CLIENTS_MAX;
                let (mut socket, peer) = match has_room.then(|| listener.accept()) {
                    Some(Ok(accepted)) => accepted,
                    Some(Err(error)) if would_block(&error) => break,
                    _ => return self.accept_at = Some(now + PAUSE),
                };
                let ends = as_v4(peer).zip(socket.local_addr().ok().and_then(as_v4));
                let local = ends.and_then(|(peer, ours)| Some((peer, owner::ask(peer, ours)?)));
                let local =
                    local.filter(|(_, owner)| owner.is_ours() && socket.peer_addr().is_ok());
                let (key, deadline) = (self.silent.vacant_key(), now + FIRST_BYTES_PATIENCE);
                let token = Source::PublicCaller(key).into();
                if self.registry.register(&mut socket, token, Interest::READABLE).is_ok() {
                    let host = peer.ip().to_canonical();
                    self.silent.insert(Caller { socket, host, local, deadline });
                    self.deadlines.push_back((deadline, key));
                }
            }
        }
    }

    /// Call when the caller has spoken or closed, or has been waited for long enough.
    pub fn classify(
        &mut self,
        key: usize,
        relay: &mut Relay,
        acceptor: &mut Acceptor,
        now: Instant,
    ) {
        let Some(Caller { mut socket, host, local, .. }) = self.silent.try_remove(key) else {
            return;
        };
        let _ = self.registry.deregister(&mut socket);
        let mut first = [0];
        match (socket.peek(&mut first), local) {
            (Ok(0), _) => {}
            (Ok(_), _) if first[0] == WHICH_JOB[0] => {
                // Closing with the question unread would reset the connection.
                let _ = socket.read(&mut [0; WHICH_JOB.len()]);
                let _ = socket.write_all(format!("{THIS_JOB}{}\n", self.identity).as_bytes());
            }
            (_, Some((peer, owner))) => acceptor.enter(socket, peer, owner, now),
            (_, None) => {
                let waiting = self.unadmitted.entry(host).or_default();
                if waiting.is_empty() {
                    relay.report(&Report::Admit(host));
                }
                waiting.push(socket);
                self.unadmitted_count += 1;
            }
        }
    }

    /// The callers from `host`, now that the server has judged it.
    pub fn take_unadmitted(&mut self, host: IpAddr) -> Vec<TcpStream> {
        let callers = self.unadmitted.remove(&host).unwrap_or_default();
        self.unadmitted_count -= callers.len();
        callers
    }
}
