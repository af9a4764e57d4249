//! One simulated node: its ranks talk to the real relay core in memory, and the core talks to the
//! server over one real connection.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use muster_relay::{ClientId, Clients, Relay, read_welcome};
use muster_wire::relay::{Hello, VERSION};

use super::Seat;
use super::link::{Link, dial};
use super::task::{Backoff, Crew, HANDSHAKE, unless_closed};
use super::timings::Stopwatch;
use crate::script::{Action, Rank, Request, Signal, TICK};

/// How soon a full socket is tried again. Reading goes on meanwhile, or both ends could block.
const FULL_SOCKET_PAUSE: Duration = Duration::from_millis(1);

struct Player<'a> {
    rank: Rank<'a>,
    stopwatch: Stopwatch,
    last_tick: Duration,
    /// A request that the relay has not taken yet.
    unserved: Vec<u8>,
}

/// A node's ranks, by their ids in the relay.
struct Players<'a> {
    players: Vec<Player<'a>>,
    runnable: VecDeque<ClientId>,
    failure: Option<(ClientId, Error)>,
}

impl Clients for Players<'_> {
    fn send(&mut self, to: &[ClientId], bytes: &[u8]) {
        for &id in to {
            match self.players[id].rank.feed(bytes) {
                Ok(()) if self.players[id].rank.is_waiting() => {}
                Ok(()) => self.runnable.push_back(id),
                Err(error) => _ = self.failure.get_or_insert((id, error)),
            }
        }
    }

    fn refuse(&mut self, client: ClientId, cause: &str) {
        self.failure.get_or_insert((client, anyhow!("the store refused it: {cause}")));
    }
}

struct Node<'a> {
    crew: &'a Crew,
    relay: Relay,
    players: Players<'a>,
    /// When each sleeping rank is due, and the phase that it enters then, if any.
    asleep: BinaryHeap<Reverse<(Duration, ClientId, Option<u8>)>>,
    playing: usize,
}

/// Plays a node's ranks to their end, and returns its link. `L` must be able to drop a receive.
pub async fn play<L: Link>(crew: &Crew, seat: Seat) -> Result<L> {
    let script = &crew.load.jobs[seat.job].script;
    crew.reach(seat.arrival).await;
    let (mut link, mut relay) = open::<L>(crew, seat).await?;
    let (mut players, mut asleep) = (Vec::with_capacity(seat.ranks as usize), BinaryHeap::new());
    for local in 0..seat.ranks {
        let id = relay.connect(Some(seat.rank + local)).context("too many ranks for one relay")?;
        let (rank, stopwatch) = (Rank::new(script, seat.rank + local), Stopwatch::default());
        players.push(Player { rank, stopwatch, last_tick: Duration::ZERO, unserved: Vec::new() });
        asleep.push(Reverse((crew.load.arrival(seat, local), id, Some(HANDSHAKE))));
    }
    let playing = players.len();
    let players = Players { players, runnable: VecDeque::new(), failure: None };
    let mut node = Node { crew, relay, players, asleep, playing };
    let outcome = node.run(&mut link).await;
    match node.players.failure {
        Some((id, error)) => Err(error.context(format!("rank {} failed", seat.rank + id as u32))),
        None => outcome.map(|()| link),
    }
}

async fn open<L: Link>(crew: &Crew, seat: Seat) -> Result<(L, Relay)> {
    let (host, mut hello) = (format!("node{}", seat.rank), Vec::new());
    Hello { version: VERSION, credential: b"", host: host.as_bytes() }.encode(&mut hello);
    let mut backoff = Backoff::default();
    loop {
        let mut link: L = dial(crew.load.jobs[seat.job].address, seat.source)?;
        let greet = async {
            link.send_rest(&hello[link.send_now(&hello)?..]).await?;
            let mut answer = Vec::new();
            loop {
                answer.extend(unless_closed(link.receive_some().await?)?);
                if let Some((welcome, _)) = read_welcome(&answer)? {
                    return anyhow::Ok(Relay::new(welcome));
                }
            }
        };
        match greet.await {
            Err(error) if error.is::<io::Error>() => backoff.wait(crew).await,
            relay => return Ok((link, relay?)),
        }
    }
}

