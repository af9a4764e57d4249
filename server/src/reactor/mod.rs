//! The per-core loop. Each turn it collects what the kernel has finished, reads its mail, serves
//! the jobs in rotation, and posts wake-ups to other reactors.
//!
//! Collecting only records what happened and queues connections (`events`). Everything that costs
//! is done afterwards, in a job's turn and on its budget (`serve`).
//!
//! A reactor reaches the world only through a [`Platform`] and a [`Driver`]. `threads` runs
//! reactors on `linux`, and `simulation` runs the same ones in memory, a turn at a time.

mod admission;
mod buffers;
mod connection;
mod dials;
mod driver;
mod events;
mod handle;
mod handover;
mod health;
mod intake;
mod journaling;
mod linux;
mod listener;
mod mail;
mod mailbox;
mod output;
mod own_ports;
mod pace;
mod panics;
mod platform;
mod scheduler;
mod serve;
mod shared;
#[cfg(feature = "test-support")]
pub mod simulation;
mod stats;
mod threads;
mod timers;
mod tls;
mod token;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_wire::Limits;

use buffers::Spares;
use connection::{Connection, Connections, Receiving};
use driver::{ACCEPTS_MAX, Driver};
pub use handover::PausedReactors;
pub use health::HealthError;
use mail::{Command, Mail};
use pace::Pace;
use platform::Platform;
use scheduler::Scheduler;
use serve::Outcome;
use shared::Shared;
pub use stats::{Durations, Stats};
pub use threads::{DriverKind, Health, Quiesced, Reactors, probe_io_uring};
use timers::Timers;
use token::Token;

use crate::dialect::{Budget, Effects};

/// What one job may do before the next is served: about half a millisecond.
const JOB_STEPS: usize = 5_000;
/// So many jobs' budgets may be spent before the kernel is asked for news. The rotation carries on
/// from there.
const BUDGETS_PER_TURN: usize = 4;
/// A connection stays at the front until its input is served, so that a later request from a peer
/// sees its writes. After this many turns it lets the job's other connections by.
const STREAK_MAX: u32 = 16;
/// Receives that are tried again in one turn. More would only empty the buffer ring again.
const RETRIES_PER_TURN_MAX: usize = 256;
/// A job whose listener has more to give gets this fraction of its budget, since a listen queue that
/// overflows costs its clients a second.
const ACCEPTING_DIVISOR: usize = 16;
/// What opening a connection costs, in the budget's steps.
const DIAL_STEPS: usize = 300;

/// Owned by one thread. It holds no driver, so that a poll can report into it.
///
/// A turn is [`Reactor::collect`], then any commands that it returned, then [`Reactor::serve_jobs`].
struct Reactor<P: Platform> {
    index: usize,
    shared: Arc<Shared<P>>,
    limits: Limits,
    now: Instant,
    connections: Connections<P>,
    jobs: Scheduler<P>,
    timers: Timers,
    pace: Pace,
    /// Connections that found the buffer ring empty. They are the first to receive again.
    awaiting_buffers: VecDeque<Token>,
    spares: Spares,
    effects: Effects,
    mail: Mail<P>,
    stats: Stats,
}

impl<P: Platform> Reactor<P> {
    fn new(index: usize, shared: Arc<Shared<P>>, limits: Limits) -> Self {
        Self {
            index,
            limits,
            now: shared.platform.now(),
            connections: Connections::new(),
            jobs: Scheduler::new(),
            timers: Timers::default(),
            pace: Pace::new(shared.platform.now()),
            awaiting_buffers: VecDeque::new(),
            spares: Spares::default(),
            effects: Effects::default(),
            mail: Mail::new(shared.handles.len()),
            stats: Stats::default(),
            shared,
        }
    }

    /// Sleeps until there is something to do, and takes note of all that there is.
    fn collect(&mut self, driver: &mut impl Driver<P>) -> io::Result<Vec<Command<P>>> {
        if self.pace.is_storm(self.now) && self.time_to_sleep() != Some(Duration::ZERO) {
            // The last turn's replies leave first.
            driver.poll(Some(Duration::ZERO), self)?;
            self.shared.platform.sleep(pace::PAUSE);
        }
        driver.poll(self.time_to_sleep(), self)?;
        self.fire_timers();
        Ok(self.read_mail())
    }

    fn time_to_sleep(&self) -> Option<Duration> {
        if self.jobs.waiting() > 0 || !self.awaiting_buffers.is_empty() || self.mail.has_arrived {
            return Some(Duration::ZERO);
        }
        self.timers.next().map(|at| at.saturating_duration_since(self.shared.platform.now()))
    }

