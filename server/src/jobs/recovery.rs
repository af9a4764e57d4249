//! Making a job live again from its journal, after a restart or on a standby.

use std::io::Read;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::live_job::LiveJob;
use super::ports::PortUser;
use super::request::HOLD_SECONDS;
use super::{HoldRequest, Job, Registry, Runtime, Summary};
use crate::journal::{Entry, JournalError, JournalFile, Reader, Recovery};
use crate::snapshot::{Clock, Unfit};

#[derive(Default)]
pub struct RecoveryCounts {
    /// By [`Recovery`].
    pub recovered: [AtomicU64; Recovery::ALL.len()],
    pub failed: AtomicU64,
}

/// A job that is in the registry, and whose port accepts nothing yet.
pub struct Recovered<R: Runtime> {
    job: Arc<Job>,
    listener: R::Listener,
}

impl<R: Runtime> Registry<R> {
    pub fn recovery_counts(&self) -> &RecoveryCounts {
        &self.journals.counts
    }

    /// For a standby that has taken over. The job gets a port of this server.
    pub fn recover(&self, journal: &[u8], cause: Recovery) -> Result<Summary, JournalError> {
        let recovered = self.rebuild(journal, None, cause);
        let recovered =
            recovered.inspect_err(|_| _ = self.journals.counts.failed.fetch_add(1, Relaxed))?;
        let job_key = recovered.job.key();
        self.serve_recovered(vec![recovered]);
        Ok(self.at(&job_key).ok_or(Unfit("it has ended"))?)
    }

    /// For a server that is starting, before its settings are applied, so that no quota refuses
    /// what was there. A file that cannot be used costs only its own job.
    pub fn recover_from_files(&self) -> Vec<Recovered<R>> {
        let Some(folder) = self.journals.folder.get() else { return Vec::new() };
        let paths = folder.journals().unwrap_or_else(|error| {
            let folder = folder.0.display().to_string();
            tracing::error!(target: "lifecycle", folder, %error, "cannot use the state folder, so no job comes back; check state_dir");
            Vec::new()
        });
        let recover = |path: &Path| {
            let file = JournalFile::open(path)?;
            let recovered =
                self.rebuild(file.contents()?, Some(file.position()), Recovery::Restart)?;
            recovered.job.journal.adopt_file(file);
            Ok(recovered)
        };
        let give_up = |path: &Path, error: JournalError| {
            self.journals.counts.failed.fetch_add(1, Relaxed);
            let file = path.display().to_string();
            tracing::error!(target: "lifecycle", file, %error, "cannot use a journal, so its job is lost");
            // Another release, or a mended folder, may yet read these.
            if !matches!(error, JournalError::Format(_) | JournalError::Io(_)) {
                std::fs::remove_file(path).ok();
            }
        };
        paths.iter().filter_map(|path| recover(path).map_err(|it| give_up(path, it)).ok()).collect()
    }

    pub fn serve_recovered(&self, recovered: Vec<Recovered<R>>) {
        for Recovered { job, listener } in recovered {
            if let Some(mut turn) = job.journal.take_turn(None) {
                job.journal.record(Entry::Recovered);
                turn.commit();
            }
            self.runtime.wake(Vec::new(), job.journal.flush());
            self.runtime.serve(job, listener);
            self.journals.note_change();
        }
    }

