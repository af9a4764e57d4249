//! Starting a job's journal, and keeping its file short.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::live_job::EndReason;
use super::recovery::RecoveryCounts;
use super::{Job, JobKey, JobRequest, Registry, Runtime, Summary};
use crate::accounts::Resource;
use crate::journal::{Checkpoint, Folder, Follower, JournalFile, Turn, is_due_for_checkpoint};
use crate::snapshot::Clock;
use crate::store::Saver;

/// The registry waits this many rounds of the reactors for a moment between two requests.
const TURN_TRIES_MAX: usize = 1000;
/// After a file could not be written.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Journals {
    /// A lone server's.
    pub folder: OnceLock<Folder>,
    /// A pool's.
    on_change: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub counts: RecoveryCounts,
}

pub struct Journaled {
    pub job: Arc<Job>,
    /// No file is begun before then. `None` while one is being written.
    next_file_at: Option<Instant>,
}

impl Journaled {
    pub fn new(job: Arc<Job>, now: Instant) -> Self {
        Self { job, next_file_at: Some(now) }
    }
}

impl Journals {
    pub fn note_change(&self) {
        self.on_change.get().into_iter().for_each(|notify| notify());
    }
}

impl<R: Runtime> Registry<R> {
    /// From now on, relayed jobs get files in `folder`.
    pub fn keep_journals_in(&self, folder: Folder) {
        self.journals.folder.set(folder).ok();
    }

    /// From now on, relayed jobs get journals to [follow](Registry::follow). `notify` is called, on
    /// any thread, when there is a new one or one has ended.
    pub fn on_journal_change(&self, notify: impl Fn() + Send + Sync + 'static) {
        self.journals.on_change.set(Box::new(notify)).ok();
    }

    pub fn journaled(&self) -> Vec<Arc<Job>> {
        self.table.lock().journaled.values().map(|it| it.job.clone()).collect()
    }

    /// Turns the journal on if this is the job's first relayed launcher.
    pub(super) fn protect(&self, summary: Summary, request: &JobRequest) -> Summary {
        let Journals { folder, on_change, .. } = &self.journals;
        if !request.launch.as_ref().is_some_and(|launch| launch.relayed)
            || (folder.get().is_none() && on_change.get().is_none())
        {
            return summary;
        }
        let job_key = JobKey::new(summary.full_name(), &summary.tenant);
        let job = self.table.lock().live.get(&job_key).map(|it| it.job.clone());
        let Some(job) = job.filter(|job| job.journal.turn_on()) else { return summary };
        // A reactor may be serving it without the turn.
        if job.account.used(Resource::Connections) > 0 {
            self.runtime.synchronize();
        }
        self.transact(|transaction| {
            let journaled = Journaled::new(job.clone(), transaction.now);
            transaction
                .table
                .journaled
                .extend((!job.has_ended()).then_some((job.spec.id, journaled)));
        });
        self.journals.note_change();
        self.renew_file(&job);
        Summary { protection: job.journal.status().protection().into(), ..summary }
    }

    /// The job as it stands, and all that happens to it from then on. The job is paused while its
    /// keys are listed. `None` if it has ended, or stays within one request for long.
    pub fn follow(
        &self,
        job: &Arc<Job>,
        on_blocks: impl Fn() + Send + Sync + 'static,
    ) -> Option<(Checkpoint, Follower)> {
        let turn = self.await_turn(job)?;
        let (clock, table) = (Clock(self.runtime.now()), self.table.lock());
        let terms = table.live.get(&job.key()).filter(|it| Arc::ptr_eq(&it.job, job))?.terms(clock);
        drop(table);
        let (follower, confirmed) = turn.follow(on_blocks);
        self.runtime.wake(Vec::new(), confirmed);
        let saved = terms.save_with(job, Saver::new(job.store(), clock), None).ok()?;
        Some((Checkpoint { position: job.journal.position(), job: saved }, follower))
    }

