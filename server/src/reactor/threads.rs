//! The reactor threads, from the outside.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::driver::Driver;
use super::handle::Message;
use super::health::{ANSWER_TIMEOUT, HealthError};
use super::linux::{self, Epoll, Linux, Uring};
use super::mail::Command;
use super::platform::Platform;
use super::shared::Shared;
use super::{JOB_STEPS, PausedReactors, Reactor, Stats};
use crate::accounts::{OverQuota, Resource};
use crate::jobs::{Job, JobId, Runtime};
use crate::journal::Waiter;
use crate::settings::Settings;
use crate::store::Wakes;

/// The receive buffers of all rings together take this fraction of `memory_max` at most.
const RINGS_DIVISOR: u64 = 32;
/// By then a reactor has closed tens of thousands of connections, which is room enough.
const SHED_TIMEOUT: Duration = Duration::from_secs(1);
const SHED_POLL: Duration = Duration::from_millis(5);
/// The kernel closes a killed process's rings, and so their listeners, only after it has exited.
/// This counts from the start, for all ports together.
const OLD_PORTS_PATIENCE: Duration = Duration::from_secs(2);
const OLD_PORTS_POLL: Duration = Duration::from_millis(2);

labels! {
    pub enum DriverKind {
        Uring => "uring",
        Epoll => "epoll",
    }
}

/// Finds out whether io_uring works here by making a ring with every feature that we use.
pub fn probe_io_uring() -> io::Result<()> {
    Uring::new(&Linux::new_doorbell()?, 0).map(drop)
}

pub struct Reactors {
    shared: Arc<Shared<Linux>>,
    kind: DriverKind,
    keepalive: Duration,
    started: Instant,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// By reactor, a request for a report that went unanswered. No other is sent until it has been,
    /// so that a wedged reactor's mailbox does not fill with them.
    unanswered: Mutex<Vec<Option<Receiver<Stats>>>>,
}

/// A reactor with no operation under way. It resumes when this is dropped.
pub struct Quiesced {
    _resume: Sender<()>,
}

#[derive(Clone)]
pub struct Health(Arc<Shared<Linux>>);

impl Health {
    /// One check asks and a later one judges, so somebody must check regularly.
    pub fn check(&self) -> Result<(), HealthError> {
        self.0.check_health()
    }
}

impl Reactors {
    /// Returns once every reactor has its driver.
    pub fn start(settings: &Settings, kind: DriverKind) -> io::Result<Self> {
        let reactors = Self {
            shared: Shared::new(Linux::default(), settings.reactors, settings.spread_after)?,
            kind,
            keepalive: settings.keepalive,
            started: Instant::now(),
            threads: Mutex::default(),
            unanswered: Mutex::new((0..settings.reactors).map(|_| None).collect()),
        };
        let ring_bytes = settings.memory_max / RINGS_DIVISOR / settings.reactors as u64;
        for index in 0..settings.reactors {
            let (shared, limits) = (reactors.shared.clone(), settings.limits.into());
            let (started, outcome) = mpsc::channel();
            let thread =
                thread::Builder::new().name(format!("reactor-{index}")).spawn(move || {
                    let reactor = Reactor::new(index, shared.clone(), limits);
                    let doorbell = &shared.handles[index].doorbell;
                    match kind {
                        DriverKind::Uring => {
                            run(reactor, Uring::new(doorbell, ring_bytes), &started)
                        }
                        DriverKind::Epoll => run(reactor, Epoll::new(doorbell), &started),
                    }
                })?;
            reactors.threads.lock().push(thread);
            outcome.recv().map_err(io::Error::other)??;
        }
        Ok(reactors)
    }

    pub fn kind(&self) -> DriverKind {
        self.kind
    }

    pub fn health(&self) -> Health {
        Health(self.shared.clone())
    }

    /// Says that this server listens on `address`.
    pub fn never_dial(&self, address: SocketAddr) {
        self.shared.own_ports.insert(address);
    }

    /// Each reactor's counts, or `None` for one that is dead or wedged.
    pub fn reports(&self) -> Vec<Option<Stats>> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let mut unanswered = self.unanswered.lock();
        let is_well = |index: usize| self.shared.handles[index].heartbeat.is_well();
        for (index, answer) in unanswered.iter_mut().enumerate() {
            answer.take_if(|late| late.try_recv().is_ok());
            if answer.is_none() && is_well(index) {
                let (asker, receiver) = mpsc::channel();
                self.shared.handles[index].post([Message::Report(asker)]);
                *answer = Some(receiver);
            }
        }
        let collect = |(index, answer): (usize, &mut Option<Receiver<Stats>>)| {
            let report =
                answer.as_ref().filter(|_| is_well(index))?.recv_timeout(deadline - Instant::now());
            answer.take_if(|_| !matches!(report, Err(RecvTimeoutError::Timeout)));
            report.ok()
        };
        unanswered.iter_mut().enumerate().map(collect).collect()
    }

    /// Returns once the reactor has no operation under way, or `None` if it is dead or wedged.
    pub fn quiesce(&self, reactor: usize) -> Option<Quiesced> {
        let ((quiet, is_quiet), (_resume, resume)) = (mpsc::channel(), mpsc::channel());
        self.shared.handles[reactor].post([Message::Quiesce { quiet, resume }]);
        is_quiet.recv_timeout(ANSWER_TIMEOUT).ok().map(|()| Quiesced { _resume })
    }

    /// Stops every reactor and takes its state, for an upgrade.
    pub fn pause(&self) -> io::Result<PausedReactors> {
        // The others would be kept waiting for one that is known not to come.
        self.shared.check_health().map_err(io::Error::other)?;
        PausedReactors::gather(&self.shared, || {})
    }

    /// Closes every port and connection.
    pub fn stop(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        self.shared.handles.iter().for_each(|handle| handle.post([Message::Stop]));
        for (thread, handle) in threads.into_iter().zip(&self.shared.handles) {
            if handle.heartbeat.is_well() {
                thread.join().ok();
            }
        }
    }
}

