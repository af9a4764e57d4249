//! One thread of the generator, with a runtime of its own and a share of the ranks.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::{JoinSet, LocalSet};

use super::connection::{Epoll, Uring};
use super::node::{LeasedLink, PlainLink};
use super::task::ThreadState;
use super::timings::Timings;
use super::{Dialer, Load, node};
use crate::driver::Driver;
use crate::host::ThreadTime;

/// tokio-uring submits when this many operations are queued, or when it has nothing else to do.
const SUBMISSION_ENTRIES: u32 = 256;
/// How many of a thread's nodes lease or dial at once. Each takes a thread for that time.
const LEASES_AT_ONCE_MAX: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Prepare,
    Play {
        start: Instant,
    },
    /// Check that every connection is silent, and close them all.
    Leave,
    GiveUp,
}

pub enum Event {
    Prepared,
    /// Every rank is done, or the thread has given up. `busy` is the time that it ran or wanted to,
    /// until its ranks were ready.
    Played {
        timings: Timings,
        busy: Duration,
    },
    /// The thread stands still until the sender is dropped.
    KillIsDue(mpsc::Sender<()>),
    Left,
}

/// Plays a rank or a node until the storm is over, and returns its connection.
trait Play<C>: AsyncFn(&ThreadState, Dialer) -> Result<C> + Copy + 'static {}

impl<C, F: AsyncFn(&ThreadState, Dialer) -> Result<C> + Copy + 'static> Play<C> for F {}

pub struct Worker {
    pub load: Arc<Load>,
    pub dialers: Vec<Dialer>,
    pub commands: watch::Receiver<Command>,
    pub events: mpsc::Sender<Result<Event>>,
}

impl Worker {
    /// Simulated nodes are on epoll, whatever the `driver`.
    pub fn run(mut self, driver: Driver) {
        let outcome = match (self.load.ranks_per_node, driver) {
            (Some(_), _) if self.load.is_launch() => self.on_epoll(node::play::<LeasedLink>),
            (Some(_), _) => self.on_epoll(node::play::<PlainLink>),
            (None, Driver::Epoll) => self.on_epoll(ThreadState::play::<Epoll>),
            (None, Driver::Uring) => uring_runtime(self.dialers.len() as u32)
                .map(|runtime| runtime.block_on(self.work(ThreadState::play::<Uring>))),
        };
        self.send_event(
            outcome.context("cannot start a thread's runtime").flatten().map(|()| Event::Left),
        );
    }

    fn on_epoll<C: 'static>(&mut self, play: impl Play<C>) -> std::io::Result<Result<()>> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(LEASES_AT_ONCE_MAX).build()?;
        let outcome = LocalSet::new().block_on(&runtime, self.work(play));
        // After a failure, a node may go on asking for its lease for a minute.
        runtime.shutdown_background();
        Ok(outcome)
    }

    async fn work<C: 'static>(&mut self, play: impl Play<C>) -> Result<()> {
        self.send_event(Ok(Event::Prepared));
        let Command::Play { start } = self.command(|command| *command != Command::Prepare).await
        else {
            return Ok(());
        };
        let time_at_start = ThreadTime::now();
        let (load, events) = (self.load.clone(), self.events.clone());
        let thread = Rc::new(ThreadState::new(load, &self.dialers, start, events));
        let mut tasks = JoinSet::new();
        for &dialer in &self.dialers {
            let thread = thread.clone();
            tasks.spawn_local(async move {
                play(&thread, dialer).await.with_context(|| thread.load.blame(dialer))
            });
        }

        let give_up = |command: &Command| *command == Command::GiveUp;
        tokio::select! {
            () = thread.until_all_done() => {}
            // Before the storm is over, a task ends only by failing.
            Some(ended) = tasks.join_next() => drop(ended??),
            _ = self.command(give_up) => {}
        }
        let timings = thread.timings.replace(Timings::new(&[]));
        let busy = thread.time_at_ready.get().map(|time| time.busy_since(time_at_start));
        self.send_event(Ok(Event::Played { timings, busy: busy.unwrap_or_default() }));

        if thread.are_all_done()
            && self.command(|command| matches!(command, Command::Leave | Command::GiveUp)).await
                == Command::Leave
        {
            thread.note_over();
            // All are checked first and closed together, as when a job's processes exit.
            let mut connections = Vec::with_capacity(self.dialers.len());
            let all_checked = async {
                while let Some(ended) = tasks.join_next().await {
                    connections.push(ended??);
                }
                anyhow::Ok(())
            };
            tokio::select! {
                outcome = all_checked => outcome?,
                _ = self.command(give_up) => {}
            }
        }
        Ok(())
    }

    async fn command(&mut self, is_wanted: impl FnMut(&Command) -> bool) -> Command {
        self.commands.wait_for(is_wanted).await.map_or(Command::GiveUp, |command| *command)
    }

    fn send_event(&self, event: Result<Event>) {
        // Nobody listens once another thread has failed.
        self.events.send(event).ok();
    }
}

pub fn uring_runtime(ranks: u32) -> std::io::Result<tokio_uring::Runtime> {
    let mut ring = tokio_uring::uring_builder();
    // A barrier completes an operation of every rank at once.
    ring.setup_cqsize(ranks.max(2 * SUBMISSION_ENTRIES)).setup_clamp();
    let start = |ring: &_| {
        tokio_uring::Runtime::new(
            tokio_uring::builder().entries(SUBMISSION_ENTRIES).uring_builder(ring),
        )
    };
    // Otherwise a server on this host pays for an interrupt with each reply. It needs Linux 5.19.
    start(ring.clone().setup_coop_taskrun()).or_else(|_| start(&ring))
}
