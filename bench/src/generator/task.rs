//! The async task that carries one rank's bytes and keeps its time.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::SetOnce;

use super::connection::{Connection, dial};
use super::timings::{Stopwatch, Timings};
use super::worker::Event;
use super::{Dialer, Load};
use crate::host::ThreadTime;
use crate::script::{Action, Rank, Request, Scratch, Signal, TICK};

/// Large replies pass through this much memory a thread, which stays in its cache.
const READ_BUFFER_BYTES: usize = 128 << 10;
const RETRY_PAUSE_FIRST: Duration = Duration::from_millis(10);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(2);
/// How late tokio's timers may be on an idle thread. No server is blamed for that.
const TIMER_SLACK: Duration = Duration::from_millis(2);
pub const HANDSHAKE: u8 = 0;

/// What the ranks of one thread share.
pub struct ThreadState {
    pub load: Arc<Load>,
    ranks: u32,
    pub start: Instant,
    pub scratch: RefCell<Scratch>,
    pub read_buffer: RefCell<Vec<u8>>,
    pub timings: RefCell<Timings>,
    /// The thread's clocks when the last of its ranks became ready.
    pub time_at_ready: Cell<Option<ThreadTime>>,
    dialers_playing: Cell<usize>,
    all_done: SetOnce<()>,
    over: SetOnce<()>,
    events: mpsc::Sender<Result<Event>>,
}

impl ThreadState {
    pub fn new(
        load: Arc<Load>,
        dialers: &[Dialer],
        start: Instant,
        events: mpsc::Sender<Result<Event>>,
    ) -> Self {
        Self {
            timings: Timings::new(&load.phases()).into(),
            load,
            ranks: dialers.iter().map(|it| it.ranks).sum(),
            start,
            scratch: RefCell::default(),
            read_buffer: vec![0; READ_BUFFER_BYTES].into(),
            time_at_ready: Cell::new(None),
            dialers_playing: Cell::new(dialers.len()),
            all_done: SetOnce::new(),
            over: SetOnce::new(),
            events,
        }
    }

    /// Plays a rank, and returns its connection once the storm is over.
    pub async fn play<C: Connection>(&self, dialer: Dialer) -> Result<C> {
        let connection = self.play_script::<C>(dialer).await?;
        self.note_done();
        // As in a real job, a rank that is done keeps its connection.
        self.until_over().await;
        ensure_silent(&connection).map(|()| connection)
    }

    async fn play_script<C: Connection>(&self, dialer: Dialer) -> Result<C> {
        let job = &self.load.jobs[dialer.job];
        let mut stopwatch = Stopwatch::default();
        let arrival = self.reach(dialer.arrival).await;
        self.timings.borrow_mut().enter(&mut stopwatch, HANDSHAKE, arrival);

        let mut backoff = Backoff::default();
        loop {
            let mut connection = dial(self.load.address(dialer)?, dialer.source, false)?;
            match self
                .follow(Rank::new(&job.script, dialer.rank), &mut connection, &mut stopwatch)
                .await
            {
                // As PyTorch does, and only until the handshake is over.
                Err(error) if error.is::<io::Error>() && stopwatch.phase() == Some(HANDSHAKE) => {}
                outcome => return outcome.map(|()| connection),
            }
            drop(connection);
            backoff.wait(self).await;
        }
    }

    async fn follow(
        &self,
        mut rank: Rank<'_>,
        connection: &mut impl Connection,
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        let mut last_tick = Duration::ZERO;
        loop {
            let action = rank.next(&mut self.scratch.borrow_mut())?;
            match action {
                Action::Send(request) => {
                    self.send(request, connection).await?;
                    self.receive(&mut rank, connection).await?;
                }
                Action::Signal(Signal::Enter(phase)) => {
                    self.note_phase(stopwatch, phase, self.start.elapsed());
                }
                Action::Signal(Signal::Ready) => {
                    last_tick = self.start.elapsed();
                    self.note_ready(stopwatch, last_tick);
                }
                Action::Signal(Signal::Sleep(pause)) => tokio::time::sleep(pause).await,
                Action::Signal(Signal::Tick(phase)) => {
                    self.timings.borrow_mut().leave(stopwatch, self.start.elapsed());
                    last_tick += TICK;
                    let due = self.reach(last_tick).await;
                    self.timings.borrow_mut().enter(stopwatch, phase, due);
                }
                Action::Done => {
                    self.timings.borrow_mut().leave(stopwatch, self.start.elapsed());
                    return Ok(());
                }
            }
        }
    }

