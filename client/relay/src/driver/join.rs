//! The launcher's side: starting or joining its node's relay, and keeping it alive.

use std::hash::Hash;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use muster_wire::relay::{AwaitedRound, HOSTS_IN_REPORT_MAX, Master};

use super::control::{self, Answer, Departure, JoinRequest, LINE_BYTES_MAX, MasterRole, Request};
use super::{stand_in, would_block};

/// An attempt is lost to another launcher's start, or to a relay that is just exiting. Together
/// these allow five seconds.
const ATTEMPTS_MAX: u32 = 500;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(10);

/// Each of these relays has died before saying anything.
const STARTS_MAX: u32 = 3;

/// How often a launcher that waits is asked whether it will go on.
const WAIT_SLICE: Duration = Duration::from_secs(1);

/// How long a launcher's exit waits for the relay to hand over its ranks' last requests.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    /// The attempt of the job is over, or its link broke. Another relay may do better.
    #[error("the job keeps ending before this launcher has joined it")]
    Again,
    /// With the exit status that `muster` has for the cause.
    #[error("{cause}")]
    Failed { cause: String, status: u8 },
    #[error("cannot use this node's relay: {0}")]
    Io(#[from] io::Error),
    #[error("the launcher stopped waiting")]
    GaveUp,
}

/// What a launcher that has asked to join is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// For the server's verdict, or for rank 0's launcher.
    Others,
    Taken {
        has_succeeded: bool,
    },
}

/// A relay that has its link, and the job that it has leased or joined.
pub struct Linked {
    pub job: serde_json::Value,
    lines: Lines,
}

/// The relay runs, and the job lives, for as long as any launcher has one of these.
pub struct Joined {
    /// What this node's ranks dial.
    pub address: SocketAddr,
    pub master: Option<Master>,
    socket: UnixStream,
    report: fn(&str),
    /// Where the relay listens for other hosts on our behalf.
    public_port: Arc<OnceLock<u16>>,
    /// Dropping it ends the watching thread's stand-in.
    _leaving: Sender<()>,
    /// Disconnected once the relay has let us go, or failed.
    answers: Receiver<Answer>,
}

struct Lines {
    socket: BufReader<UnixStream>,
    /// The start of a line, from before a time-out.
    line: Vec<u8>,
    report: fn(&str),
}

impl Lines {
    /// Passes notices to the user.
    fn next(&mut self) -> Result<Answer, JoinError> {
        loop {
            let room = LINE_BYTES_MAX.saturating_sub(self.line.len()) as u64;
            match (&mut self.socket).take(room).read_until(b'\n', &mut self.line) {
                Err(error) if would_block(&error) => return Err(error.into()),
                _ => {}
            }
            match serde_json::from_slice(&std::mem::take(&mut self.line)) {
                Ok(Answer::Notice(text)) => (self.report)(&text),
                Ok(Answer::Failed { cause, status }) => {
                    return Err(JoinError::Failed { cause, status });
                }
                Ok(Answer::Again) | Err(_) => return Err(JoinError::Again),
                Ok(answer) => return Ok(answer),
            }
        }
    }
}

impl Linked {
    /// Finds the relay that launchers with this `launch` share. If there is none, `start` must start
    /// a process that [serves](super::serve) the listener. `report` gets its lines for the user.
    pub fn find(
        launch: impl Hash,
        patience: Duration,
        mut start: impl FnMut(UnixListener) -> io::Result<()>,
        report: fn(&str),
    ) -> Result<Self, JoinError> {
        let name = control::address(launch)?;
        let mut starts = 0;
        for _ in 0..ATTEMPTS_MAX {
            // Binding is the election. The winner dials first, so its relay starts out held.
            let socket = match UnixListener::bind_addr(&name) {
                Ok(_) if starts == STARTS_MAX => break,
                Ok(listener) => {
                    starts += 1;
                    let socket = UnixStream::connect_addr(&name)?;
                    start(listener)?;
                    Ok(socket)
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    UnixStream::connect_addr(&name)
                }
                Err(error) => return Err(error.into()),
            };
            if let Ok(socket) = socket {
                control::peer(&socket)?;
                socket.set_read_timeout(Some(patience))?;
                let mut lines = Lines { socket: BufReader::new(socket), line: Vec::new(), report };
                match lines.next() {
                    Ok(Answer::Linked(job)) => return Ok(Self { job, lines }),
                    Ok(_) | Err(JoinError::Again) => {}
                    Err(JoinError::Io(_)) => Err(io::Error::other("it did not answer in time"))?,
                    Err(failure) => return Err(failure),
                }
            }
            thread::sleep(ATTEMPT_PAUSE);
        }
        Err(io::Error::other("it keeps exiting before it is ready").into())
    }

