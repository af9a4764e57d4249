//! Plays ranks over real connections: each rank a task, and the tasks dealt out to threads.

mod connection;
mod kill;
mod load;
mod node;
mod task;
mod timings;
mod worker;

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::sync::watch;

pub use self::kill::Kill;
use self::load::Dialer;
pub use self::load::{LiveJob, Load, Store};
pub use self::timings::Timings;
use self::worker::{Command, Event, Worker};
use crate::driver::{Driver, IoChoice};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

pub fn choose_driver(io: IoChoice) -> Result<Driver> {
    if io == IoChoice::Epoll {
        return Ok(Driver::Epoll);
    }
    match worker::uring_runtime(1) {
        Ok(_) => Ok(Driver::Uring),
        Err(refusal) if io == IoChoice::Auto => {
            eprintln!("bench: io_uring is refused ({refusal}); the ranks use epoll");
            Ok(Driver::Epoll)
        }
        Err(refusal) => Err(refusal).context("io_uring is refused; try --io epoll"),
    }
}

/// A run went past its deadline. The text says where it stood.
#[derive(Debug)]
pub struct TimedOut(pub String);

impl fmt::Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out {}; --timeout allows more time", self.0)
    }
}

impl std::error::Error for TimedOut {}

pub struct Played {
    pub timings: Timings,
    /// For what share of the time to ready the busiest thread ran, or waited for a core.
    pub busy_share: f64,
}

/// What a storm tells its caller, who may end it with an error.
pub enum News {
    /// Now and then: from 0 to 1, which is when all are ready.
    Progress(f64),
    /// The server is to be killed now. A rank is held back until the sender is dropped, so the
    /// storm cannot end first.
    KillIsDue(mpsc::Sender<()>),
}

/// Threads that stand ready to play a load. Dropping it closes every connection.
pub struct Storm {
    load: Arc<Load>,
    commands: watch::Sender<Command>,
    events: mpsc::Receiver<Result<Event>>,
    threads: Vec<JoinHandle<()>>,
}

impl Storm {
    pub fn prepare(load: Load, driver: Driver, threads: usize) -> Result<Self> {
        let (tell, events) = mpsc::channel();
        let commands = watch::Sender::new(Command::Prepare);
        let mut storm = Self { load: Arc::new(load), commands, events, threads: Vec::new() };
        let load = storm.load.clone();
        for first in 0..threads.min(load.dialer_count()) {
            let dialers =
                (first..load.dialer_count()).step_by(threads).map(|it| load.dialer(it)).collect();
            let (commands, events) = (storm.commands.subscribe(), tell.clone());
            let worker = Worker { load: load.clone(), dialers, commands, events };
            let thread = std::thread::Builder::new().name("ranks".into());
            storm.threads.push(thread.spawn(move || worker.run(driver))?);
        }
        drop(tell);
        storm.threads.iter().try_for_each(|_| storm.events.recv()?.map(drop))?;
        Ok(storm)
    }

    /// Returns once every rank is done, and fails as soon as one does.
    pub fn play(
        &self,
        deadline: Instant,
        mut watch: impl FnMut(News) -> Result<()>,
    ) -> Result<Played> {
        let (mut sum, mut busiest) = (Timings::new(&self.load.phases()), Duration::ZERO);
        let (mut playing, mut has_given_up) = (self.threads.len(), false);
        self.commands.send_replace(Command::Play { start: Instant::now() });
        while playing > 0 {
            match self.events.recv_timeout(WATCH_INTERVAL) {
                Ok(event) => match event? {
                    Event::Played { timings, busy } => {
                        sum.add(&timings);
                        (busiest, playing) = (busiest.max(busy), playing - 1);
                    }
                    Event::KillIsDue(held) => watch(News::KillIsDue(held))?,
                    Event::Prepared | Event::Left => {}
                },
                Err(RecvTimeoutError::Timeout) if Instant::now() >= deadline => {
                    self.commands.send_replace(Command::GiveUp);
                    has_given_up = true;
                }
                Err(RecvTimeoutError::Timeout) => watch(News::Progress(self.load.progress()))?,
                Err(RecvTimeoutError::Disconnected) => bail!("the ranks' threads have gone"),
            }
        }
        // The nodes' own phases come first in time.
        sum.phases.rotate_left(self.load.first_launch_phase().map_or(0, usize::from));
        if has_given_up {
            bail!(TimedOut(format!("with {}", sum.describe(self.load.rank_count() as u32))));
        }
        let busy_share = busiest.div_duration_f64(sum.last_ready_at).min(1.0);
        Ok(Played { timings: sum, busy_share })
    }

    /// Closes every connection, and fails if one had been sent anything more.
    pub fn leave(&self, deadline: Instant) -> Result<()> {
        self.commands.send_replace(Command::Leave);
        self.threads.iter().try_for_each(|_| {
            match self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Timeout) => bail!(TimedOut("as the ranks left".into())),
                event => event?.map(drop),
            }
        })
    }
}

impl Drop for Storm {
    fn drop(&mut self) {
        self.commands.send_replace(Command::GiveUp);
        // This lets go a thread that is holding a rank back.
        self.events = mpsc::channel().1;
        // A thread that panicked has said so.
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
