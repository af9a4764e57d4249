//! Every job on the server: finding, joining, holding and ending them. `creation` makes new ones.
//!
//! One lock covers it all, and no reactor ever takes it. What is slow about ending a job is done
//! after the lock is released.

use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use super::creation::settle_tls;
use super::history::{Ended, History, StoredDiagnosis};
use super::journals::Journals;
use super::live_job::{EndReason, Kind, LiveJob, Summary};
use super::ports::Ports;
use super::records::{Actor, Found};
use super::request::{HoldRequest, JobRequest, check_name};
use super::table::{JobKey, JobTable, Target};
use super::{
    Caller, Diagnosis, Job, JobError, JobId, ProtocolStates, Tenant, Tenants, split_full_name,
};
use crate::accounts::{Account, OverQuota, Resource};
use crate::journal::{Entry, Waiter};
use crate::settings::Settings;
use crate::store::Wakes;

/// What the registry needs of the world outside.
pub trait Runtime {
    type Listener;

    /// What the dialects keep in a new job.
    fn protocol_states() -> ProtocolStates;
    fn now(&self) -> Instant;
    fn wall_clock(&self) -> SystemTime;
    fn bind(&self, address: SocketAddr) -> io::Result<(Self::Listener, SocketAddr)>;
    /// For a starting server, and a port that the process before it may have had.
    fn bind_after_restart(&self, address: SocketAddr) -> io::Result<(Self::Listener, SocketAddr)> {
        self.bind(address)
    }
    /// Has the job's home reactor accept on `listener`.
    fn serve(&self, job: Arc<Job>, listener: Self::Listener);
    /// Returns once the jobs' ports and connections are closed.
    fn close(&self, jobs: &[JobId]);
    /// Closes half of the job's connections, and gives them a moment to come down to `keeps`.
    fn shed(&self, job: &Job, keeps: u64, cause: OverQuota);
    /// Returns once every reactor has finished the turn that it was in.
    fn synchronize(&self);
    /// Returns once `has_confirmed`, or when a standby that is alive would have.
    fn await_standby(&self, _has_confirmed: &dyn Fn() -> bool) {}
    /// `confirmed` are the connections whose replies a journal no longer holds.
    fn wake(&self, wakes: Wakes, confirmed: Vec<Waiter>);
    /// How many connections each reactor has, or `usize::MAX` for one that does not answer.
    fn loads(&self) -> Vec<usize>;
}

pub struct Registry<R> {
    pub runtime: R,
    pub account: Arc<Account>,
    pub tenants: Tenants,
    pub(super) settings: Settings,
    /// For jobs' ports and connections together.
    pub(super) descriptors: u64,
    pub(super) table: Mutex<JobTable>,
    /// Outside the lock, which a health check must not wait for.
    pub(super) is_draining: AtomicBool,
    pub(super) journals: Journals,
}

/// The registry while it is locked, and the jobs that have been ended meanwhile.
pub(super) struct Transaction<'a> {
    pub table: &'a mut JobTable,
    pub now: Instant,
    ended: Vec<(Arc<Job>, Arc<Ended>)>,
    /// The job whose journal has something to commit.
    recorded: Option<Arc<Job>>,
    /// Who asked for a job to end.
    actor: Option<Actor>,
}

impl<R: Runtime> Registry<R> {
    pub fn new(runtime: R, settings: Settings, descriptors: u64) -> Self {
        let account = Account::server();
        let table = JobTable {
            live: Default::default(),
            history: History::default(),
            ports: Ports::new(settings.job_ports.clone(), settings.port_rest),
            unfreed: Vec::new(),
            failed_standing: Vec::new(),
            homes: vec![0; settings.reactors],
            journaled: Default::default(),
        };
        let tenants = Tenants::new(account.clone());
        let (table, is_draining) = (Mutex::new(table), AtomicBool::new(false));
        let journals = Journals::default();
        Self { runtime, account, tenants, settings, descriptors, table, is_draining, journals }
    }

