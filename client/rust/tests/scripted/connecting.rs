//! What is retried, and what is not.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use muster_client::{Client, Error};
use socket2::{Domain, SockRef, Socket, Type};

use crate::peer::{BRIEF, Script, options};

/// A port that is ours, and refuses connections until the socket listens.
fn reserved_port() -> (Socket, String) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    (socket, address)
}

fn failure_kind(connected: Result<Client, Error>) -> ErrorKind {
    match connected {
        Err(Error::Connect { source, .. }) => source.kind(),
        other => panic!("expected a failure to connect, not {other:?}"),
    }
}

#[test]
fn a_late_server_is_waited_for() {
    let (socket, address) = reserved_port();
    let (attempts, script) = (AtomicU32::new(0), Arc::new(std::sync::Mutex::new(None)));
    let started = script.clone();
    let options = options().socket_setup(move |_, _| {
        if attempts.fetch_add(1, Relaxed) == 2 {
            socket.listen(1)?;
            let script = Script::on(socket.try_clone()?.into(), |it| it.shake_hands().answer_add());
            *started.lock().unwrap() = Some(script);
        }
        Ok(())
    });
    assert_eq!(Client::connect(&address, &options).unwrap().add("n", 1).unwrap(), 42);
    script.lock().unwrap().take().unwrap().finish();
}

#[test]
fn a_close_before_the_echo_is_retried() {
    let script = Script::raw(|peer| {
        peer.expect_handshake().hang_up_and_accept().shake_hands().answer_add();
    });
    let forever = options().connect_timeout(Duration::MAX).reply_timeout(Duration::MAX);
    assert_eq!(Client::connect(&script.address, &forever).unwrap().add("n", 1).unwrap(), 42);
    script.finish();
}

#[test]
fn giving_up_names_the_last_cause() {
    let (_socket, address) = reserved_port();
    let refused = Client::connect(&address, &options().connect_timeout(BRIEF));
    assert_eq!(failure_kind(refused), ErrorKind::ConnectionRefused);

    let script = Script::raw(|peer| peer.expect_handshake().expect_close());
    let ignored = Client::connect(&script.address, &options().connect_timeout(Duration::ZERO));
    assert_eq!(failure_kind(ignored), ErrorKind::TimedOut);
    script.finish();
}

#[test]
fn our_own_mistakes_are_not_retried() {
    let forever = options().connect_timeout(Duration::MAX);
    assert_eq!(failure_kind(Client::connect("127.0.0.1", &forever)), ErrorKind::InvalidInput);

    let (_socket, address) = reserved_port();
    let vetoed = forever.socket_setup(|_, _| Err(io::ErrorKind::PermissionDenied.into()));
    assert_eq!(failure_kind(Client::connect(&address, &vetoed)), ErrorKind::PermissionDenied);
}

#[test]
fn a_socket_that_reaches_itself_has_found_no_server() {
    let (socket, address) = reserved_port();
    socket.set_reuse_address(true).unwrap();
    let options = options().connect_timeout(Duration::ZERO).socket_setup(|socket, peer| {
        SockRef::from(&socket).set_reuse_address(true)?;
        SockRef::from(&socket).bind(&peer.into())
    });
    assert_eq!(failure_kind(Client::connect(&address, &options)), ErrorKind::ConnectionRefused);
}

#[test]
fn a_peer_that_is_no_plain_store_fails_at_once() {
    for (answer, named) in [(*b"HTTP", "PING"), (0x7F4C_5352_u32.to_le_bytes(), "TLS")] {
        let script = Script::raw(move |peer| peer.expect_handshake().send(answer).expect_close());
        let Err(Error::Protocol(complaint)) = Client::connect(&script.address, &options()) else {
            panic!("{answer:?} passed for an echo");
        };
        assert!(complaint.contains(named), "{complaint}");
        script.finish();
    }
}
