//! One run of one connection: serve its requests, send its replies, and move it towards closing.

use std::time::Duration;

use super::connection::{CloseMode, Connection, InputEnd, Phase, Progress, Receiving};
use super::driver::{Driver, SEND_BYTES_MAX};
use super::platform::{Platform, Trace};
use super::tls::Tls;
use super::{Reactor, Stats, pace};
use crate::dialect::{Budget, Context, Effect, Privacy, Step};
use crate::jobs::Refusal;
use crate::store::Address;

// What the kernel's work costs, in the budget's steps.
pub const RUN_STEPS: usize = 3;
const SEND_STEPS: usize = 50;
const CLOSE_STEPS: usize = 150;

/// How long a connection that we are closing gets to take its last bytes.
const LINGER: Duration = Duration::from_secs(10);
/// And then to close its own end, before we close ours.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing more to do until something happens.
    Done,
    /// The budget ran out.
    Unfinished,
    /// There is more to serve, after the job's other connections.
    Yielded,
    Closed,
}

impl<P: Platform> Reactor<P> {
    pub(super) fn run_connection(
        &mut self,
        driver: &mut impl Driver<P>,
        index: usize,
        must_yield: bool,
        budget: &mut Budget,
    ) -> Outcome {
        budget.spend(RUN_STEPS);
        // Before newer replies join these, and have them held again.
        if self.connections[index].output.held_until.is_some() {
            self.send(driver, index, budget);
        }
        let mut outcome = Outcome::Done;
        if self.connections[index].phase == Phase::Serving {
            outcome = self.serve(index, must_yield, budget);
        }
        if self.connections[index].phase == Phase::Leaving {
            outcome = self.leave(index, budget);
        }
        self.send(driver, index, budget);
        self.receive(driver, index);
        if self.connections[index].phase >= Phase::Flushing {
            outcome = self.close(driver, index, budget);
        }
        outcome
    }

    pub(super) fn serve(&mut self, index: usize, must_yield: bool, budget: &mut Budget) -> Outcome {
        let Connection { session, progress, job_index, pace_window, .. } =
            &mut self.connections[index];
        let had_spoken = session.has_spoken();
        let mut is_shared = session.can_share_turn() && *progress != Progress::Paused;
        if is_shared && self.jobs[*job_index].members.len() >= pace::CONNECTIONS_MIN {
            self.pace.note_run(pace_window);
        }
        let served = loop {
            let served = self.in_turn(index, is_shared, |reactor| {
                reactor.with_session(index, budget, |connection, cx, platform, stats| {
                    let served = serve_requests(connection, must_yield, cx, platform, stats);
                    connection.session.end_run(cx);
                    (served, connection.progress == Progress::Paused)
                })
            });
            match served.map(Result::transpose) {
                None => return Outcome::Unfinished,
                Some(None) => is_shared = false,
                Some(Some(served)) => break served,
            }
        };
        let connection = &mut self.connections[index];
        if !had_spoken
            && connection.session.has_spoken()
            && served == Ok(Outcome::Unfinished)
            && !budget.is_spent()
        {
            return self.serve(index, must_yield, budget);
        }
        connection.inbox.release(&mut self.spares);
        connection.tls.iter_mut().for_each(|tls| tls.plaintext.release(&mut self.spares));
        let paid = connection.update_charge(connection.inbox.footprint());

        let refusal = match (served, paid) {
            (Err(refusal), _) => refusal,
            (Ok(_), Err(over)) => {
                connection.output.is_closed = true;
                over.into()
            }
            (Ok(outcome), Ok(())) => {
                let is_idle = connection.needs_input() && outcome == Outcome::Done;
                match connection.input_end.take_if(|_| is_idle) {
                    Some(InputEnd::Refused(refusal)) => *refusal,
                    Some(InputEnd::Disconnected) => {
                        connection.phase = Phase::Leaving;
                        return outcome;
                    }
                    None => return outcome,
                }
            }
        };
        connection.stop_serving();
        self.shared.platform.trace(&connection.socket, || Trace::Refused(refusal.clone()));
        let (job_index, peer) = (connection.job_index, connection.peer);
        self.note_refusal(job_index, peer, &refusal);
        self.connections[index].refusal = Some(Box::new(refusal));
        Outcome::Done
    }

    pub(super) fn leave(&mut self, index: usize, budget: &mut Budget) -> Outcome {
        let has_left = self.in_turn(index, false, |reactor| {
            reactor.with_session(index, budget, |connection, cx, _, _| {
                let Connection { session, disconnect, refusal, .. } = connection;
                let has_left = session.leave(*disconnect, refusal.as_deref(), cx);
                (has_left, !has_left)
            })
        });
        if has_left != Some(true) {
            return Outcome::Unfinished;
        }
        let connection = &mut self.connections[index];
        connection.phase = Phase::Flushing;
        connection.discard_input();
        // A peer that only shut down its own side may take as long as it likes to read.
        let lingers = connection.disconnect.is_none() && connection.has_unsent();
        if lingers && connection.close_mode == CloseMode::Plain && !connection.dialed {
            connection.close_mode = CloseMode::Drain;
        }
        connection.set_timer(&mut self.timers, lingers.then(|| self.now + LINGER));
        Outcome::Done
    }

