//! A server that follows a script, on a thread and a loopback port of its own.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use muster_client::Options;
use muster_wire::pytorch::Encoder;

/// Turns a hang into a failure.
pub const PATIENT: Duration = Duration::from_secs(30);
/// For time-outs that the script makes certain.
pub const BRIEF: Duration = Duration::from_millis(5);

pub fn options() -> Options {
    Options::new().connect_timeout(PATIENT).wait_timeout(PATIENT).reply_timeout(PATIENT)
}

pub fn requests() -> Encoder {
    Encoder::with_key_prefix("/")
}

pub fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// The test's side of a script.
pub struct Script {
    pub address: String,
    cues: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Script {
    /// Runs `steps` on the first connection, before any handshake.
    pub fn raw(steps: impl FnOnce(&mut Peer) + Send + 'static) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), steps)
    }

    pub fn after_handshake(steps: impl FnOnce(&mut Peer) + Send + 'static) -> Self {
        Self::raw(|peer| steps(peer.shake_hands()))
    }

    pub fn on(listener: TcpListener, steps: impl FnOnce(&mut Peer) + Send + 'static) -> Self {
        let address = listener.local_addr().unwrap().to_string();
        let (cues, cue) = mpsc::channel();
        let thread =
            thread::spawn(move || steps(&mut Peer { stream: accept(&listener), listener, cue }));
        Self { address, cues, thread }
    }

    /// Lets the script past its next [`Peer::await_cue`].
    pub fn cue(&self) {
        self.cues.send(()).unwrap();
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Fails if the script saw anything but what it expected.
    pub fn finish(self) {
        self.thread.join().expect("the client follows the script");
    }
}

pub struct Peer {
    listener: TcpListener,
    stream: TcpStream,
    cue: mpsc::Receiver<()>,
}

impl Peer {
    pub fn expect(&mut self, requests: &Encoder) -> &mut Self {
        let mut received = vec![0; requests.bytes().len()];
        self.stream.read_exact(&mut received).unwrap();
        let start = &received[..received.len().min(64)];
        assert!(received == requests.bytes(), "received other bytes, starting {start:02x?}");
        self
    }

    pub fn expect_handshake(&mut self) -> &mut Self {
        self.expect(requests().validate().ping(std::process::id().to_le_bytes()))
    }

    pub fn shake_hands(&mut self) -> &mut Self {
        self.expect_handshake().send(std::process::id().to_le_bytes())
    }

    pub fn expect_close(&mut self) {
        assert_eq!(self.stream.read(&mut [0]).unwrap(), 0);
    }

    /// Answers `add("n", 1)` with 42: the proof that a connection is still in step.
    pub fn answer_add(&mut self) {
        self.expect(requests().add("n", 1)).send(42_i64.to_le_bytes());
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.stream.write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn await_cue(&mut self) -> &mut Self {
        self.cue.recv_timeout(PATIENT).unwrap();
        self
    }

    /// Closes this connection and takes the next.
    pub fn hang_up_and_accept(&mut self) -> &mut Self {
        self.stream.shutdown(std::net::Shutdown::Both).unwrap();
        self.stream = accept(&self.listener);
        self
    }
}

fn accept(listener: &TcpListener) -> TcpStream {
    let (stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(PATIENT)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}
