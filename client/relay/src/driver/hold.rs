//! The launcher's side: starting or joining its node's relay, and keeping it alive.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use super::control::{self, LINE_BYTES_MAX};
use super::stand_in;

/// An attempt is lost to another launcher's start, or to a relay that is just exiting. Together
/// these allow five seconds.
const ATTEMPTS_MAX: u32 = 100;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(50);

/// Each of these relays has died before saying anything.
const STARTS_MAX: u32 = 3;

/// How long a launcher's exit waits for the relay to hand over its ranks' last requests.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

/// The relay runs for as long as any launcher has one of these.
pub struct Hold {
    /// What ranks dial.
    pub address: SocketAddr,
    socket: UnixStream,
    report: fn(&str),
    /// Dropping it ends the watching thread's stand-in.
    leaving: Option<Sender<()>>,
    /// Disconnected once that thread has ended.
    watched: Receiver<()>,
}

impl Hold {
    /// Joins the relay of this attempt of a job. If there is none, `start` must start a process
    /// that [serves](super::serve) the listener. `report` gets the relay's lines for the user.
    pub fn take(
        job_id: &str,
        patience: Duration,
        mut start: impl FnMut(UnixListener) -> io::Result<()>,
        report: fn(&str),
    ) -> io::Result<Self> {
        let name = control::address(job_id)?;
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
                Err(error) => return Err(error),
            };
            if let Ok(socket) = socket
                && let Some(hold) = Self::join(socket, patience, report)?
            {
                return Ok(hold);
            }
            thread::sleep(ATTEMPT_PAUSE);
        }
        Err(io::Error::other("it keeps exiting before it is ready"))
    }

    /// Tells the server that the launcher's command is `rank`.
    pub fn claim(&self, rank: u32) {
        self.say(control::RANK, rank);
    }

    /// Tells the server that `rank` is one of several that the launcher starts.
    pub fn expect(&self, rank: u32) {
        self.say(control::EXPECT, rank);
    }

    /// The watching thread reports a relay that has gone.
    fn say(&self, word: &str, rank: u32) {
        let _ = (&self.socket).write_all(control::line(word, &rank.to_string()).as_bytes());
    }

    /// `None` if the relay went without a word.
    fn join(socket: UnixStream, patience: Duration, report: fn(&str)) -> io::Result<Option<Self>> {
        control::peer(&socket)?;
        socket.set_read_timeout(Some(patience))?;
        let mut lines = BufReader::new(socket.try_clone()?);
        let address = match next_line(&mut lines) {
            Ok(Some((word, text))) if word == control::READY => {
                text.parse().map_err(io::Error::other)?
            }
            Ok(Some((_, cause))) => return Err(io::Error::other(cause)),
            Err(error) if super::would_block(&error) => {
                return Err(io::Error::other("it did not answer in time"));
            }
            Ok(None) | Err(_) => return Ok(None),
        };
        socket.set_read_timeout(None)?;
        let ((leaving, left), (watching, watched)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            if !watch(lines, report) {
                drop(watching);
                stand_in::serve(address, &left);
            }
        })?;
        Ok(Some(Self { address, socket, report, leaving: Some(leaving), watched }))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.leaving = None;
        let _ = self.socket.shutdown(Shutdown::Write);
        if self.watched.recv_timeout(FLUSH_PATIENCE) == Err(RecvTimeoutError::Timeout) {
            (self.report)("the server has yet to confirm the ranks' last requests to the relay");
        }
    }
}

/// Returns whether the relay let us go, rather than failed.
fn watch(mut lines: impl BufRead, report: fn(&str)) -> bool {
    while let Ok(Some((word, text))) = next_line(&mut lines) {
        if word == control::BYE {
            return true;
        }
        report(&text);
        if word == control::FAILED {
            return false;
        }
    }
    report("this node's relay has died, so its ranks have lost their store");
    false
}

fn next_line(lines: &mut impl BufRead) -> io::Result<Option<(String, String)>> {
    let mut line = String::new();
    lines.take(LINE_BYTES_MAX as u64).read_line(&mut line)?;
    let parts = line.strip_suffix('\n').and_then(|line| line.split_once(' '));
    Ok(parts.map(|(word, text)| (word.into(), text.into())))
}