    /// The settings that the server started with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns the job, and whether it is new.
    pub fn create(
        &self,
        target: Target<'_>,
        request: &JobRequest,
    ) -> Result<(Summary, bool), JobError> {
        let tenant = self.tenants.of(target.caller);
        let (job, is_new) = self.transact(|transaction| {
            match self.enter(transaction, target, &tenant, request)? {
                Some(job) => Ok::<_, JobError>((job, false)),
                None => Ok((self.lease(transaction, target.name, tenant, request)?, true)),
            }
        })?;
        Ok((self.protect(job, request), is_new))
    }

    /// The first half of [`Registry::create`]. It gives `None` where that would make a new job.
    pub fn join(
        &self,
        target: Target<'_>,
        request: &JobRequest,
    ) -> Result<Option<Summary>, JobError> {
        let job = self.transact(|transaction| {
            self.enter(transaction, target, &self.tenants.of(target.caller), request)
        })?;
        Ok(job.map(|job| self.protect(job, request)))
    }

    fn enter(
        &self,
        transaction: &mut Transaction<'_>,
        target: Target<'_>,
        tenant: &Arc<Tenant>,
        request: &JobRequest,
    ) -> Result<Option<Summary>, JobError> {
        let (name, launch_id) = split_full_name(target.name);
        check_name("job", name)?;
        launch_id.map_or(Ok(()), |id| check_name("launch", id))?;
        let mut job_key = JobKey::new(target.name.to_owned(), tenant.name.clone());
        self.end_if_due(transaction, &job_key);
        if request.launch.is_some() && !transaction.table.live.contains_key(&job_key) {
            let made_ahead = JobKey::new(name.to_owned(), tenant.name.clone());
            self.end_if_due(transaction, &made_ahead);
            if transaction.table.live.get(&made_ahead).is_some_and(|it| it.is_for(target.name)) {
                job_key = made_ahead;
            }
        }
        if target.id.is_some() {
            let caller = &Caller::Tenant(tenant.clone());
            job_key = transaction.table.find(Target { caller, ..target })?;
        } else if transaction
            .table
            .live
            .get(&job_key)
            .is_some_and(|it| it.is_relaunched_by(request))
        {
            settle_tls(&request.options, tenant)?;
            self.end_job(transaction, &job_key, EndReason::Replaced);
        }
        let Some(live_job) = transaction.table.live.get_mut(&job_key) else {
            return transaction.table.check_unclaimed(&job_key).map(|()| None);
        };
        request.agrees_with(name, &live_job.job.options())?;
        if request.launch.is_some() && target.id.is_none() {
            live_job.give_to(target.name)?;
            live_job.expect_launches();
        }
        if let Some(hold) = &request.hold {
            transaction.take_hold(&job_key, hold)?;
        }
        let job = transaction.live_job(&job_key).job.clone();
        job.attendance.note_owner(&request.owner);
        if let Some(ranks) = request.options.ranks.filter(|&ranks| job.ranks() != Some(ranks)) {
            job.set_ranks(ranks);
            transaction.record(&job_key, Entry::Ranks(ranks));
        }
        transaction.live_job(&job_key).joined_at = Some(transaction.now);
        Ok(Some(transaction.live_job(&job_key).summary_for(request)))
    }

    pub fn hold(&self, target: Target<'_>, hold: &HoldRequest) -> Result<Summary, JobError> {
        self.transact(|transaction| {
            let job_key = self.find_live(transaction, target)?;
            transaction.take_hold(&job_key, hold)?;
            Ok(transaction.live_job(&job_key).summary())
        })
    }

    pub fn release(&self, target: Target<'_>, hold: &str) -> Result<Summary, JobError> {
        self.transact(|transaction| {
            let job_key = transaction.table.find(target)?;
            if transaction.live_job(&job_key).holds.release(hold) {
                transaction.record(&job_key, Entry::HoldDropped { id: hold });
            }
            Ok(self
                .end_if_due(transaction, &job_key)
                .unwrap_or_else(|| transaction.live_job(&job_key).summary()))
        })
    }

    pub fn show(&self, target: Target<'_>) -> Result<Summary, JobError> {
        let (summary, job) = self.with_job(target, |it| (it.summary(), it.job.clone()))?;
        Ok(Summary { stuck: self.observe(&job), ..summary })
    }

