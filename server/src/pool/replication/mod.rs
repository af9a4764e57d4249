//! Runs the failover rules of `pool/failover/` on the admin thread, with real streams and etcd.
//!
//! `leading.rs` and `standing_by.rs` carry out the two sides' actions. Nothing that they do with
//! the state locked waits, or calls the rules again.

mod departure;
mod feed;
mod leading;
mod roles;
mod standing_by;
mod stream;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;

pub use departure::Unpaired;
pub use stream::{LEADER_HEADER, STREAM_PATH, STREAM_PROTOCOL};

use super::etcd::Etcd;
use super::failover::leader::Leader;
use super::failover::standby::Standby;
use super::failover::{CopyId, JobRef, ServerId};
use super::{Member, Outage};
use crate::jobs::{Job, JobKey};
use crate::server::{Jobs, Workers};
use feed::FeedHandle;
use standing_by::LeaderStream;
use stream::Outbox;

const TICK: Duration = Duration::from_millis(100);
/// Between two listings of the jobs, so that a storm of new ones costs few.
const LISTING_PAUSE: Duration = Duration::from_millis(5);
/// How long a server remembers that a job has left it, for requests that were already on their way.
const DEPARTED_FOR: Duration = Duration::from_secs(10);
/// Checkpoints being written at once. Each thread waits for its standby to take the bytes.
const CHECKPOINTS_MAX: usize = 4;
/// Questions to etcd at once. More would spend their time-outs waiting for a connection.
const QUESTIONS_MAX: usize = 16;

pub struct Replication {
    state: Mutex<State>,
    jobs_changed: Arc<Notify>,
    /// The same etcd, on connections that no storm of requests can queue for.
    etcd: Etcd,
    questions: Semaphore,
    checkpointers: Workers,
    /// Upgrades that need this server to have no standby, and to be none.
    upgrades: Arc<AtomicUsize>,
}

struct State {
    leader: Leader,
    standby: Standby,
    jobs: HashMap<Arc<JobRef>, Arc<Job>>,
    feeds: HashMap<Arc<JobRef>, FeedHandle>,
    /// The servers that a task is dialling, or has a stream to.
    dialled: HashSet<ServerId>,
    to_standbys: HashMap<ServerId, Outbox>,
    to_leaders: HashMap<ServerId, LeaderStream>,
    departed: VecDeque<(Instant, Arc<JobRef>)>,
    is_stopping: bool,
}

impl Replication {
    pub fn new(me: &ServerId, registry: &Jobs, etcd: Etcd) -> io::Result<Self> {
        let jobs_changed = Arc::new(Notify::new());
        let ring = jobs_changed.clone();
        registry.on_journal_change(move || ring.notify_one());
        let seed = getrandom::u64().expect("Linux has had getrandom since 3.17");
        let rng = fastrand::Rng::with_seed(seed);
        let (jobs, feeds, dialled, to_standbys, to_leaders, departed) = Default::default();
        let (leader, standby) = (Leader::new(me.clone(), rng), Standby::new(me.clone()));
        let state = State {
            leader,
            standby,
            jobs,
            feeds,
            dialled,
            to_standbys,
            to_leaders,
            departed,
            is_stopping: false,
        };
        Ok(Self {
            state: Mutex::new(state),
            jobs_changed,
            etcd,
            questions: Semaphore::new(QUESTIONS_MAX),
            checkpointers: Workers::new("checkpoint", CHECKPOINTS_MAX)?,
            upgrades: Arc::default(),
        })
    }
}

impl Member {
    pub(super) async fn run_replication(self: &Arc<Self>) {
        let ticks = async {
            loop {
                self.tick();
                sleep(TICK).await;
            }
        };
        tokio::join!(ticks, self.watch_jobs());
    }

    fn tick(self: &Arc<Self>) {
        let is_upgrading = self.replication.upgrades.load(SeqCst) > 0;
        let is_leaving = self.server.jobs.is_draining();
        self.stand_by(|standby, now| {
            standby.set_resigning(is_upgrading || is_leaving);
            standby.handle_tick(now);
        });
        let members = self.possible_standbys();
        self.lead(|leader, now| {
            leader.set_members(members, now);
            leader.set_paused(is_upgrading, now);
            leader.handle_tick(now);
        });
        if is_leaving && self.etcd().is_ok() {
            self.move_jobs_away();
        }
        self.dial_all();
        let departed = &mut self.replication.state.lock().departed;
        departed.drain(..departed.partition_point(|(at, _)| at.elapsed() >= DEPARTED_FOR));
    }

    fn possible_standbys(&self) -> BTreeMap<ServerId, bool> {
        let mut members: BTreeMap<_, _> =
            self.others_last_known().into_iter().map(|it| (it.id, false)).collect();
        for server in self.servers_listed.lock().iter() {
            let takes_copies = server.presence.is_some_and(|it| it.takes_jobs);
            members.entry(server.peer.id.clone()).and_modify(|it| *it = takes_copies);
        }
        members
    }

    async fn watch_jobs(self: &Arc<Self>) {
        loop {
            if let Ok(jobs) = self.with_jobs(|jobs| jobs.journaled()).await {
                self.note_jobs(jobs);
            }
            sleep(LISTING_PAUSE).await;
            self.replication.jobs_changed.notified().await;
        }
    }

    fn note_jobs(self: &Arc<Self>, jobs: Vec<Arc<Job>>) {
        let named = |job: Arc<Job>| (Arc::new(JobRef { key: job.key(), id: job.id_text() }), job);
        let live: HashMap<_, _> = jobs.into_iter().map(named).collect();
        let mut state = self.replication.state.lock();
        let added = Vec::from_iter(live.keys().filter(|it| !state.jobs.contains_key(*it)).cloned());
        let mut ended = std::mem::replace(&mut state.jobs, live);
        ended.retain(|job, _| !state.jobs.contains_key(job));
        drop(state);
        self.lead(|leader, now| {
            ended.keys().for_each(|job| leader.handle_ended(job, now));
            added.into_iter().for_each(|job| leader.add(job, now));
        });
        self.dial_all();
    }

    /// Fails if a job of this name may be about to be live here. Ask before looking for the job.
    pub fn check_not_arriving(&self, job_key: &JobKey) -> Result<(), Outage> {
        match self.replication.state.lock().standby.is_awaiting(job_key) {
            true => Err(Outage::moving()),
            false => Ok(()),
        }
    }

    /// Whether such a job may be on its way here, or has only just left. Its absence then proves
    /// nothing.
    pub fn is_moving(&self, is_meant: impl Fn(&JobRef) -> bool) -> bool {
        let state = self.replication.state.lock();
        state.standby.arriving().chain(state.departed.iter().map(|(_, job)| &**job)).any(is_meant)
    }

    /// Whether a job that is live here may be another server's by now.
    pub fn is_in_doubt<O>(&self, job: &muster_api::Job<O>) -> bool {
        let job = JobRef { key: JobKey::new(job.full_name(), &job.tenant), id: job.id.clone() };
        self.replication.state.lock().leader.is_in_doubt(&job)
    }

    pub(super) fn is_bound(&self, job: &JobRef) -> bool {
        self.replication.state.lock().leader.is_bound(job)
    }

    pub(super) fn recorded_copy(&self, job: &JobRef) -> Option<CopyId> {
        self.replication.state.lock().leader.recorded_copy(job)
    }

    pub(super) fn has_copy(&self, copy: CopyId) -> bool {
        self.replication.state.lock().standby.has(copy)
    }

    /// Of other servers' jobs.
    pub fn copies(&self) -> usize {
        self.replication.state.lock().standby.copies()
    }
}
