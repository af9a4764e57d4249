//! What is the same for every reactor, and what is asked of all of them at once.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use super::handle::{Handle, Message};
use super::health::HealthError;
use super::own_ports::OwnPorts;
use super::platform::Platform;
use crate::accounts::{OverQuota, Resource};
use crate::jobs::{Job, JobId};
use crate::journal::Waiter;
use crate::settings::Protocol;
use crate::store::Wakes;

pub struct Shared<P: Platform> {
    pub platform: P,
    /// By reactor.
    pub handles: Vec<Handle<P>>,
    pub own_ports: OwnPorts,
    spread_after: usize,
}

impl<P: Platform> Shared<P> {
    pub fn new(platform: P, reactors: usize, spread_after: usize) -> io::Result<Arc<Self>> {
        let handles = (0..reactors).map(|_| Handle::new()).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { platform, handles, own_ports: OwnPorts::default(), spread_after }))
    }

    /// A small job stays at home, where its requests are served in the order of their arrival and
    /// no wake-up crosses cores. A large one needs the cores more.
    pub fn is_spread(&self, job: &Job) -> bool {
        let ranks = job.ranks().map_or_else(|| job.clients(), u64::from);
        let size = ranks.max(job.account.used(Resource::Connections));
        job.spec.options.spread && size > self.spread_after as u64
    }

    /// Has the job's home reactor accept on `listener`.
    pub fn open_port(&self, job: Arc<Job>, listener: P::Socket) {
        self.own_ports.insert(job.spec.address);
        if job.spec.options.protocol == Protocol::TorchNpu {
            // Its clients spin on an orderly close. Inherited, this covers those yet to speak.
            P::reset_on_close(&listener);
        }
        self.handles[job.spec.home].post([Message::Listen(job, listener)]);
    }

    /// The channel closes once each reactor that answers has closed the jobs' sockets.
    pub fn end_jobs(&self, jobs: &[JobId]) -> Receiver<()> {
        let (done, all_done) = mpsc::channel();
        for handle in &self.handles {
            let done = if handle.heartbeat.is_well() { done.clone() } else { mpsc::channel().0 };
            handle.post(jobs.iter().map(|&job| Message::End(job, done.clone())));
        }
        all_done
    }

    /// The channel closes once each reactor that answers has begun a new turn.
    pub fn synchronize(&self) -> Receiver<()> {
        let (done, all_done) = mpsc::channel();
        let well = self.handles.iter().filter(|handle| handle.heartbeat.is_well());
        well.for_each(|handle| handle.post([Message::Synchronize(done.clone())]));
        all_done
    }

    pub fn wake(&self, wakes: Wakes, confirmed: Vec<Waiter>) {
        let wakes = wakes.into_iter().map(|it| (it.reactor, Message::Wake(it)));
        let confirmed = confirmed.into_iter().map(|it| (it.0, Message::Confirmed(it)));
        let mut batches = Vec::from_iter(self.handles.iter().map(|_| Vec::new()));
        wakes.chain(confirmed).for_each(|(to, message)| batches[to as usize].push(message));
        let batches = self.handles.iter().zip(batches).filter(|(_, batch)| !batch.is_empty());
        batches.for_each(|(handle, batch)| handle.post(batch));
    }

    pub fn shed(&self, job: JobId, cause: OverQuota) {
        self.handles.iter().for_each(|handle| handle.post([Message::Shed(job, cause)]));
    }

    /// Closes the job on every reactor. The registry ends it at its next look.
    pub fn fail_job(&self, job: &Job) {
        if job.mark_failed() {
            let tenant = &job.tenant.name;
            tracing::error!(target: "lifecycle", job = job.name(), tenant, "job failed");
            self.end_jobs(&[job.spec.id]);
        }
    }

    /// How many connections each reactor has, or `usize::MAX` for one that does not answer.
    pub fn loads(&self) -> Vec<usize> {
        let load =
            |it: &Handle<P>| if it.heartbeat.is_well() { it.connections() } else { usize::MAX };
        self.handles.iter().map(load).collect()
    }

    pub fn check_health(&self) -> Result<(), HealthError> {
        let (now, handles) = (self.platform.now(), &self.handles);
        for (reactor, handle) in handles.iter().enumerate() {
            if handle.heartbeat.ask(now, || handle.ring()) {
                tracing::error!(reactor, "a reactor does not answer, and is given no new work");
            }
        }
        match handles.iter().position(|handle| !handle.heartbeat.is_well()) {
            None => Ok(()),
            Some(reactor) if handles[reactor].heartbeat.is_dead() => {
                Err(HealthError::Dead(reactor))
            }
            Some(reactor) => Err(HealthError::Wedged(reactor)),
        }
    }
}