    pub fn credential(&self, target: Target<'_>) -> Result<String, JobError> {
        self.with_job(target, |live_job| live_job.job.credential())
    }

    pub fn end(&self, target: Target<'_>, by: Option<Actor>) -> Result<Summary, JobError> {
        self.transact(|transaction| {
            transaction.actor = by;
            let job_key = transaction.table.find(target)?;
            if transaction.live_job(&job_key).kind == Kind::Standing {
                let message =
                    "a standing job is part of the server's settings, and cannot be ended";
                return Err(JobError::Conflict(message.into()));
            }
            Ok(self.end_job(transaction, &job_key, EndReason::Requested))
        })
    }

    pub fn diagnose(&self, target: Target<'_>) -> Result<(Summary, StoredDiagnosis), JobError> {
        match self.live_or_ended(target)? {
            (summary, Found::Live(job)) => Ok((summary, self.examine(&job))),
            (summary, Found::Ended(ended)) => Ok((summary, ended.diagnosis()?.clone())),
        }
    }

    /// By name.
    pub fn live(&self, caller: &Caller) -> Vec<(Summary, Arc<Job>)> {
        let table = self.table.lock();
        let seen = table.live.iter().filter(|(key, _)| caller.sees(&key.tenant));
        let mut live = Vec::from_iter(seen.map(|(_, it)| (it.summary(), it.job.clone())));
        drop(table);
        live.iter_mut().for_each(|(summary, job)| summary.stuck = self.observe(job));
        live
    }

    pub fn free_ports(&self) -> usize {
        self.table.lock().ports.free(self.runtime.now())
    }

    /// Lapses holds, ends and clears idle jobs, and frees memory. Call it about once a second.
    pub fn sweep(&self) {
        let jobs: Vec<_> = self.transact(|transaction| {
            let mut due = Vec::new();
            for (job_key, live_job) in &mut transaction.table.live {
                live_job.holds.lapse(transaction.now);
                if live_job.kind == Kind::Standing && !live_job.job.has_failed() {
                    live_job.job.clear_if_idle(self.settings.standing_idle, transaction.now);
                }
                let reason = live_job.due_to_end(self.settings.job_idle, transaction.now);
                due.extend(reason.map(|reason| (job_key.clone(), reason)));
            }
            for (job_key, reason) in due {
                self.end_job(transaction, &job_key, reason);
            }
            transaction.table.live.values().map(|live_job| live_job.job.clone()).collect()
        });
        for job in &jobs {
            job.sweep(self.runtime.now());
            // Ahead of the next call, which commits what this records.
            self.observe(job);
            self.end_overdue_sessions(job);
            job.lower_allowances();
            self.announce_if_stuck(job);
        }
        let forgotten = self.table.lock().history.trim(self.runtime.wall_clock());
        drop(forgotten);
        self.renew_journal_files();
        self.reopen_failed_standing();
        self.free_ended();
    }