    /// `goes_on` is asked about once a second whether to wait any longer.
    pub fn join(
        self,
        join: JoinRequest,
        mut goes_on: impl FnMut(Delay) -> bool,
    ) -> Result<Joined, JoinError> {
        let (mut lines, listens) = (self.lines, matches!(join.master, MasterRole::Listen { .. }));
        let (socket, report) = (lines.socket.get_ref().try_clone()?, lines.report);
        control::say(&socket, &Request::Join(join));
        socket.set_read_timeout(Some(WAIT_SLICE))?;
        let (address, master) = loop {
            let delay = match lines.next() {
                Ok(Answer::Ready { relay, master }) => break (SocketAddr::from(relay), master),
                Ok(Answer::Taken { has_succeeded }) => Delay::Taken { has_succeeded },
                Ok(_) | Err(JoinError::Io(_)) => Delay::Others,
                Err(failure) => return Err(failure),
            };
            if !goes_on(delay) {
                return Err(JoinError::GaveUp);
            }
        };
        socket.set_read_timeout(None)?;
        let opened = master.as_ref().filter(|_| listens).map(|master| master.port);
        let public_port = Arc::new(opened.map_or_else(OnceLock::new, OnceLock::from));
        let stand_ins_port = public_port.clone();
        let ((_leaving, left), (watching, answers)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            let failure = loop {
                match lines.next() {
                    Ok(bye @ Answer::Bye(_)) => return watching.send(bye).unwrap_or_default(),
                    Ok(answer) => _ = watching.send(answer),
                    Err(failure) => break failure,
                }
            };
            match failure {
                JoinError::Failed { cause, .. } => report(&cause),
                _ => report("this node's relay has died, so its ranks have lost their store"),
            }
            drop(watching);
            stand_in::serve(address, stand_ins_port.get().copied(), &left);
        })?;
        Ok(Joined { address, master, socket, report, public_port, _leaving, answers })
    }
}

impl Joined {
    /// Tells the server that `rank` is one of several that the launcher starts.
    pub fn expect(&self, rank: u32) {
        control::say(&self.socket, &Request::Expect(rank));
    }

    /// Counts these among the hosts of the launch.
    pub fn admit(&self, hosts: &[IpAddr]) {
        for hosts in hosts.chunks(HOSTS_IN_REPORT_MAX) {
            control::say(&self.socket, &Request::Hosts(hosts.into()));
        }
    }

    /// Tells `muster why` of the round for which torchrun's agent needs more nodes, if any.
    pub fn awaits(&self, round: Option<AwaitedRound>) {
        control::say(&self.socket, &Request::Awaits(round));
    }

    /// For a launcher that wants no caller before it has joined. With no port given, any will do.
    pub fn listen(&self, port: Option<u16>) -> Result<u16, String> {
        control::say(&self.socket, &Request::Listen(port));
        match self.answers.recv() {
            Ok(Answer::Listening(opened)) => opened.inspect(|&it| _ = self.public_port.set(it)),
            _ => Err("the relay has gone".into()),
        }
    }

    pub fn stop_listening(&self, port: u16) {
        control::say(&self.socket, &Request::StopListening(port));
        let _ = self.answers.recv_timeout(FLUSH_PATIENCE);
    }

    /// `status` is the command's, or minus its signal. Without one we count as killed.
    pub fn leave(self, status: Option<i32>) -> Option<Departure> {
        status.into_iter().for_each(|status| control::say(&self.socket, &Request::Leave(status)));
        let _ = self.socket.shutdown(Shutdown::Write);
        match self.answers.recv_timeout(FLUSH_PATIENCE) {
            Ok(Answer::Bye(departure)) => return Some(departure),
            Err(RecvTimeoutError::Timeout) => {
                (self.report)(
                    "the server has yet to confirm the ranks' last requests to the relay",
                );
            }
            _ => {}
        }
        None
    }
}
