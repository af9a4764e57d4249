//! A reactor's dealings with other threads.

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::handle::Message;
use super::handover::PauseRequest;
use super::listener::Listener;
use super::platform::{Platform, Trace};
use super::token::Token;
use super::{Reactor, Stats};
use crate::jobs::JobId;
use crate::store::Address;

/// The wake-ups that a job gets in one turn, since a large barrier frees all its waiters at once.
const WAKES_PER_TURN_MAX: usize = 1024;

/// Mail that blocks or ends the loop, so that whoever runs the reactor must act on it.
pub enum Command<P: Platform> {
    Quiesce { quiet: Sender<()>, resume: Receiver<()> },
    Pause(PauseRequest<P>),
    Stop,
}

pub struct Mail<P: Platform> {
    /// The doorbell has rung since the mailbox was last emptied.
    pub has_arrived: bool,
    /// Empty, and kept for its memory.
    incoming: Vec<Message<P>>,
    /// By reactor, posted at the end of the turn.
    outgoing: Vec<Vec<Message<P>>>,
}

impl<P: Platform> Mail<P> {
    pub fn new(reactors: usize) -> Self {
        let outgoing = (0..reactors).map(|_| Vec::new()).collect();
        Self { has_arrived: false, incoming: Vec::new(), outgoing }
    }

    #[inline]
    pub fn send(&mut self, reactor: usize, message: Message<P>) {
        self.outgoing[reactor].push(message);
    }
}

impl<P: Platform> Reactor<P> {
    pub(super) fn read_mail(&mut self) -> Vec<Command<P>> {
        let mut commands = Vec::new();
        if !std::mem::take(&mut self.mail.has_arrived) {
            return commands;
        }
        let mut incoming = std::mem::take(&mut self.mail.incoming);
        self.shared.handles[self.index].collect(&mut incoming);
        for message in incoming.drain(..) {
            match message {
                Message::Wake(address) => self.wake(address),
                Message::Confirmed(waiter) => self.let_send(waiter),
                Message::Synchronize(done) => drop(done),
                Message::Listen(job, socket) => {
                    let job_index = self.jobs.open(job);
                    self.jobs[job_index].listener = Some(Listener::new(socket, self.index));
                }
                Message::Adopt(job, admitted) => {
                    let job_index = self.jobs.open(job);
                    self.adopt(job_index, admitted);
                }
                Message::End(job, done) => self.end_job(job, done),
                Message::Shed(job, cause) => self.shed(job, cause),
                Message::Report(asker) => drop(asker.send(self.report())),
                Message::Quiesce { quiet, resume } => {
                    commands.push(Command::Quiesce { quiet, resume });
                }
                Message::Pause(request) => commands.push(Command::Pause(request)),
                Message::Stop => commands.push(Command::Stop),
                #[cfg(feature = "test-support")]
                Message::Panic => panic!("a test asked for this panic"),
            }
        }
        self.mail.incoming = incoming;
        commands
    }

    /// One batch, and so one ring of the doorbell at most, for each reactor.
    pub(super) fn post_mail(&mut self) {
        for (handle, batch) in self.shared.handles.iter().zip(&mut self.mail.outgoing) {
            if !batch.is_empty() {
                handle.post(batch.drain(..));
            }
        }
        self.shared.handles[self.index].publish_connections(self.connections.count());
    }

    pub(super) fn deliver_wakes(&mut self) {
        let mut wakes = std::mem::take(&mut self.effects.wakes);
        wakes.drain(..).for_each(|address| self.wake(address));
        self.effects.wakes = wakes;
    }

    fn wake(&mut self, address: Address) {
        if address.reactor as usize != self.index {
            return self.mail.send(address.reactor as usize, Message::Wake(address));
        }
        let Some(connection) = self.connections.find(Token::from_bits(address.connection)) else {
            return;
        };
        let local = &mut self.jobs[connection.job_index];
        if local.woken >= WAKES_PER_TURN_MAX {
            local.late_wakes.push_back(address);
            self.jobs.wake(connection.job_index);
            return;
        }
        local.woken += 1;
        self.shared.platform.trace(&connection.socket, || Trace::Woken);
        connection.session.wake(address.tag);
        self.jobs.enqueue(connection);
    }

    /// At the start of the job's turn.
    pub(super) fn deliver_late_wakes(&mut self, job_index: usize) {
        self.jobs[job_index].woken = 0;
        for _ in 0..WAKES_PER_TURN_MAX {
            let late = &mut self.jobs[job_index].late_wakes;
            let Some(address) = late.pop_front() else { return late.shrink_to_fit() };
            self.wake(address);
        }
    }

    fn end_job(&mut self, job: JobId, done: Sender<()>) {
        let Some(local) = self.jobs.find(job).and_then(|it| self.jobs.wake(it)) else { return };
        local.ending = Some(done);
        local.dials.cancel_queued();
        for index in Vec::from_iter(local.members.iter().copied()) {
            let connection = &mut self.connections[index];
            connection.abort();
            self.jobs.enqueue(connection);
        }
    }

    fn report(&self) -> Stats {
        Stats {
            connections: self.connections.count(),
            cpu: Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default(),
            ..self.stats.clone()
        }
    }
}