impl Node<'_> {
    async fn run(&mut self, link: &mut impl Link) -> Result<()> {
        let (mut unsent, mut unread) = (Vec::new(), Vec::new());
        loop {
            // One reading of the clock serves all the node's ranks.
            let now = self.crew.start.elapsed();
            self.wake_sleepers(now);
            self.run_ranks(now)?;
            while self.relay.poll_batch(&mut unsent) {
                self.run_ranks(now)?;
            }
            if !unsent.is_empty() {
                unsent.drain(..link.send_now(&unsent)?);
            }
            if self.players.failure.is_some() || (self.playing == 0 && self.relay.is_drained()) {
                return Ok(());
            }

            let next_due = self.asleep.peek().map(|Reverse((due, ..))| *due);
            let alarm = next_due
                .into_iter()
                .chain((!unsent.is_empty()).then_some(now + FULL_SOCKET_PAUSE))
                .min();
            let received = match alarm {
                Some(at) => {
                    tokio::time::timeout_at((self.crew.start + at).into(), link.receive_some())
                        .await
                        .ok()
                }
                None => Some(link.receive_some().await),
            };
            if let Some(bytes) = received {
                self.hear(unless_closed(bytes?)?, &mut unread)?;
                let mut conduit = self.crew.conduit.borrow_mut();
                while !self.relay.is_drained()
                    && let Some(bytes) = link.receive_now(&mut conduit)?
                {
                    self.hear(unless_closed(bytes)?, &mut unread)?;
                }
            }
        }
    }

    fn hear(&mut self, bytes: &[u8], unread: &mut Vec<u8>) -> Result<()> {
        unread.extend_from_slice(bytes);
        unread.drain(..self.relay.handle_link(unread, &mut self.players)?);
        unread.shrink_to_fit();
        Ok(())
    }

    fn wake_sleepers(&mut self, now: Duration) {
        while let Some(&Reverse((due, id, phase))) = self.asleep.peek().filter(|it| it.0.0 <= now) {
            self.asleep.pop();
            // From when it was due, as a rank with a connection of its own is measured.
            let stopwatch = &mut self.players.players[id].stopwatch;
            phase
                .into_iter()
                .for_each(|it| self.crew.timings.borrow_mut().enter(stopwatch, it, due));
            self.players.runnable.push_back(id);
        }
    }

    fn run_ranks(&mut self, now: Duration) -> Result<()> {
        while let Some(id) = self.relay.poll_unblocked() {
            let request = std::mem::take(&mut self.players.players[id].unserved);
            if !request.is_empty() {
                self.offer(id, &request)?;
            }
        }
        while let Some(id) = self.players.runnable.pop_front() {
            self.step(id, now)?;
        }
        Ok(())
    }

    fn step(&mut self, id: ClientId, now: Duration) -> Result<()> {
        let (crew, player) = (self.crew, &mut self.players.players[id]);
        let mut scratch = crew.scratch.borrow_mut();
        let sleep = match player.rank.next(&mut scratch)? {
            Action::Send(Request::Shared(request)) => return self.offer(id, request),
            Action::Send(Request::InScratch) => return self.offer(id, scratch.request()),
            Action::Signal(Signal::Enter(phase)) => {
                crew.note_phase(&mut player.stopwatch, phase, now);
                None
            }
            Action::Signal(Signal::Ready) => {
                player.last_tick = now;
                crew.note_ready(&mut player.stopwatch, now);
                None
            }
            Action::Signal(Signal::Sleep(pause)) => Some((now + pause, id, None)),
            Action::Signal(Signal::Tick(phase)) => {
                crew.timings.borrow_mut().leave(&mut player.stopwatch, now);
                player.last_tick += TICK;
                Some((player.last_tick, id, Some(phase)))
            }
            Action::Done => {
                crew.timings.borrow_mut().leave(&mut player.stopwatch, now);
                self.playing -= 1;
                return Ok(());
            }
        };
        match sleep {
            Some(sleep) => self.asleep.push(Reverse(sleep)),
            None => self.players.runnable.push_front(id),
        }
        Ok(())
    }

    fn offer(&mut self, id: ClientId, request: &[u8]) -> Result<()> {
        // Asked first, since the relay answers a handshake before it returns.
        let has_reply = self.players.players[id].rank.is_waiting();
        let taken = self.relay.handle_requests(id, request, &mut self.players)?;
        if taken < request.len() {
            self.players.players[id].unserved = request[taken..].to_vec();
        } else if !has_reply {
            self.players.runnable.push_front(id);
        }
        Ok(())
    }
}