    /// Gives a connection's session what it needs, and carries out what it asks for.
    #[inline]
    fn with_session<T>(
        &mut self,
        index: usize,
        budget: &mut Budget,
        work: impl FnOnce(&mut Connection<P>, &mut Context<'_>, &P, &mut Stats) -> T,
    ) -> T {
        let (connection, platform) = (&mut self.connections[index], &self.shared.platform);
        let filling = connection.output.filling.take();
        let is_spare = filling.is_none();
        let mut outbox = filling.unwrap_or_else(|| self.spares.for_replies());
        let mut cx = Context {
            job: &self.jobs[connection.job_index].job,
            limits: &self.limits,
            now: self.now,
            address: Address {
                reactor: self.index as u32,
                connection: connection.token.bits(),
                tag: 0,
            },
            peer: connection.peer,
            privacy: connection.tls.as_ref().map_or(Privacy::Plaintext, |tls| tls.privacy()),
            outbox: &mut outbox,
            budget,
            effects: &mut self.effects,
        };
        let account = &cx.job.account;
        let outcome = account.defer_during(|| work(connection, &mut cx, platform, &mut self.stats));
        platform.inject_fault(connection.peer);
        self.now = cx.now;
        if cx.effects.wakes.iter().any(|wake| wake.session().is_some()) {
            cx.job.sessions().route(&mut cx.effects.wakes);
        }
        if outbox.unsent() > 0 {
            connection.output.filling =
                Some(if is_spare { self.spares.fit(outbox) } else { outbox });
        } else {
            self.spares.keep(outbox);
        }
        for (parked, clients) in self.effects.parked.drain(..) {
            platform.trace(&connection.socket, || Trace::Parked(parked, clients));
            self.stats.parked.record(parked, clients);
        }
        if !self.effects.socket.is_empty() {
            self.carry_out_effects(index);
        }
        outcome
    }

    fn carry_out_effects(&mut self, index: usize) {
        let mut effects = std::mem::take(&mut self.effects.socket);
        for effect in effects.drain(..) {
            let connection = &mut self.connections[index];
            let (job_index, peer) = (connection.job_index, connection.peer);
            self.shared.platform.trace(&connection.socket, || Trace::Effect(effect.clone()));
            match effect {
                Effect::Close => connection.stop_serving(),
                Effect::ResetOnClose => {
                    connection.close_mode = CloseMode::Reset;
                    P::reset_on_close(&connection.socket);
                }
                Effect::QuickAck => P::acknowledge_now(&connection.socket),
                Effect::Timer(at) => connection.set_timer(&mut self.timers, Some(at)),
                // Done as soon as it is asked for, since the next step depends on it.
                Effect::StartTls { .. } => {}
                Effect::Report(refusal) => self.note_refusal(job_index, peer, &refusal),
                Effect::ReportFor(other, refusal) => self.note_refusal(job_index, other, &refusal),
                Effect::Dial(dial) => self.queue_dial(job_index, dial),
            }
        }
        self.effects.socket = effects;
    }

    pub(super) fn send(&mut self, driver: &mut impl Driver<P>, index: usize, budget: &mut Budget) {
        let connection = &mut self.connections[index];
        if connection.output.is_closed {
            let job = &self.jobs[connection.job_index].job;
            if connection.output.discard() && connection.dialed && !job.has_ended() {
                job.note_failed_dial(connection.peer, self.now);
            }
            return connection.tls.iter_mut().for_each(|tls| tls.drop_unsent());
        }
        if self.is_held(index) {
            // The journal's flush sends them all once the budget is spent, so they count now.
            return budget.spend(SEND_STEPS);
        }
        let connection = &mut self.connections[index];
        let Some(outbox) = connection.next_send(&mut self.spares) else { return };
        budget.spend(SEND_STEPS);
        budget.spend_on_bytes(outbox.unsent().min(SEND_BYTES_MAX));
        let trace = || Trace::Sending { footprint: outbox.footprint() };
        self.shared.platform.trace(&connection.socket, trace);
        driver.send(connection.token, &connection.socket, outbox);
    }

    #[inline]
    pub(super) fn receive(&mut self, driver: &mut impl Driver<P>, index: usize) {
        let connection = &mut self.connections[index];
        self.jobs[connection.job_index].intake.receive(driver, connection);
    }

    /// Closes the connection once it has sent all that it can and the kernel has let go of it.
    fn close(&mut self, driver: &mut impl Driver<P>, index: usize, budget: &mut Budget) -> Outcome {
        let connection = &mut self.connections[index];
        let (token, is_receiving) = (connection.token, connection.receiving == Receiving::Yes);
        if connection.phase < Phase::Closing {
            let can_send = !connection.output.is_closed;
            if can_send && (connection.has_unsent() || connection.phase == Phase::Draining) {
                return Outcome::Done;
            }
            if can_send && connection.close_mode == CloseMode::Drain {
                connection.phase = Phase::Draining;
                P::finish_sending(&connection.socket);
                connection.set_timer(&mut self.timers, Some(self.now + DRAIN));
                return Outcome::Done;
            }
            connection.phase = Phase::Closing;
            if is_receiving {
                driver.stop_receiving(token);
            }
            if connection.has_unsent() {
                driver.stop_sending(token);
            }
        }
        if is_receiving || connection.has_unsent() {
            return Outcome::Done;
        }
        budget.spend(CLOSE_STEPS);
        connection.set_timer(&mut self.timers, None);
        driver.forget(token);
        let local = &mut self.jobs[connection.job_index];
        local.dials.under_way -= usize::from(self.connections.remove(index).dialed);
        local.members.remove(&index);
        Outcome::Closed
    }
}

/// Steps the session until it is idle, the peer is too far behind, or the budget is spent.
/// Returns `None` if it needs the whole of the journal's turn to go on.
fn serve_requests<P: Platform>(
    connection: &mut Connection<P>,
    must_yield: bool,
    cx: &mut Context<'_>,
    platform: &P,
    stats: &mut Stats,
) -> Result<Option<Outcome>, Refusal> {
    let mut requests = 0;
    let outcome = loop {
        if connection.output.is_closed {
            cx.outbox.clear();
        } else if connection.progress != Progress::Paused
            && connection.is_backed_up(cx.outbox.unsent())
        {
            connection.progress = Progress::Runnable;
            break Ok(Some(Outcome::Done));
        }
        let step = step(connection, cx);
        connection.progress = match step {
            Ok(Step::Paused) => Progress::Paused,
            Ok(Step::Idle) => Progress::NeedsInput,
            Ok(Step::Served { .. } | Step::NeedsWholeTurn) | Err(_) => Progress::Runnable,
        };
        match step {
            Ok(Step::Served { operation, bytes, requests: served }) => {
                connection.input().consume(bytes);
                requests += u64::from(served);
                cx.now = platform.now();
                stats.served[operation as usize].record(cx.now - connection.received_at, served);
                cx.budget.spend(2);
                cx.budget.spend_on_bytes(bytes);
            }
            Ok(Step::Idle) => break Ok(Some(Outcome::Done)),
            Ok(Step::Paused) => break Ok(Some(Outcome::Unfinished)),
            Ok(Step::NeedsWholeTurn) => break Ok(None),
            Err(refusal) => break Err(refusal),
        }
        match connection.input().unserved() {
            [_, ..] if must_yield => break Ok(Some(Outcome::Yielded)),
            [_, ..] if cx.budget.is_spent() => break Ok(Some(Outcome::Unfinished)),
            _ => {}
        }
    };
    if requests > 0 {
        connection.was_served = true;
        cx.job.count_requests(requests);
    }
    outcome
}

/// One step of the session, with as much decrypting as that takes.
#[inline]
fn step<P: Platform>(
    connection: &mut Connection<P>,
    cx: &mut Context<'_>,
) -> Result<Step, Refusal> {
    let Connection { session, inbox, tls, .. } = connection;
    loop {
        let input = tls.as_ref().map_or(&*inbox, |tls| &tls.plaintext).unserved();
        let step = session.step(input, cx)?;
        if step != Step::Idle {
            return Ok(step);
        }
        if let (None, Some(&Effect::StartTls { for_relay })) =
            (&tls, cx.effects.socket.iter().find(|it| matches!(it, Effect::StartTls { .. })))
        {
            let offer = cx.job.tenant.tls();
            let config = if for_relay { offer.for_relays } else { offer.for_ranks };
            let lost = || Refusal::Tls("a reload has just taken its certificates away".into());
            *tls = Some(Tls::new(config.ok_or_else(lost)?)?);
            cx.privacy = Privacy::Encrypted;
        }
        match tls {
            Some(_) if inbox.unserved().is_empty() => return Ok(Step::Idle),
            Some(_) if cx.budget.is_spent() => return Ok(Step::Paused),
            Some(tls) => {
                tls.open(inbox, cx.budget)?;
                cx.privacy = tls.privacy();
            }
            None => return Ok(Step::Idle),
        }
    }
}