#[cfg(feature = "test-support")]
impl Reactors {
    pub fn panic_in_serving(&self, peer: SocketAddr) {
        self.shared.platform.faulty_peers.add(peer);
    }

    pub fn kill(&self, reactor: usize) {
        self.shared.handles[reactor].post([Message::Panic]);
    }
}

impl Runtime for Reactors {
    type Listener = OwnedFd;

    fn protocol_states() -> crate::jobs::ProtocolStates {
        crate::dialect::protocol_states()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn bind(&self, address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
        linux::listen(address, self.keepalive)
    }

    fn bind_after_restart(&self, address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
        loop {
            match self.bind(address) {
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse
                        && self.started.elapsed() < OLD_PORTS_PATIENCE =>
                {
                    thread::sleep(OLD_PORTS_POLL);
                }
                bound => return bound,
            }
        }
    }

    fn serve(&self, job: Arc<Job>, listener: OwnedFd) {
        self.shared.open_port(job, listener);
    }

    /// Does not wait for a reactor that is wedged.
    fn close(&self, jobs: &[JobId]) {
        self.shared.end_jobs(jobs).recv_timeout(ANSWER_TIMEOUT).ok();
    }

    fn shed(&self, job: &Job, keeps: u64, cause: OverQuota) {
        self.shared.shed(job.spec.id, cause);
        let deadline = Instant::now() + SHED_TIMEOUT;
        while job.account.used(Resource::Connections) > keeps && Instant::now() < deadline {
            thread::sleep(SHED_POLL);
        }
    }

    fn synchronize(&self) {
        self.shared.synchronize().recv_timeout(ANSWER_TIMEOUT).ok();
    }

    fn await_standby(&self, has_confirmed: &dyn Fn() -> bool) {
        /// Far longer than a standby that is well takes. All tenants need the thread that waits.
        const STANDBY_PATIENCE: Duration = Duration::from_millis(20);
        let deadline = Instant::now() + STANDBY_PATIENCE;
        while !has_confirmed() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }

    fn wake(&self, wakes: Wakes, confirmed: Vec<Waiter>) {
        self.shared.wake(wakes, confirmed);
    }

    fn loads(&self) -> Vec<usize> {
        self.shared.loads()
    }
}

impl Drop for Reactors {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Runs until it is told to stop, or dies and takes with it the jobs that it was serving.
fn run(
    mut reactor: Reactor<Linux>,
    driver: io::Result<impl Driver<Linux>>,
    started: &Sender<io::Result<()>>,
) {
    let mut driver = match driver {
        Ok(driver) => driver,
        Err(error) => return drop(started.send(Err(error))),
    };
    started.send(Ok(())).ok();
    let cause = match catch_unwind(AssertUnwindSafe(|| take_turns(&mut reactor, &mut driver))) {
        Ok(Ok(())) => None,
        Ok(Err(error)) => Some(error.to_string()),
        Err(_) => Some("it panicked".into()),
    };
    reactor.shared.handles[reactor.index].mark_dead();
    if let Some(cause) = cause {
        tracing::error!(reactor = reactor.index, cause, "a reactor has died");
        reactor.jobs.iter().for_each(|local| reactor.shared.fail_job(&local.job));
    }
    // Its sockets close before its driver goes.
    drop(reactor);
}

fn take_turns(reactor: &mut Reactor<Linux>, driver: &mut impl Driver<Linux>) -> io::Result<()> {
    loop {
        for command in reactor.collect(driver)? {
            match command {
                Command::Quiesce { quiet, resume } => {
                    reactor.quiesce(driver)?;
                    quiet.send(()).ok();
                    drop(quiet);
                    resume.recv().ok();
                }
                Command::Pause(request) => {
                    let returned = reactor.pause(driver, request)?.recv();
                    reactor.resume(driver, returned.map_err(io::Error::other)?);
                }
                Command::Stop => return reactor.quiesce(driver),
            }
        }
        reactor.serve_jobs(driver, JOB_STEPS);
    }
}