    /// Sleeps until `due`, and returns the time from which to measure. A rank that is late, because
    /// the server or its own thread held it up, is still measured from when it was due.
    pub async fn reach(&self, due: Duration) -> Duration {
        if self.start.elapsed() >= due {
            return due;
        }
        tokio::time::sleep_until((self.start + due).into()).await;
        self.start.elapsed().min(due + TIMER_SLACK)
    }

    pub fn note_phase(&self, stopwatch: &mut Stopwatch, phase: u8, now: Duration) {
        self.timings.borrow_mut().enter(stopwatch, phase, now);
        self.load.phases_ended.fetch_add(1, Relaxed);
        if let Some(kill) = &self.load.kill
            && self.load.is_last_before_ready(phase)
            && kill.is_due(self.load.rank_count())
        {
            let (held, released) = mpsc::channel();
            // Each fails once the other end has gone, which is all that we wait for.
            self.events.send(Ok(Event::KillIsDue(held))).ok();
            released.recv().ok();
        }
    }

    /// A rank, or all the ranks of a node, have come to the end of the script.
    pub fn note_done(&self) {
        if self.dialers_playing.replace(self.dialers_playing.get() - 1) == 1 {
            self.all_done.set(()).expect("only one is the last");
        }
    }

    pub fn are_all_done(&self) -> bool {
        self.all_done.initialized()
    }

    pub async fn until_all_done(&self) {
        self.all_done.wait().await;
    }

    /// The ranks of every thread and slice are done.
    pub fn note_over(&self) {
        self.over.set(()).expect("a storm ends once");
    }

    pub fn is_over(&self) -> bool {
        self.over.initialized()
    }

    pub async fn until_over(&self) {
        self.over.wait().await;
    }

    pub fn note_ready(&self, stopwatch: &mut Stopwatch, now: Duration) {
        let mut timings = self.timings.borrow_mut();
        timings.ready(stopwatch, now);
        self.load.phases_ended.fetch_add(1, Relaxed);
        if timings.ranks_ready == self.ranks {
            self.time_at_ready.set(Some(ThreadTime::now()));
        }
    }

    async fn send(&self, request: Request<'_>, connection: &mut impl Connection) -> io::Result<()> {
        match request {
            Request::Shared(bytes) => {
                connection.send_rest(&bytes[connection.send_now(bytes)?..]).await
            }
            Request::InScratch => {
                // Other ranks will use the scratch while this one waits for room.
                let rest = {
                    let scratch = self.scratch.borrow();
                    scratch.request()[connection.send_now(scratch.request())?..].to_vec()
                };
                connection.send_rest(&rest).await
            }
        }
    }

    async fn receive(&self, rank: &mut Rank<'_>, connection: &mut impl Connection) -> Result<()> {
        while rank.is_waiting() {
            rank.feed(unless_closed(connection.receive_some().await?)?)?;
            let mut read_buffer = self.read_buffer.borrow_mut();
            while rank.is_waiting()
                && let Some(bytes) = connection.receive_now(&mut read_buffer)?
            {
                rank.feed(unless_closed(bytes)?)?;
            }
        }
        Ok(())
    }
}

/// The pauses between tries to connect.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub async fn wait(&mut self, thread: &ThreadState) {
        thread.timings.borrow_mut().connect_retries += 1;
        self.0 = (2 * self.0).clamp(RETRY_PAUSE_FIRST, RETRY_PAUSE_MAX);
        tokio::time::sleep(self.0.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

/// For a rank whose script is over.
fn ensure_silent(connection: &impl Connection) -> Result<()> {
    match connection.receive_now(&mut [0])?.map(unless_closed).transpose()? {
        Some(_) => bail!("the store sent bytes that answer no request, or ended a wait too soon"),
        None => Ok(()),
    }
}

pub fn unless_closed(bytes: &[u8]) -> io::Result<&[u8]> {
    if bytes.is_empty() {
        Err(io::Error::other("the store closed the connection"))
    } else {
        Ok(bytes)
    }
}
