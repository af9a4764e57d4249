//! Who is waiting for what: the store's parked waits and the polls, with the ranks that relays name.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::HashMap;
use muster_wire::relay::is_barrier_counter;
use serde::Serialize;

use super::family::show_key;
use super::lines::{counted, span};
use super::places::Placed;
use super::waits::{Survey, counter_of};
use super::{LISTED_MAX, seconds};
use crate::jobs::{Job, NodeStalls};
use crate::store::{Key, Store};

/// The clients that wait for one key.
#[derive(Clone, Debug, Serialize)]
pub struct Waiting {
    /// For a barrier, the key that counts it.
    pub key: String,
    pub is_polled: bool,
    /// 0 for polls that no relay has counted.
    pub clients: usize,
    /// Those of them that relays have named.
    #[serde(flatten)]
    pub named: Placed,
    /// A barrier's count, and the count that opens it if the server was told.
    pub arrived: Option<i64>,
    pub world_size: Option<i64>,
    #[serde(serialize_with = "seconds")]
    pub longest_seconds: Duration,
    #[serde(skip)]
    pub whole_key: Key,
}

/// The oldest comes first, since later waits tend to follow from it.
pub fn all(
    job: &Job,
    store: &Store,
    survey: &Survey,
    nodes: &[Arc<NodeStalls>],
    now: Instant,
) -> Vec<Waiting> {
    let mut polls: HashMap<Key, (usize, Instant)> =
        job.stalls().direct_polls(now).map(|(key, since)| (key.clone(), (0, since))).collect();
    let stalls =
        || nodes.iter().flat_map(|node| node.stalls.iter().map(move |it| (it, &node.host)));
    for (stall, polling) in stalls().filter_map(|(it, _)| Some((it, it.polling?))) {
        let (clients, since) = polls.entry(stall.key.clone()).or_insert((0, polling.since));
        (*clients, *since) = (*clients + polling.clients as usize, polling.since.min(*since));
    }

    let parked = survey.awaited.iter().map(|(key, it)| (it.oldest, key, it.count, false, None));
    let barriers = (survey.barriers.iter())
        .map(|(key, it)| (it.parked.oldest, key, it.parked.count, false, Some(it.world_size)));
    let polled = polls.iter().map(|(key, &(clients, since))| (since, key, clients, true, None));
    let mut all = Vec::from_iter(parked.chain(barriers).chain(polled));
    all.sort_unstable_by(|a, b| (a.0, &**a.1).cmp(&(b.0, &**b.1)));

    let describe = |(since, key, clients, is_polled, world_size): (_, &Key, _, _, Option<_>)| {
        let own = stalls().filter(|(it, _)| it.key == *key && it.polling.is_some() == is_polled);
        let named = own.flat_map(|(it, host)| it.ranks.iter().map(move |&rank| (rank, &**host)));
        let is_counter = world_size.is_some() || (is_polled && is_barrier_counter(key));
        let counter = if is_counter { Some(key.to_vec()) } else { counter_of(key) };
        let count = counter.and_then(|counter| Some((store.counter(&counter)?, counter)));
        Waiting {
            key: show_key(count.as_ref().map_or(key, |(_, counter)| counter)),
            is_polled,
            clients,
            named: Placed::of(named),
            arrived: count.map(|(arrived, _)| arrived),
            world_size,
            longest_seconds: now.saturating_duration_since(since),
            whole_key: key.clone(),
        }
    };
    all.into_iter().take(LISTED_MAX).map(describe).collect()
}

impl Waiting {
    /// A training loop that checks a flag at each step looks the same as one that waits for it.
    pub fn may_be_working(&self) -> bool {
        self.is_polled && !is_barrier_counter(&self.whole_key)
    }

    /// As in "rank 2 on node1 has waited 5s".
    pub fn who_has_waited(&self) -> String {
        let unnamed = (self.clients as u64).saturating_sub(self.named.count);
        let who = match (self.named.count, unnamed) {
            (0, 0) => "clients".into(),
            (0, _) => counted(unnamed, "client"),
            (_, 0) => self.named.to_string(),
            _ => format!("{}, and {},", self.named, counted(unnamed, "other client")),
        };
        let have = if self.named.count + unnamed == 1 { "has" } else { "have" };
        let waited = if self.is_polled { "polled" } else { "waited" };
        format!("{who} {have} {waited} {}", span(self.longest_seconds))
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (who, key) = (self.who_has_waited(), &self.key);
        match (self.arrived, self.world_size) {
            (None, _) => write!(f, "{who} for {key}"),
            (Some(count), None) => write!(f, "{who} at barrier {key}, whose count is {count}"),
            (Some(count), Some(size)) => {
                write!(f, "{who} at barrier {key}, whose count is {count} of {size}")
            }
        }
    }
}
