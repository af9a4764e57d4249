//! Each job's share of one reactor, and the rotation that keeps jobs from stalling each other.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use ahash::HashMap;
use slab::Slab;

use super::connection::Connection;
use super::dials::Dials;
use super::intake::Intake;
use super::listener::Listener;
use super::platform::Platform;
use crate::jobs::{Job, JobId};
use crate::store::Address;

/// What one reactor has of a job.
pub struct LocalJob<P: Platform> {
    pub job: Arc<Job>,
    /// On the job's home reactor.
    pub listener: Option<Listener<P>>,
    /// The indices of its connections. A hash table's order would spoil the replay of a seed.
    pub members: BTreeSet<usize>,
    /// Those with something to do, in order of arrival.
    pub ready: VecDeque<usize>,
    /// How many turns in a row the first of them has used up.
    pub streak: u32,
    /// Connections that its listener has given since its last turn.
    pub accepted: usize,
    /// Wake-ups that it has had since then.
    pub woken: usize,
    /// Those that were too many for one turn.
    pub late_wakes: VecDeque<Address>,
    /// Its journal was being written by another thread at the end of its last turn.
    pub must_flush: bool,
    pub intake: Intake,
    pub dials: Dials,
    /// Set once the job has ended, and dropped with the rest to tell whoever ended it.
    pub ending: Option<Sender<()>>,
    pub in_rotation: bool,
}

/// A job's index here is also its listener's number to the driver.
pub struct Scheduler<P: Platform> {
    slab: Slab<LocalJob<P>>,
    by_id: HashMap<JobId, usize>,
    rotation: VecDeque<usize>,
}

impl<P: Platform> Scheduler<P> {
    pub fn new() -> Self {
        Self { slab: Slab::new(), by_id: HashMap::default(), rotation: VecDeque::new() }
    }

    pub fn find(&self, job: JobId) -> Option<usize> {
        self.by_id.get(&job).copied()
    }

    /// Returns the job's index, having added it if need be.
    pub fn open(&mut self, job: Arc<Job>) -> usize {
        let index = *self.by_id.entry(job.spec.id).or_insert_with(|| {
            self.slab.insert(LocalJob {
                job,
                listener: None,
                members: BTreeSet::new(),
                ready: VecDeque::new(),
                streak: 0,
                accepted: 0,
                woken: 0,
                late_wakes: VecDeque::new(),
                must_flush: false,
                intake: Intake::default(),
                dials: Dials::default(),
                ending: None,
                in_rotation: false,
            })
        });
        self.schedule(index);
        index
    }

    pub fn iter(&self) -> impl Iterator<Item = &LocalJob<P>> {
        self.slab.iter().map(|(_, local)| local)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut LocalJob<P>> {
        self.slab.iter_mut().map(|(_, local)| local)
    }

    /// Gives the job a turn, if it is still there, and returns it.
    pub fn wake(&mut self, index: usize) -> Option<&mut LocalJob<P>> {
        self.slab.contains(index).then(|| self.schedule(index))?;
        self.slab.get_mut(index)
    }

    #[inline]
    fn schedule(&mut self, index: usize) {
        if !std::mem::replace(&mut self.slab[index].in_rotation, true) {
            self.rotation.push_back(index);
        }
    }

    /// Puts a connection in its job's queue, unless it is there already.
    #[inline]
    pub fn enqueue(&mut self, connection: &mut Connection<P>) {
        if !std::mem::replace(&mut connection.queued, true) {
            self.slab[connection.job_index].ready.push_back(connection.token.index());
            self.schedule(connection.job_index);
        }
    }

    pub fn waiting(&self) -> usize {
        self.rotation.len()
    }

    /// The job whose turn it is. Pass it to [`Scheduler::end_turn`] afterwards.
    pub fn begin_turn(&mut self) -> Option<usize> {
        self.rotation.pop_front()
    }

    /// Sends a job with work left to the back of the rotation, and removes one with nothing here.
    pub fn end_turn(&mut self, index: usize) {
        let local = &mut self.slab[index];
        local.in_rotation = !local.ready.is_empty()
            || local.must_flush
            || !local.late_wakes.is_empty()
            || local.dials.can_start()
            || local.intake.is_limited();
        if local.in_rotation {
            self.rotation.push_back(index);
        } else if local.members.is_empty() && local.dials.is_empty() && local.listener.is_none() {
            self.by_id.remove(&self.slab.remove(index).job.spec.id);
        }
    }
}

impl<P: Platform> Index<usize> for Scheduler<P> {
    type Output = LocalJob<P>;

    fn index(&self, index: usize) -> &LocalJob<P> {
        &self.slab[index]
    }
}

impl<P: Platform> IndexMut<usize> for Scheduler<P> {
    fn index_mut(&mut self, index: usize) -> &mut LocalJob<P> {
        &mut self.slab[index]
    }
}