    /// Runs `work` with the registry locked, and then winds up the jobs that it ended.
    pub(super) fn transact<T>(&self, work: impl FnOnce(&mut Transaction<'_>) -> T) -> T {
        let mut table = self.table.lock();
        let mut transaction = Transaction {
            table: &mut table,
            now: self.runtime.now(),
            ended: Vec::new(),
            recorded: None,
            actor: None,
        };
        let outcome = work(&mut transaction);
        let Transaction { ended, recorded, actor, .. } = transaction;
        self.account.set_limit(Resource::Connections, Some(self.descriptors_left(&table)));
        drop(table);

        recorded.iter().for_each(|job| self.commit_journal(job));
        if !ended.is_empty() {
            self.close_journals(ended.iter().map(|(job, _)| &**job));
            // Before the connections close, while the waits are still there to be seen.
            for (job, kept) in &ended {
                // A job that failed may panic again here, and the others must still be closed.
                let examine = || kept.diagnosis.get_or_init(|| self.examine(job));
                catch_unwind(AssertUnwindSafe(examine)).ok();
                let record = catch_unwind(AssertUnwindSafe(|| self.record_of(job, &kept.summary)));
                kept.record.get_or_init(|| record.unwrap_or_default());
                kept.weigh();
                kept.log(actor.as_ref());
            }
            let ids: Vec<_> = ended.into_iter().map(|(job, _)| job.spec.id).collect();
            self.runtime.close(&ids);
            self.free_ended();
        }
        outcome
    }

    pub(super) fn with_job<T>(
        &self,
        target: Target<'_>,
        work: impl FnOnce(&LiveJob) -> T,
    ) -> Result<T, JobError> {
        self.transact(|transaction| {
            let job_key = self.find_live(transaction, target)?;
            Ok(work(transaction.live_job(&job_key)))
        })
    }

    fn find_live(
        &self,
        transaction: &mut Transaction<'_>,
        target: Target<'_>,
    ) -> Result<JobKey, JobError> {
        let job_key = transaction.table.find(target)?;
        match self.end_if_due(transaction, &job_key) {
            Some(_) => transaction.table.find(target),
            None => Ok(job_key),
        }
    }

    fn examine(&self, job: &Job) -> StoredDiagnosis {
        let (now, wall_clock) = (self.runtime.now(), self.runtime.wall_clock());
        StoredDiagnosis::Made(Box::new(Diagnosis::of(
            job,
            self.settings.stuck_after,
            now,
            wall_clock,
        )))
    }

    pub(super) fn descriptors_left(&self, table: &JobTable) -> u64 {
        self.descriptors.saturating_sub((table.live.len() + table.journaled.len()) as u64)
    }

    fn free_ended(&self) {
        let is_ours_alone = |job: &mut Arc<Job>| Arc::strong_count(job) == 1;
        let ended: Vec<_> = self.table.lock().unfreed.extract_if(.., is_ours_alone).collect();
        drop(ended);
    }

    /// Spares a caller the wait for the next sweep.
    fn end_if_due(&self, transaction: &mut Transaction<'_>, job_key: &JobKey) -> Option<Summary> {
        let reason = transaction
            .table
            .live
            .get(job_key)?
            .due_to_end(self.settings.job_idle, transaction.now)?;
        Some(self.end_job(transaction, job_key, reason))
    }

    pub(super) fn end_job(
        &self,
        transaction: &mut Transaction<'_>,
        job_key: &JobKey,
        reason: EndReason,
    ) -> Summary {
        let table = &mut *transaction.table;
        let live_job = table.live.remove(job_key).expect("found under this same lock");
        let summary = live_job.last_summary(reason, self.runtime.wall_clock());
        live_job.job.mark_ended();
        table.homes[live_job.job.spec.home] -= 1;
        table.journaled.remove(&live_job.job.spec.id);
        match live_job.kind {
            Kind::Leased => table.ports.give_back(summary.port, transaction.now),
            Kind::Standing => table.failed_standing.push(live_job.job.spec.clone()),
        }
        table.unfreed.push(live_job.job.clone());
        let kept = table.history.push(summary.clone(), self.settings.history_max);
        transaction.ended.push((live_job.job, kept));
        summary
    }
}

impl Transaction<'_> {
    fn take_hold(&mut self, job_key: &JobKey, hold: &HoldRequest) -> Result<(), JobError> {
        let (now, live_job) = (self.now, self.live_job(job_key));
        if live_job.holds.is_repeated_by(hold) {
            return Err(live_job.rank_taken(hold));
        }
        let is_renewal = live_job.holds.live.contains_key(&hold.id);
        live_job.holds.take(hold, now)?;
        live_job.expect_launches();
        let HoldRequest { ref id, ttl_seconds, rank } = *hold;
        self.record(job_key, Entry::HoldTaken { id, ttl_seconds, rank });
        // The next sweep commits it, and until then the journal has the hold as it was.
        self.recorded.take_if(|_| is_renewal);
        Ok(())
    }

    /// These entries depend on no others, so the registry's lock is all the order that they need.
    fn record(&mut self, job_key: &JobKey, entry: Entry<'_>) {
        let job = self.live_job(job_key).job.clone();
        job.journal.record(entry);
        self.recorded = job.journal.is_on().then_some(job);
    }

    fn live_job(&mut self, job_key: &JobKey) -> &mut LiveJob {
        self.table.live.get_mut(job_key).expect("found under this same lock")
    }
}
