//! Connecting: look the name up, try each address, shake hands, and retry.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use muster_wire::pytorch::Encoder;
use socket2::{Domain, Socket, Type};

use crate::backoff::{Backoff, Deadline};
use crate::connection::Connection;
use crate::session::Session;
use crate::transport::Transport;
use crate::{Error, Options};

/// Time enough for even the last attempt to succeed, or to learn why it cannot.
const STEP_TIMEOUT_MIN: Duration = Duration::from_secs(1);

enum Failure {
    /// The server, or its name, may be there later.
    Passing(io::Error),
    /// The fault is on this side, so retrying is pointless.
    Local(io::Error),
    /// Something answered, but not a store.
    Stranger(Error),
}

pub(crate) async fn dial<R: Transport>(
    address: &str,
    options: &Options,
) -> Result<Connection<R>, Error> {
    let deadline = Deadline::after(options.connect_timeout);
    let mut backoff = Backoff::new();
    let source = loop {
        match try_each_peer(address, options, deadline).await {
            Ok(connection) => return Ok(connection),
            Err(Failure::Stranger(error)) => return Err(error),
            Err(Failure::Local(cause)) => break cause,
            Err(Failure::Passing(cause)) => match backoff.next_pause(deadline.time_left()) {
                Some(pause) => R::sleep(pause).await,
                None => break cause,
            },
        }
    };
    Err(Error::Connect { address: address.to_owned(), source })
}

async fn try_each_peer<R: Transport>(
    address: &str,
    options: &Options,
    deadline: Deadline,
) -> Result<Connection<R>, Failure> {
    let peers = R::resolve(address).await.map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidInput => Failure::Local(cause),
        _ => Failure::Passing(cause),
    })?;
    let mut failure = Failure::Passing(io::Error::other("the name has no address"));
    for (tried, &peer) in peers.iter().enumerate() {
        // An address that swallows packets must leave time for the others.
        let share = Deadline::after(deadline.time_left() / (peers.len() - tried) as u32);
        match try_peer(peer, options, share).await {
            Err(passing @ Failure::Passing(_)) => failure = passing,
            settled => return settled,
        }
    }
    Err(failure)
}

async fn try_peer<R: Transport>(
    peer: SocketAddr,
    options: &Options,
    deadline: Deadline,
) -> Result<Connection<R>, Failure> {
    let step_timeout = || deadline.time_left().max(STEP_TIMEOUT_MIN);
    let socket = open_socket(peer, options)?;
    let transport = R::connect(socket, peer, step_timeout()).await.map_err(Failure::Passing)?;
    let session = Session::new(&options.key_prefix);
    let mut connection = Connection { transport, session, reply_timeout: step_timeout() };
    match connection.ping(Encoder::validate).await {
        Ok(()) => Ok(Connection { reply_timeout: options.reply_timeout, ..connection }),
        Err(Error::Disconnected(cause)) => Err(Failure::Passing(cause)),
        Err(Error::Unresponsive) => Err(Failure::Passing(io::ErrorKind::TimedOut.into())),
        Err(error) => Err(Failure::Stranger(error)),
    }
}

fn open_socket(peer: SocketAddr, options: &Options) -> Result<Socket, Failure> {
    // Passing, because a name can list a family that this host lacks beside one that it has.
    let socket =
        Socket::new(Domain::for_address(peer), Type::STREAM, None).map_err(Failure::Passing)?;
    socket.set_tcp_nodelay(true).map_err(Failure::Local)?;
    if let Some(setup) = &options.socket_setup {
        setup(socket.as_fd(), peer).map_err(Failure::Local)?;
    }
    Ok(socket)
}
