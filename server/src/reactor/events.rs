//! What a reactor does as completions and timers come in: take note, and queue the work.

use std::io;
use std::time::Duration;

use super::Reactor;
use super::connection::{CloseMode, InputEnd, Phase, Receiving, UNSERVED_BYTES_MAX};
use super::driver::{Events, Flow, ReceiveEnd};
use super::output::Sending;
use super::platform::Platform;
use super::timers::Timer;
use super::token::Token;
use crate::accounts::Resource;
use crate::dialect::Outbox;

/// How long a listener waits when the process is out of descriptors or memory, or for an eviction.
/// Clients stay in the backlog meanwhile, and trying again at once would spin.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

impl<P: Platform> Events<P> for Reactor<P> {
    fn awake(&mut self) {
        self.now = self.shared.platform.now();
    }

    fn doorbell_rang(&mut self) {
        self.mail.has_arrived = true;
    }

    fn accepted(&mut self, job_index: usize, socket: P::Socket) -> Flow {
        self.admit(job_index, socket);
        self.jobs[job_index].accepted += 1;
        let must_wait = self.jobs[job_index].job.account.awaits_room(Resource::Connections);
        if must_wait { Flow::Enough } else { Flow::More }
    }

    fn accept_ended(&mut self, job_index: usize, error: Option<io::Error>) {
        let Some(local) = self.jobs.wake(job_index) else { return };
        let Some(listener) = &mut local.listener else { return };
        let must_wait = error.is_some() || local.job.account.awaits_room(Resource::Connections);
        listener.accept_ended(must_wait);
        if let Some(error) = error {
            tracing::warn!(job = local.job.name(), %error, "cannot accept connections for now");
        }
        if must_wait {
            self.timers.insert(self.now + ACCEPT_BACKOFF, Timer::Listener(job_index));
        }
    }

    fn received(&mut self, token: Token, bytes: &[u8]) -> Flow {
        self.stats.bytes_received += bytes.len() as u64;
        let connection = &mut self.connections[token.index()];
        if !connection.takes_input() {
            // Reading on is how a connection that is draining sees its peer close.
            let drains = connection.close_mode == CloseMode::Drain;
            return if drains { Flow::More } else { Flow::Enough };
        }
        connection.note_arrival(self.now);
        self.jobs.enqueue(connection);

        let footprint = connection.inbox.prepare(bytes.len(), &mut self.spares);
        if let Err(over) = connection.update_charge(footprint) {
            connection.input_end = Some(InputEnd::Refused(Box::new(over.into())));
            return Flow::Enough;
        }
        connection.inbox.extend(bytes, footprint);
        self.jobs[connection.job_index].intake.recount(connection);
        if connection.inbox.unserved().len() < UNSERVED_BYTES_MAX {
            return Flow::More;
        }
        connection.throttled = true;
        Flow::Enough
    }

    fn receive_ended(&mut self, token: Token, end: ReceiveEnd) {
        let connection = &mut self.connections[token.index()];
        connection.receiving = Receiving::No;
        let error = match end {
            ReceiveEnd::OutOfBuffers if connection.takes_input() => {
                connection.receiving = Receiving::Deferred;
                return self.awaiting_buffers.push_back(token);
            }
            ReceiveEnd::OutOfBuffers | ReceiveEnd::Stopped => return self.jobs.enqueue(connection),
            ReceiveEnd::EndOfStream => None,
            ReceiveEnd::Failed(error) => Some(error),
        };
        // After a plain end of stream the peer may still be reading.
        connection.output.is_closed |= error.is_some() || connection.phase == Phase::Draining;
        if connection.close_mode == CloseMode::Drain {
            connection.close_mode = CloseMode::Plain;
        }
        if connection.takes_input() {
            connection.note_disconnect(error.as_ref());
            connection.input_end = Some(InputEnd::Disconnected);
        }
        self.jobs.enqueue(connection);
    }

    fn sent(&mut self, token: Token, mut outbox: Box<Outbox>, bytes: io::Result<usize>) {
        let connection = &mut self.connections[token.index()];
        let was_backed_up = connection.is_backed_up(0);
        match bytes {
            Ok(bytes) => {
                self.stats.bytes_sent += bytes as u64;
                outbox.advance(bytes);
            }
            // Reading goes on, since what the peer wrote before it went must still be applied.
            Err(error) => {
                connection.output.is_closed = true;
                connection.note_disconnect(Some(&error));
            }
        }
        if outbox.unsent() > 0 {
            connection.output.sending = Sending::Partial(outbox);
        } else {
            connection.output.sending = Sending::No;
            self.spares.keep(outbox);
            // A shrinking charge is never refused.
            connection.update_charge(connection.inbox.footprint()).ok();
        }
        if was_backed_up || connection.has_unsent() || connection.phase != Phase::Serving {
            self.jobs.enqueue(connection);
        }
    }
}

impl<P: Platform> Reactor<P> {
    pub(super) fn fire_timers(&mut self) {
        while let Some(timer) = self.timers.pop_due(self.now) {
            match timer {
                Timer::Connection(token) => {
                    let connection = &mut self.connections[token.index()];
                    connection.timer = None;
                    connection.output.is_closed |= connection.phase >= Phase::Flushing;
                    self.jobs.enqueue(connection);
                }
                Timer::Dials(job_index) => {
                    if let Some(local) = self.jobs.wake(job_index) {
                        local.dials.is_backing_off = false;
                    }
                }
                Timer::Listener(job_index) => {
                    if let Some(local) = self.jobs.wake(job_index) {
                        local.listener.iter_mut().for_each(|listener| listener.end_backoff());
                    }
                }
            }
        }
    }
}
