//! The launchers that hold this relay. It has no terminal, so they also speak for it.

use std::io::{self, Read, Write};
use std::net::SocketAddrV4;
use std::os::unix::net;

use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry};
use muster_wire::relay::CLIENTS_MAX;
use slab::Slab;

use super::control::{self, LINE_BYTES_MAX};
use super::rank::SharedLaunched;
use super::{Notice, Source, would_block};
use crate::Relay;

/// One for each connection that the relay can serve.
pub const LAUNCHERS_MAX: usize = CLIENTS_MAX;

/// In a relay's life. They fit in a socket's buffer, with room left for its last words.
const NOTICES_MAX: usize = 32;

pub struct Launchers {
    listener: UnixListener,
    launchers: Slab<Launcher>,
    /// How many have not said that they are leaving.
    staying: usize,
    notices: usize,
    pub launched: SharedLaunched,
}

struct Launcher {
    socket: UnixStream,
    pid: u32,
    rank: Option<u32>,
    input: Vec<u8>,
    ranks_named: usize,
    is_leaving: bool,
}

/// A launcher that cannot be told has gone.
pub fn say(mut socket: impl Write, word: &str, text: &str) {
    let _ = socket.write_all(control::line(word, text).as_bytes());
}

impl Launchers {
    pub fn new(listener: net::UnixListener, registry: &Registry) -> io::Result<Self> {
        let mut listener = UnixListener::from_std(listener);
        registry.register(&mut listener, Source::LaunchersListener.into(), Interest::READABLE)?;
        let launched = SharedLaunched::default();
        Ok(Self { listener, launchers: Slab::new(), staying: 0, notices: 0, launched })
    }

    pub fn any_is_staying(&self) -> bool {
        self.staying > 0
    }

    pub fn any_is_leaving(&self) -> bool {
        self.staying < self.launchers.len()
    }

    /// Returns whether more may be waiting.
    pub fn accept(&mut self, address: SocketAddrV4, registry: &Registry) -> bool {
        let accepted =
            self.listener.accept().map(|(socket, _)| self.admit(socket, address, registry));
        !accepted.is_err_and(|error| would_block(&error))
    }

    pub fn admit(&mut self, mut socket: UnixStream, address: SocketAddrV4, registry: &Registry) {
        let Ok(pid) = control::peer(&socket) else { return };
        let token = Source::Launcher(self.launchers.vacant_key()).into();
        if self.launchers.len() >= LAUNCHERS_MAX {
            say(&socket, control::FAILED, &format!("it has {LAUNCHERS_MAX} launchers already"));
        } else if let Err(error) = registry.register(&mut socket, token, Interest::READABLE) {
            say(&socket, control::FAILED, &error.to_string());
        } else {
            say(&socket, control::READY, &address.to_string());
            let (rank, input) = (None, Vec::new());
            let launcher = Launcher { socket, pid, rank, input, ranks_named: 0, is_leaving: false };
            self.launchers.insert(launcher);
            self.staying += 1;
        }
    }

    pub fn read(&mut self, key: usize, relay: &mut Relay) {
        let Some(launcher) = self.launchers.get_mut(key).filter(|it| !it.is_leaving) else {
            return;
        };
        launcher.is_leaving = !launcher.read(relay);
        self.staying -= usize::from(launcher.is_leaving);
        if let (Some(rank), Ok(mut launched)) = (launcher.rank, self.launched.lock()) {
            match launcher.is_leaving {
                true => launched.remove(&launcher.pid),
                false => launched.insert(launcher.pid, rank),
            };
        }
    }

    pub fn tell(&mut self, Notice { rank, mut text }: Notice) {
        self.notices += 1;
        if self.notices > NOTICES_MAX {
            return;
        } else if self.notices == NOTICES_MAX {
            text += " (the relay will report no more of these)";
        }
        let launchers = self.launchers.iter().map(|(_, launcher)| launcher);
        if let Some(nearest) = launchers.min_by_key(|it| rank.is_none() || it.rank != rank) {
            say(&nearest.socket, control::NOTICE, &text);
        }
    }

    /// Lets those go that are waiting to.
    pub fn see_off(&mut self) {
        self.launchers.retain(|_, launcher| {
            if launcher.is_leaving {
                say(&launcher.socket, control::BYE, "");
            }
            !launcher.is_leaving
        });
    }

    pub fn announce_failure(&self, cause: &str) {
        self.launchers.iter().for_each(|(_, it)| say(&it.socket, control::FAILED, cause));
    }
}

impl Launcher {
    /// Returns whether it is still holding on.
    fn read(&mut self, relay: &mut Relay) -> bool {
        let mut scratch = [0; LINE_BYTES_MAX];
        while self.input.len() < LINE_BYTES_MAX {
            match self.socket.read(&mut scratch) {
                Ok(bytes @ 1..) => self.input.extend(&scratch[..bytes]),
                outcome => return outcome.is_err_and(|error| would_block(&error)),
            }
            let end = self.input.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            for line in String::from_utf8_lossy(&self.input[..end]).lines() {
                if let Some((word @ (control::RANK | control::EXPECT), rank)) = line.split_once(' ')
                    && let Ok(rank) = rank.parse()
                    && self.ranks_named < CLIENTS_MAX
                {
                    self.ranks_named += 1;
                    self.rank = self.rank.or(Some(rank).filter(|_| word == control::RANK));
                    relay.expect(rank);
                }
            }
            self.input.drain(..end);
        }
        false
    }
}
