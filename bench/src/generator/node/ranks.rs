//! A simulated node's ranks, which talk to its relay's core in memory.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use muster_relay::{ClientId, Clients, Relay};

use crate::generator::Dialer;
use crate::generator::task::{HANDSHAKE, ThreadState};
use crate::generator::timings::Stopwatch;
use crate::script::{Action, Rank, Request, Signal, TICK};

struct LocalRank<'a> {
    rank: Rank<'a>,
    stopwatch: Stopwatch,
    last_tick: Duration,
    /// When it last ran or woke, from which time it has been waiting for the store.
    last_ran: Duration,
    /// A request that the relay has not taken yet.
    unserved: Vec<u8>,
}

pub struct LocalRanks<'a> {
    thread: &'a ThreadState,
    dialer: Dialer,
    /// By their ids in the relay.
    by_id: Vec<LocalRank<'a>>,
    runnable: VecDeque<ClientId>,
    /// When each sleeping rank is due, and the phase that it enters then, if any.
    asleep: BinaryHeap<Reverse<(Duration, ClientId, Option<u8>)>>,
    playing: usize,
    failure: Option<(ClientId, Error)>,
}

impl Clients for LocalRanks<'_> {
    fn send(&mut self, to: &[ClientId], bytes: &[u8]) {
        for &id in to {
            match self.by_id[id].rank.feed(bytes) {
                Ok(()) if self.by_id[id].rank.is_waiting() => {}
                Ok(()) => self.runnable.push_back(id),
                Err(error) => _ = self.failure.get_or_insert((id, error)),
            }
        }
    }

    fn refuse(&mut self, client: ClientId, cause: &str) {
        self.failure.get_or_insert((client, anyhow!("the store refused it: {cause}")));
    }
}

impl<'a> LocalRanks<'a> {
    /// It has none until [`LocalRanks::start`].
    pub fn new(thread: &'a ThreadState, dialer: Dialer) -> Self {
        let (by_id, runnable, asleep, playing, failure) = Default::default();
        Self { thread, dialer, by_id, runnable, asleep, playing, failure }
    }

    /// No rank is taken to have been due before `earliest`.
    pub fn start(&mut self, relay: &mut Relay, earliest: Duration) -> Result<()> {
        let (load, dialer) = (&*self.thread.load, self.dialer);
        self.by_id.reserve_exact(dialer.ranks as usize);
        for local in 0..dialer.ranks {
            let id =
                relay.connect(Some(dialer.rank + local)).context("too many ranks for one relay")?;
            let rank = Rank::new(&load.jobs[dialer.job].script, dialer.rank + local);
            let (stopwatch, last_tick, last_ran, unserved) = Default::default();
            self.by_id.push(LocalRank { rank, stopwatch, last_tick, last_ran, unserved });
            let due = load.arrival(dialer, local).max(earliest);
            self.asleep.push(Reverse((due, id, Some(HANDSHAKE))));
        }
        self.playing = self.by_id.len();
        Ok(())
    }

    pub fn are_done(&self) -> bool {
        self.playing == 0
    }

    pub fn disconnect(&self, relay: &mut Relay) {
        (0..self.by_id.len()).for_each(|id| relay.disconnect(id));
    }

    /// Fails if one has had a wrong reply.
    pub fn check(&mut self) -> Result<()> {
        let Some((id, error)) = self.failure.take() else { return Ok(()) };
        Err(error.context(format!("rank {} failed", self.dialer.rank + id as u32)))
    }

    /// When the next sleeper is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.asleep.peek().map(|Reverse((due, ..))| *due)
    }

    /// Takes each as far as it can go without the server.
    pub fn run(&mut self, relay: &mut Relay, now: Duration) -> Result<()> {
        self.wake_sleepers(now);
        while let Some(id) = relay.poll_unblocked() {
            let request = std::mem::take(&mut self.by_id[id].unserved);
            if !request.is_empty() {
                self.offer(relay, id, &request)?;
            }
        }
        while let Some(id) = self.runnable.pop_front() {
            self.step(relay, id, now)?;
        }
        Ok(())
    }

    fn wake_sleepers(&mut self, now: Duration) {
        while let Some(&Reverse((due, id, phase))) = self.asleep.peek().filter(|it| it.0.0 <= now) {
            self.asleep.pop();
            // From when it was due, as a rank with a connection of its own is measured.
            let LocalRank { stopwatch, last_ran, .. } = &mut self.by_id[id];
            phase
                .into_iter()
                .for_each(|it| self.thread.timings.borrow_mut().enter(stopwatch, it, due));
            *last_ran = due;
            self.runnable.push_back(id);
        }
    }

    fn step(&mut self, relay: &mut Relay, id: ClientId, now: Duration) -> Result<()> {
        let (thread, local) = (self.thread, &mut self.by_id[id]);
        if let Some(kill) = &thread.load.kill {
            let asked = std::mem::replace(&mut local.last_ran, now);
            kill.note_answer(thread.start + asked, thread.start + now);
        }
        let mut scratch = thread.scratch.borrow_mut();
        let sleep = match local.rank.next(&mut scratch)? {
            Action::Send(Request::Shared(request)) => return self.offer(relay, id, request),
            Action::Send(Request::InScratch) => return self.offer(relay, id, scratch.request()),
            Action::Signal(Signal::Enter(phase)) => {
                thread.note_phase(&mut local.stopwatch, phase, now);
                None
            }
            Action::Signal(Signal::Ready) => {
                local.last_tick = now;
                thread.note_ready(&mut local.stopwatch, now);
                None
            }
            Action::Signal(Signal::Sleep(pause)) => Some((now + pause, id, None)),
            Action::Signal(Signal::Tick(phase)) => {
                thread.timings.borrow_mut().leave(&mut local.stopwatch, now);
                local.last_tick += TICK;
                Some((local.last_tick, id, Some(phase)))
            }
            Action::Done => {
                thread.timings.borrow_mut().leave(&mut local.stopwatch, now);
                self.playing -= 1;
                return Ok(());
            }
        };
        match sleep {
            Some(sleep) => self.asleep.push(Reverse(sleep)),
            None => self.runnable.push_front(id),
        }
        Ok(())
    }

    fn offer(&mut self, relay: &mut Relay, id: ClientId, request: &[u8]) -> Result<()> {
        // Asked first, since the relay answers a handshake before it returns.
        let has_reply = self.by_id[id].rank.is_waiting();
        let taken = relay.handle_requests(id, request, self)?;
        if taken < request.len() {
            self.by_id[id].unserved = request[taken..].to_vec();
        } else if !has_reply {
            self.runnable.push_front(id);
        }
        Ok(())
    }
}
