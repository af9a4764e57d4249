//! One connection into a snapshot and back.

use std::sync::Arc;

use crate::accounts::{OverQuota, Resource, Scope};
use crate::dialect::{Outbox, Session};
use crate::jobs::{Job, Refusal};
use crate::reactor::Reactor;
use crate::reactor::connection::{CloseMode, Connection, InputEnd, Phase, Progress};
use crate::reactor::handle::Admitted;
use crate::reactor::output::{Output, Sending};
use crate::reactor::platform::Platform;
use crate::snapshot::{self as saved, Bytes, Descriptor, Unfit};
use crate::store::{Address, Loader, Saver, StoreError};

impl<P: Platform> Connection<P> {
    pub(super) fn save(
        &self,
        socket: Descriptor,
        reactor: usize,
        saver: &mut Saver,
    ) -> Result<saved::Connection, Unfit> {
        let Self {
            token: _,
            socket: _,
            peer,
            job_index: _,
            session,
            tls,
            phase,
            queued: _,
            timer,
            dialed,
            close_mode,
            disconnect,
            refusal: _,
            inbox,
            receiving: _,
            received_at: _,
            counted_input: _,
            pace_window: _,
            was_served: _,
            input_end,
            throttled: _,
            progress: _,
            output: Output { filling, sending, is_closed, held_until: _ },
            bytes: _,
            _count,
        } = self;
        let mut saved = saved::Connection {
            socket,
            reactor,
            arrival_tag: None,
            peer: *peer,
            session: session.save(saver)?,
            phase: match phase {
                Phase::Serving => saved::Phase::Serving,
                Phase::Leaving => saved::Phase::Leaving,
                Phase::Flushing => saved::Phase::Flushing,
                Phase::Draining => saved::Phase::Draining,
                Phase::Closing => saved::Phase::Closing,
            },
            alarm: timer.map(|at| saver.clock.save(at)),
            dialed: *dialed,
            resets: *close_mode == CloseMode::Reset,
            drains: *close_mode == CloseMode::Drain,
            write_closed: *is_closed,
            disconnect: disconnect.map(Into::into),
            input: Bytes::new(),
            input_end: Some(saved::InputEnd::Cut),
            output: Vec::new(),
        };
        // It is the new process that closes it, so an upgrade that fails has cost it nothing.
        if tls.is_some() {
            return Ok(saved);
        }
        saved.input = Bytes::copy_from_slice(inbox.unserved());
        saved.input_end = input_end.as_ref().map(InputEnd::save).transpose()?;
        match sending {
            Sending::No => {}
            Sending::Partial(started) => started.save(&mut saved.output, saver),
            Sending::WithDriver { .. } => return Err(Unfit("a send is still under way")),
        }
        filling.iter().for_each(|outbox| outbox.save(&mut saved.output, saver));
        Ok(saved)
    }
}

impl InputEnd {
    fn save(&self) -> Result<saved::InputEnd, Unfit> {
        let Self::Refused(refusal) = self else { return Ok(saved::InputEnd::Disconnected) };
        match **refusal {
            Refusal::Store(StoreError::OverQuota(OverQuota { scope, limit, .. })) => {
                Ok(match scope {
                    Scope::Server => saved::InputEnd::OverServerMemory { limit },
                    Scope::Tenant | Scope::Job => saved::InputEnd::OverTenantMemory { limit },
                })
            }
            _ => Err(Unfit("a connection is being refused")),
        }
    }

    fn over(scope: Scope, limit: u64) -> Self {
        Self::Refused(Box::new(OverQuota { scope, resource: Resource::Bytes, limit }.into()))
    }
}

impl<P: Platform> Reactor<P> {
    /// Returns the connection's index.
    pub(super) fn restore(
        &mut self,
        job: &Arc<Job>,
        from: saved::Connection,
        socket: P::Socket,
        loader: &mut Loader,
    ) -> Result<usize, Unfit> {
        let saved::Connection {
            socket: _,
            reactor: _,
            arrival_tag: _,
            peer,
            session,
            phase,
            alarm: timer,
            dialed,
            resets,
            drains,
            write_closed,
            disconnect,
            input,
            input_end,
            output,
        } = from;
        let (job_index, reactor) = (self.jobs.open(job.clone()), self.index as u32);
        let count = job.account.charge(Resource::Connections, 1)?;
        let adopted = self.adopt(job_index, Admitted { socket, peer, count });
        let connection = adopted.ok_or(Unfit("a connection was not let in"))?;
        let token = connection.token;

        let address = Address { reactor, connection: token.bits(), tag: 0 };
        connection.session = Session::restore(session, job, address, loader)?;
        connection.phase = match phase {
            saved::Phase::Serving => Phase::Serving,
            saved::Phase::Leaving => Phase::Leaving,
            saved::Phase::Flushing => Phase::Flushing,
            saved::Phase::Draining => Phase::Draining,
            saved::Phase::Closing => Phase::Closing,
        };
        connection.close_mode = match (resets, drains) {
            (true, _) => CloseMode::Reset,
            (false, true) => CloseMode::Drain,
            (false, false) => CloseMode::Plain,
        };
        (connection.dialed, connection.output.is_closed) = (dialed, write_closed);
        connection.disconnect = disconnect.map(Into::into);
        connection.progress =
            if input.is_empty() { Progress::NeedsInput } else { Progress::Runnable };
        connection.inbox.extend(&input, input.len());
        if !output.is_empty() {
            connection.output.sending =
                Sending::Partial(Box::new(Outbox::restore(output, loader)?));
        }
        connection.update_charge(connection.inbox.footprint())?;

        connection.input_end = input_end.as_ref().and_then(|end| match *end {
            saved::InputEnd::Disconnected => Some(InputEnd::Disconnected),
            saved::InputEnd::OverServerMemory { limit } => {
                Some(InputEnd::over(Scope::Server, limit))
            }
            saved::InputEnd::OverTenantMemory { limit } => {
                Some(InputEnd::over(Scope::Tenant, limit))
            }
            saved::InputEnd::Cut => None,
        });
        if let Some(saved::InputEnd::Cut) = input_end {
            connection.abort();
            if !connection.session.can_resume() {
                let cause = "an upgrade was forced, and TLS connections do not survive one";
                self.note_refusal(job_index, peer, &Refusal::Tls(cause.into()));
            }
        }
        self.jobs[job_index].dials.under_way += usize::from(dialed);
        let timer = timer.map(|at| loader.clock.load(at));
        self.connections[token.index()].set_timer(&mut self.timers, timer);
        Ok(token.index())
    }
}