    /// `None` if the job has ended, or stays within one request for long.
    fn await_turn<'a>(&self, job: &'a Job) -> Option<Turn<'a>> {
        let take_turn = |_| {
            job.journal.take_turn(None).or_else(|| {
                self.runtime.synchronize();
                None
            })
        };
        (0..TURN_TRIES_MAX).take_while(|_| !job.has_ended()).find_map(take_turn)
    }

    /// Has the journal's copies take what a call to the job API has recorded, before it is answered.
    pub(super) fn commit_journal(&self, job: &Job) {
        let Some(mut turn) = self.await_turn(job) else { return };
        turn.commit();
        let position = job.journal.position();
        drop(turn);
        self.runtime.wake(Vec::new(), job.journal.flush());
        self.runtime.await_standby(&|| job.journal.is_confirmed(position) || job.has_ended());
    }

    /// The job's standby has everything up to `position`.
    pub fn confirm(&self, job: &Job, position: u64) {
        self.runtime.wake(Vec::new(), job.journal.confirm(position));
    }

    /// The job's replies no longer wait for a standby.
    pub fn release_replies(&self, job: &Job) {
        self.runtime.wake(Vec::new(), job.journal.release());
    }

    /// For a job that its standby has taken over. The replies that it holds are never sent.
    pub fn end_as_moved(&self, job_key: &JobKey, id: &str) {
        self.transact(|transaction| {
            if transaction.table.live.get(job_key).is_some_and(|it| it.job.id_text() == id) {
                self.end_job(transaction, job_key, EndReason::Moved);
            }
        });
    }

    pub fn end_overdue_sessions(&self, job: &Job) {
        let Some(mut turn) = job.journal.take_turn(None) else { return };
        let mut wakes = job.sessions().end_overdue(job, self.runtime.now());
        turn.commit();
        drop(turn);
        job.sessions().route(&mut wakes);
        self.runtime.wake(wakes, job.journal.flush());
    }

    pub(super) fn close_journals<'a>(&self, ended: impl Iterator<Item = &'a Job>) {
        for job in ended.filter(|job| job.journal.is_on()) {
            job.journal.close();
            self.journals.note_change();
        }
    }

    /// Gives a new file to each job that lacks one, or whose file has grown long.
    pub(super) fn renew_journal_files(&self) {
        for job in self.journaled() {
            let since_checkpoint = job.journal.file_bytes_since_checkpoint();
            if since_checkpoint.is_none_or(|it| is_due_for_checkpoint(it, &job.account)) {
                self.renew_file(&job);
            }
        }
    }

    fn renew_file(&self, job: &Arc<Job>) {
        let (Some(folder), id) = (self.journals.folder.get(), job.spec.id) else { return };
        let begin = |it: &mut Journaled| it.next_file_at.take_if(|at| *at <= self.runtime.now());
        if self.table.lock().journaled.get_mut(&id).and_then(begin).is_none() {
            return;
        }
        let written = self.follow(job, || {}).map(|(checkpoint, follower)| {
            job.journal.replace_file(folder.create(id, &checkpoint)?, follower)
        });
        let mut pause = Duration::ZERO;
        if let Some(Err(error)) = written {
            let (folder, job_name) = (folder.0.display().to_string(), job.name());
            let fault = format!("cannot write to {folder}: {error}");
            if job.journal.status().fault.replace(fault).is_none() {
                tracing::error!(target: "lifecycle", job = job_name, folder, %error, "cannot write a journal; check state_dir");
            }
            pause = RETRY_PAUSE;
        }
        let next = Some(self.runtime.now() + pause);
        self.table.lock().journaled.entry(id).and_modify(|it| it.next_file_at = next);
    }

    /// After an upgrade, goes on with the files of the process before. Housekeeping replaces those
    /// that cannot be used.
    pub fn adopt_journal_files(&self) {
        let Some(folder) = self.journals.folder.get() else { return };
        for job in self.journaled() {
            let file = JournalFile::open(&folder.path_of(job.spec.id)).ok();
            let file = file.filter(|file| file.position() == job.journal.position());
            file.into_iter().for_each(|file| job.journal.adopt_file(file));
        }
    }

    /// For a server that is stopping, so that its journals outlast a reboot.
    pub fn sync_journal_files(&self) {
        for job in self.journaled() {
            if let Err(error) = job.journal.sync_file() {
                tracing::error!(target: "lifecycle", job = job.name(), %error, "cannot sync a journal");
            }
        }
    }
}