    /// `position` is where the journal must end, if that is known.
    fn rebuild(
        &self,
        journal: impl Read,
        position: Option<u64>,
        cause: Recovery,
    ) -> Result<Recovered<R>, JournalError> {
        let (mut reader, mut saved) = Reader::open(journal)?;
        let job = &mut saved.job;
        let user = PortUser::new(&job.tenant, &job.name);
        let (listener, address) = self.bind_again(job.address.port(), &user, cause)?;
        job.address = address;

        let now = self.runtime.now();
        let replay = || {
            let (mut live_job, _) = self.restore_job(saved, Clock(now), |_, _, _| Ok(()))?;
            replay(&mut live_job, &mut reader, now)?;
            Ok(live_job)
        };
        // Or one journal would keep the server from ever starting.
        let replayed: Result<LiveJob, _> = catch_unwind(AssertUnwindSafe(replay))
            .unwrap_or(Err(Unfit("the server panicked on it").into()));
        let job = self.transact(|transaction| {
            let live_job = replayed.and_then(|live_job| match live_job {
                _ if position.is_some_and(|it| it != reader.position) => {
                    Err(JournalError::Truncated)
                }
                _ if transaction.table.live.contains_key(&live_job.job.key()) => {
                    Err(Unfit("another job here has its name").into())
                }
                _ => Ok(live_job),
            });
            let give_back = |_: &_| transaction.table.ports.give_back(address.port(), now);
            let live_job = live_job.inspect_err(give_back)?;
            let job = live_job.job.clone();
            job.journal.continue_from(reader.position);
            transaction.table.insert(live_job, now);
            Ok::<_, JournalError>(job)
        })?;

        let mut status = job.journal.status();
        status.recoveries = status.recoveries.saturating_add(1);
        status.last_recovery = Some((cause, now));
        drop(status);
        if cause == Recovery::Failover {
            job.attendance.note_failover();
        }
        self.journals.counts.recovered[cause as usize].fetch_add(1, Relaxed);
        let (tenant, id, port) = (&job.tenant.name, job.id_text(), address.port());
        tracing::info!(target: "lifecycle", job = job.full_name(), tenant, id, port, cause = cause.label(), "job recovered");
        Ok(Recovered { job, listener })
    }

    /// On its old port if it can be. Its relays ask the job API if it is not there.
    fn bind_again(
        &self,
        old_port: u16,
        user: &PortUser,
        cause: Recovery,
    ) -> Result<(R::Listener, SocketAddr), JournalError> {
        let address = |port| SocketAddr::new(self.settings.leases_on(), port);
        if cause == Recovery::Restart
            && let Ok(bound) = self.runtime.bind_after_restart(address(old_port))
        {
            self.table.lock().ports.take_again(old_port, user.clone());
            return Ok(bound);
        }
        let (has_tenants, now) = (self.account.has_tenants(), self.runtime.now());
        let bind = |port| self.runtime.bind(address(port));
        let bound = self.table.lock().ports.take(user.clone(), has_tenants, now, bind);
        bound.map_err(|error| JournalError::NoPort(error.to_string()))
    }
}

fn replay(
    live_job: &mut LiveJob,
    reader: &mut Reader<impl Read>,
    now: Instant,
) -> Result<(), JournalError> {
    let LiveJob { job, holds, .. } = live_job;
    let (sessions, mut store) = (job.sessions(), job.store());
    job.attendance.set_replaying(true);
    sessions.begin_replay(job, now);
    store.set_replaying(true);
    let apply = |entry: Entry<'_>| {
        let applied = match entry {
            Entry::Arrive { .. } | Entry::Session { .. } => sessions.replay(entry, job, now),
            Entry::Reset => {
                job.reset(&mut job.occupancy.lock(), "its journal says so");
                store = job.store();
                store.set_replaying(true);
                Ok(())
            }
            Entry::Recovered => {
                let recoveries = &mut job.journal.status().recoveries;
                *recoveries = recoveries.saturating_add(1);
                Ok(())
            }
            Entry::HoldTaken { id, ttl_seconds, rank } => {
                let ttl_seconds = ttl_seconds.min(*HOLD_SECONDS.end());
                holds
                    .take(&HoldRequest { id: id.into(), ttl_seconds, rank }, now)
                    .map_err(Into::into)
            }
            Entry::HoldDropped { id } => {
                holds.release(id);
                Ok(())
            }
            Entry::Ranks(ranks) => {
                job.set_ranks(ranks);
                Ok(())
            }
            Entry::HostTimes { host, times } => {
                job.attendance.replay_times(host, times);
                Ok(())
            }
            Entry::LongestWait { millis } => {
                job.attendance.note_longest_wait(millis);
                Ok(())
            }
            _ => store.replay(entry).map_err(Into::into),
        };
        applied.map_err(|refusal| JournalError::Replay(refusal.to_string()))
    };
    job.account.defer_during(|| reader.replay(apply))?;
    store.set_replaying(false);
    job.attendance.set_replaying(false);
    sessions.finish_replay(job);
    job.allow_for_links();
    // Direct clients are in no entry, so what the ranks' coming and going seemed to say is no guide.
    job.occupancy.lock().reset_armed = false;
    Ok(())
}
