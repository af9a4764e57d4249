//! What a job's parked waits say: which keys are awaited, and how full the barriers are.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use ahash::HashMap;
use serde::Serialize;

use super::family::{Family, show_key};
use super::seconds;
use crate::jobs::Job;
use crate::store::{BarrierView, Key, Parked, Store};

/// Awaited keys and barriers that one diagnosis looks at. It is a sample of any more than these.
const KEYS_MAX: usize = 1 << 16;

/// PyTorch builds barriers out of a counter and a key that the last arrival sets. These are the
/// ending of that key, and what replaces the ending to name the counter.
const COUNTER_BARRIERS: [(&[u8], &[u8]); 2] =
    [(b"/last_member", b"/num_members"), (b":last_worker", b"")];

/// How long the job's oldest parked wait, poll, or unfinished gathering or round has lasted.
pub fn longest_wait(job: &Job, now: Instant) -> Option<Duration> {
    let gatherings = job.gatherings(now).into_iter().map(|it| it.longest_seconds);
    let parked = job.store().oldest_wait();
    let reported = job.stalls().oldest(now);
    gatherings.chain(parked.into_iter().chain(reported).map(|oldest| now - oldest)).max()
}

/// The counter of the barrier that `key` would open.
pub fn counter_of(key: &[u8]) -> Option<Vec<u8>> {
    let mut kinds = COUNTER_BARRIERS.iter();
    kinds.find_map(|(ending, instead)| Some([key.strip_suffix(*ending)?, instead].concat()))
}

#[derive(Default)]
pub struct Survey {
    pub awaited: Vec<(Key, Parked)>,
    pub barriers: Vec<(Key, BarrierView)>,
}

/// One awaited key, or several of one family.
#[derive(Clone, Debug, Serialize)]
pub struct Awaited {
    /// For several, their family.
    pub key: String,
    pub keys: usize,
    /// A wait on several of the keys counts for each.
    pub waiters: usize,
    #[serde(serialize_with = "seconds")]
    pub longest_seconds: Duration,
    /// The longest awaited of them.
    #[serde(skip)]
    pub example: Key,
}

#[derive(Clone, Debug, Serialize)]
pub struct Barrier {
    pub key: String,
    pub arrived: Option<i64>,
    /// Unknown for a barrier that clients build out of a counter.
    pub world_size: Option<i64>,
    pub waiters: usize,
    #[serde(serialize_with = "seconds")]
    pub longest_seconds: Duration,
}

impl Survey {
    pub fn of(store: &Store) -> Self {
        let mut survey = Self::default();
        if !store.has_waits() {
            return survey;
        }
        store.visit(|view| {
            if survey.awaited.len() < KEYS_MAX {
                survey.awaited.extend(view.waiters().map(|parked| (view.key(), parked)));
            }
            if survey.barriers.len() < KEYS_MAX {
                survey.barriers.extend(view.barrier().map(|barrier| (view.key(), barrier)));
            }
        });
        // Hash order would make two diagnoses of one state differ.
        survey.awaited.sort_unstable_by(|a, b| (a.1.oldest, &*a.0).cmp(&(b.1.oldest, &*b.0)));
        survey.awaited.dedup_by(|a, b| a.0 == b.0);
        survey.barriers.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        survey.barriers.dedup_by(|a, b| a.0 == b.0);
        survey
    }

    /// By family, the most awaited first.
    pub fn awaited(&self, now: Instant) -> Vec<Awaited> {
        let mut groups: Vec<Awaited> = Vec::new();
        let mut by_family = HashMap::default();
        for (key, parked) in &self.awaited {
            let family = Family::candidates(key).next();
            let index =
                family.map_or(groups.len(), |it| *by_family.entry(it).or_insert(groups.len()));
            match (groups.get_mut(index), family) {
                (Some(group), Some(family)) => {
                    if group.keys == 1 {
                        group.key = family.show();
                    }
                    group.keys += 1;
                    group.waiters += parked.count;
                }
                _ => groups.push(Awaited {
                    key: show_key(key),
                    keys: 1,
                    waiters: parked.count,
                    longest_seconds: now - parked.oldest,
                    example: key.clone(),
                }),
            }
        }
        groups.sort_by_key(|group| Reverse(group.waiters));
        groups
    }

    /// The most awaited first.
    pub fn barriers(&self, store: &Store, now: Instant) -> Vec<Barrier> {
        let describe = |key: &[u8], arrived, world_size, parked: Parked| Barrier {
            key: show_key(key),
            arrived,
            world_size,
            waiters: parked.count,
            longest_seconds: now - parked.oldest,
        };
        let native = self.barriers.iter();
        let native =
            native.map(|(key, it)| describe(key, it.arrived, Some(it.world_size), it.parked));
        let built = self.awaited.iter().filter_map(|(key, parked)| {
            let counter = counter_of(key)?;
            Some(describe(&counter, Some(store.counter(&counter)?), None, *parked))
        });
        let mut barriers: Vec<_> = native.chain(built).collect();
        barriers.sort_by(|a, b| (b.waiters, &a.key).cmp(&(a.waiters, &b.key)));
        barriers
    }
}
