//! Waits that the store cannot show by itself: whose they are, polls, and torchrun's rounds.
//!
//! None of it is journaled or handed over, since those who wait keep saying so.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_wire::relay::{AwaitedRound, Notice, is_barrier_counter};

use super::{Diagnosis, Job, Registry, Runtime, longest_wait};
use crate::accounts::Charge;
use crate::store::{Key, Wakes};

/// No account pays for these, so there are few.
const DUPLICATES_MAX: usize = 64;
const DIRECT_POLLS_MAX: usize = 16;
/// A poll by a client with no relay is over once it has not been noted for this long.
const DIRECT_POLL_SILENCE: Duration = Duration::from_secs(5);
/// Nodes whose launchers say that their job is stuck. Those of a larger job share a log.
const NODES_TOLD_MAX: usize = 64;

/// Clients of one node that have waited for one key for a while.
#[derive(Clone)]
pub struct Stall {
    pub key: Key,
    pub ranks: Vec<u32>,
    /// `None` if they are parked, since the store then knows.
    pub polling: Option<Polling>,
}

#[derive(Clone, Copy)]
pub struct Polling {
    /// 0 if they have no relay to count them.
    pub clients: u32,
    pub since: Instant,
}

pub struct NodeStalls {
    pub host: String,
    pub stalls: Vec<Stall>,
    pub agents: Vec<(AwaitedRound, Instant)>,
    pub _charge: Charge,
}

#[derive(Default)]
pub struct Stalls {
    /// By the link's id. A diagnosis shares them, so that it holds the lock only briefly.
    pub(super) nodes: BTreeMap<usize, Arc<NodeStalls>>,
    /// When each node's oldest poll or round began, so that finding the oldest takes no walk.
    beginnings: BTreeSet<(Instant, usize)>,
    /// When each key was first and last noted.
    direct_polls: Vec<(Key, Instant, Instant)>,
    /// The rank and host of each launcher that was turned away because another has its rank.
    pub(super) duplicates: BTreeSet<(u32, String)>,
    /// Once the job has been stuck: its headline, and the links that have yet to get it.
    announcement: Option<(String, BTreeSet<usize>)>,
}

impl NodeStalls {
    fn beginning(&self) -> Option<Instant> {
        // A program may poll any other key as it works.
        let barriers = self.stalls.iter().filter(|it| is_barrier_counter(&it.key));
        let polls = barriers.filter_map(|it| Some(it.polling?.since));
        polls.chain(self.agents.iter().map(|(_, since)| *since)).min()
    }
}

impl Stalls {
    pub fn insert(&mut self, link_id: usize, node: NodeStalls) {
        self.remove(link_id);
        self.beginnings.extend(node.beginning().map(|since| (since, link_id)));
        self.nodes.insert(link_id, node.into());
    }

    pub fn remove(&mut self, link_id: usize) {
        if let Some(since) = self.nodes.remove(&link_id).and_then(|node| node.beginning()) {
            self.beginnings.remove(&(since, link_id));
        }
    }

    pub fn note_direct_poll(&mut self, key: &[u8], now: Instant) {
        self.direct_polls.retain(|(_, _, last)| now < *last + DIRECT_POLL_SILENCE);
        if let Some((_, _, last)) = self.direct_polls.iter_mut().find(|it| *it.0 == *key) {
            *last = now;
        } else if self.direct_polls.len() < DIRECT_POLLS_MAX {
            self.direct_polls.push((key.into(), now, now));
        }
    }

    /// Each one's key, and when it began.
    pub(super) fn direct_polls(&self, now: Instant) -> impl Iterator<Item = (&Key, Instant)> {
        let current = self.direct_polls.iter().filter(move |it| now < it.2 + DIRECT_POLL_SILENCE);
        current.map(|(key, first, _)| (key, *first))
    }

    /// When the oldest poll or incomplete round began.
    pub(super) fn oldest(&self, now: Instant) -> Option<Instant> {
        let reported = self.beginnings.first().map(|(since, _)| *since);
        self.direct_polls(now).map(|(_, since)| since).chain(reported).min()
    }

    pub fn note_claim(&mut self, rank: u32, host: &str, is_duplicate: bool) {
        if is_duplicate && self.duplicates.len() < DUPLICATES_MAX {
            self.duplicates.insert((rank, host.into()));
        } else if !is_duplicate && !self.duplicates.is_empty() {
            self.duplicates.remove(&(rank, host.into()));
        }
    }

    pub fn take_notice(&mut self, link_id: usize) -> Option<Notice> {
        let (headline, untold) = self.announcement.as_mut()?;
        untold.remove(&link_id).then(|| Notice::Stuck(headline.clone()))
    }
}

impl<R: Runtime> Registry<R> {
    /// Gives the job's launchers its headline, the first time that it is stuck.
    pub(super) fn announce_if_stuck(&self, job: &Job) {
        let (now, stuck_after) = (self.runtime.now(), self.settings.stuck_after);
        if job.launchers().count() == 0
            || job.stalls().announcement.is_some()
            || longest_wait(job, now).is_none_or(|longest| longest < stuck_after)
        {
            return;
        }
        // A job that has failed may panic here, and the sweep must go on to the others.
        let diagnose = || Diagnosis::of(job, stuck_after, now, self.runtime.wall_clock());
        let Some(diagnosis) = catch_unwind(AssertUnwindSafe(diagnose)).ok().filter(|it| it.stuck)
        else {
            return;
        };
        let launchers = job.launchers();
        let links = launchers.links.iter().filter(|(_, link)| !link.granted.is_empty());
        let (untold, mut wakes): (_, Wakes) =
            links.take(NODES_TOLD_MAX).map(|(&link_id, link)| (link_id, link.wake)).unzip();
        drop(launchers);
        job.stalls().announcement = Some((diagnosis.headline, untold));
        job.sessions().route(&mut wakes);
        self.runtime.wake(wakes, Vec::new());
    }
}