    /// Gives each job with work a budget of `job_steps`, in rotation. Returns the steps spent.
    fn serve_jobs(&mut self, driver: &mut impl Driver<P>, job_steps: usize) -> usize {
        self.retry_receives(driver);
        let mut spent = 0;
        for _ in 0..self.jobs.waiting() {
            let Some(job_index) = self.jobs.begin_turn() else { break };
            let mut budget = Budget::new(job_steps);
            self.serve_job(driver, job_index, &mut budget);
            self.jobs.end_turn(job_index);
            spent += budget.spent_of(job_steps);
            if spent >= BUDGETS_PER_TURN * job_steps {
                break;
            }
        }
        self.post_mail();
        spent
    }

    fn retry_receives(&mut self, driver: &mut impl Driver<P>) {
        for _ in 0..RETRIES_PER_TURN_MAX {
            let Some(token) = self.awaiting_buffers.pop_front() else { break };
            if let Some(connection) = self.connections.find(token) {
                connection.receiving = Receiving::No;
                self.receive(driver, token.index());
            }
        }
    }

    fn serve_job(&mut self, driver: &mut impl Driver<P>, job_index: usize, budget: &mut Budget) {
        self.deliver_late_wakes(job_index);
        let local = &mut self.jobs[job_index];
        if std::mem::take(&mut local.accepted) >= ACCEPTS_MAX {
            budget.spend(budget.left() - budget.left().div_ceil(ACCEPTING_DIVISOR));
        }
        let is_ending = local.ending.is_some();
        if local.listener.as_mut().is_some_and(|it| it.update(driver, job_index, is_ending)) {
            self.shared.own_ports.remove(local.job.spec.address);
            local.listener = None;
        }
        local.intake.check_growth(&local.members, || self.shared.is_spread(&local.job));
        let may_resume = local.intake.pause_receives(driver, &self.connections, job_index, budget);

        let mut runs = 0;
        while !budget.is_spent() {
            if self.jobs[job_index].dials.can_start() {
                budget.spend(DIAL_STEPS);
                self.start_dial(job_index);
            }
            let Some(&index) = self.jobs[job_index].ready.front() else { break };
            let must_yield = self.jobs[job_index].streak >= STREAK_MAX;
            let outcome = self.run_guarded(driver, index, must_yield, budget);

            let local = &mut self.jobs[job_index];
            if outcome == Outcome::Unfinished {
                // Nothing else of this job runs here meanwhile, which keeps a long request atomic.
                local.streak = local.streak.saturating_add(1);
                break;
            }
            (local.streak, runs) = (0, runs + 1);
            local.ready.pop_front();
            match outcome {
                Outcome::Yielded => local.ready.push_back(index),
                Outcome::Done => self.connections[index].queued = false,
                Outcome::Unfinished | Outcome::Closed => {}
            }
            self.deliver_wakes();
        }
        self.deliver_wakes();
        self.flush_journal(driver, job_index, budget);

        if may_resume {
            let local = &mut self.jobs[job_index];
            let has_caught_up = local.ready.is_empty();
            local.intake.resume_receives(driver, &mut self.connections, has_caught_up, runs);
        }
    }

    /// Afterwards the kernel holds nothing of ours, and every byte is either in a socket or in a
    /// connection's buffers. What was stopped is queued, so the next turns start it again.
    fn quiesce(&mut self, driver: &mut impl Driver<P>) -> io::Result<()> {
        self.stop_each_connection(driver)?;
        loop {
            driver.stop_everything();
            driver.poll(Some(Duration::from_millis(10)), self)?;
            if driver.is_quiet() {
                break;
            }
        }
        self.post_mail();
        Ok(())
    }

    /// io_uring's cancel of everything searches afresh for each operation, which is quadratic. So
    /// this leaves it only what is left once cancels by name make no more headway.
    fn stop_each_connection(&mut self, driver: &mut impl Driver<P>) -> io::Result<()> {
        let is_receiving = |it: &Connection<P>| it.receiving == Receiving::Yes;
        for connection in self.connections.iter() {
            if is_receiving(connection) {
                driver.stop_receiving(connection.token);
            }
            if connection.output.is_with_driver() {
                driver.stop_sending(connection.token);
            }
        }
        let mut busy_before = usize::MAX;
        loop {
            driver.poll(Some(Duration::ZERO), self)?;
            let all = self.connections.iter();
            let busy = all.filter(|it| is_receiving(it) || it.output.is_with_driver()).count();
            if busy == 0 || busy >= std::mem::replace(&mut busy_before, busy) {
                return Ok(());
            }
        }
    }
}
