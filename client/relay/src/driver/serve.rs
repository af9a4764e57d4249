//! The event loop, from the first launcher to the last rank.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use mio::net::UnixStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};

use super::Source;
use super::launchers::Launchers;
use super::link::Link;
use super::lobby::Lobby;
use super::porch::Porch;
use super::ranks::Ranks;
use crate::Relay;

const EVENTS_MAX: usize = 1024;

/// Keeps the loop from spinning when it has no descriptor for a launcher.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);

/// Serves until every launcher and rank has gone and the server has all that they sent, or until
/// the link fails. Launchers that it has accepted are told of a failure, starting with `context`.
pub fn serve(porch: &mut Porch, link: Link, context: &str) -> io::Result<()> {
    let mut node = Node::new(porch, link)?;
    let outcome = node.run();
    let Node { link, mut launchers, ranks, .. } = node;
    drop(link);
    match &outcome {
        Ok(()) => launchers.see_off(),
        // Ahead of the ranks' errors, which may end the launchers.
        Err(error) => launchers.announce_failure(&format!("{context}: {error}")),
    }
    ranks.close();
    outcome
}

struct Node {
    poll: Poll,
    relay: Relay,
    link: Link,
    launchers: Launchers,
    launchers_are_waiting: bool,
    lobby: Lobby,
    ranks: Ranks,
}

impl Node {
    fn new(porch: &mut Porch, link: Link) -> io::Result<Self> {
        let poll = Poll::new()?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        poll.registry().register(
            &mut SourceFd(&link.descriptor()),
            Source::Link.into(),
            interest,
        )?;
        let mut launchers = Launchers::new(porch.listener.try_clone()?, poll.registry())?;
        let lobby = Lobby::open(poll.registry(), launchers.launched.clone())?;
        for socket in porch.waiting.drain(..) {
            launchers.admit(UnixStream::from_std(socket), lobby.address, poll.registry());
        }
        let (relay, ranks) = (Relay::new(link.welcome), Ranks::new());
        Ok(Self { poll, relay, link, launchers, launchers_are_waiting: true, lobby, ranks })
    }

    fn run(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(EVENTS_MAX);
        loop {
            match self.poll.poll(&mut events, self.timeout()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            let now = Instant::now();
            for event in &events {
                match event.token().into() {
                    Source::Link => self.link.is_readable = true,
                    Source::Lobby => self.lobby.note_event(now),
                    Source::LaunchersListener => self.launchers_are_waiting = true,
                    Source::Launcher(key) => self.launchers.read(key, &mut self.relay),
                    Source::Rank(key) => self.ranks.note(key, event),
                }
            }
            self.admit(now);
            let outcome = self.exchange();
            self.ranks.dismiss_overdue(&self.relay, now);
            self.ranks.notices.drain(..).for_each(|notice| self.launchers.tell(notice));
            outcome?;

            // The last launcher may be its container's first process, whose exit would kill us.
            let is_needed = self.launchers.any_is_staying();
            let has_flushed = || self.lobby.is_empty() && self.relay.is_drained();
            if !is_needed && !self.launchers_are_waiting && self.ranks.is_empty() && has_flushed() {
                return Ok(());
            }
            if self.launchers.any_is_leaving()
                && (is_needed || (has_flushed() && self.ranks.have_settled()))
            {
                self.launchers.see_off();
            }
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if self.ranks.has_work() || self.link.is_readable {
            return Some(Duration::ZERO);
        }
        let deadlines = self.lobby.deadline().into_iter().chain(self.ranks.deadline());
        let waits = deadlines.map(|at| at.saturating_duration_since(Instant::now()));
        waits.chain(self.launchers_are_waiting.then_some(ACCEPT_PAUSE)).min()
    }

    fn admit(&mut self, now: Instant) {
        let registry = self.poll.registry();
        if self.launchers_are_waiting {
            self.launchers_are_waiting = self.launchers.accept(self.lobby.address, registry);
        }
        for (socket, rank) in self.lobby.poll(now, &mut self.ranks.notices) {
            self.ranks.admit(socket, rank, &mut self.relay, registry);
        }
    }

    fn exchange(&mut self) -> io::Result<()> {
        if self.link.is_readable {
            self.link.receive(&mut self.relay, &mut self.ranks)?;
            self.ranks.note_progress(&mut self.relay);
        }
        self.ranks.take_turns(&mut self.relay);
        match self.link.send(&mut self.relay) {
            Ok(false) => {}
            Ok(true) => self.ranks.note_progress(&mut self.relay),
            Err(error) => {
                // The server may have said why before it closed.
                self.link.is_readable = true;
                return self.link.receive(&mut self.relay, &mut self.ranks).and(Err(error));
            }
        }
        Ok(())
    }
}
