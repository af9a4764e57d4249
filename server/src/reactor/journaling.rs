//! Serving a journaled job: each connection in the job's turn, and no reply before the journal has it.

use std::num::NonZeroU64;

use super::Reactor;
use super::connection::Phase;
use super::driver::Driver;
use super::handle::Message;
use super::platform::Platform;
use super::token::Token;
use crate::dialect::Budget;
use crate::journal::Waiter;

impl<P: Platform> Reactor<P> {
    /// Runs `work`, which says whether it has stopped within a request. It gives `None` if the
    /// connection must wait for another's turn to end.
    #[inline]
    pub(super) fn in_turn<T>(
        &mut self,
        index: usize,
        is_shared: bool,
        work: impl FnOnce(&mut Self) -> (T, bool),
    ) -> Option<T> {
        let connection = &self.connections[index];
        let job = &self.jobs[connection.job_index].job;
        // A TLS handshake is slow, and touches nothing of the job's.
        if !job.journal.is_on() || !connection.session.has_spoken() {
            return Some(work(self).0);
        }
        // Its journal is closed, and its turn may never be given back.
        if job.has_ended() {
            self.connections[index].abort();
            return Some(work(self).0);
        }
        let (journal, who) = (job.journal.clone(), (self.index as u32, connection.token.bits()));
        let written =
            |it: &Self| it.connections[index].output.filling.as_ref().map(|it| it.unsent());
        let written_before = written(self);
        if is_shared {
            let turn = journal.share_turn()?;
            let (outcome, _) = work(self);
            if let Some(position) = turn.commit((written(self) > written_before).then_some(who)) {
                self.connections[index].output.held_until = NonZeroU64::new(position);
            }
            return Some(outcome);
        }
        let mut turn = journal.take_turn(Some(who))?;
        let (outcome, is_within_request) = work(self);
        if written(self) > written_before {
            self.connections[index].output.held_until = NonZeroU64::new(turn.hold_replies(who));
        }
        if is_within_request {
            turn.pause(who)
        } else {
            turn.commit()
        }
        Some(outcome)
    }

    /// Whether the connection's replies must still wait.
    #[inline]
    pub(super) fn is_held(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        let (held_until, job) = (&mut connection.output.held_until, connection.job_index);
        held_until.take_if(|position| self.jobs[job].job.journal.is_confirmed(position.get()));
        held_until.is_some()
    }

    /// One write for all the connections that the job's turn has served.
    pub(super) fn flush_journal(
        &mut self,
        driver: &mut impl Driver<P>,
        job_index: usize,
        budget: &mut Budget,
    ) {
        let journal = &self.jobs[job_index].job.journal;
        if !journal.is_on() {
            return;
        }
        let freed = journal.try_flush();
        self.jobs[job_index].must_flush = freed.is_none();
        for waiter @ (reactor, connection) in freed.into_iter().flatten() {
            let token = Token::from_bits(connection);
            // TLS is sealed in the connection's own run, where a panic costs only its job.
            let here = self.connections.find(token).filter(|_| reactor as usize == self.index);
            match here.filter(|it| it.phase == Phase::Serving && it.tls.is_none()) {
                Some(_) => self.send(driver, token.index(), budget),
                None => self.let_send(waiter),
            }
        }
    }

    pub(super) fn let_send(&mut self, waiter @ (reactor, connection): Waiter) {
        if reactor as usize != self.index {
            self.mail.send(reactor as usize, Message::Confirmed(waiter));
        } else if let Some(connection) = self.connections.find(Token::from_bits(connection)) {
            self.jobs.enqueue(connection);
        }
    }
}
