//! torchrun's rounds that lack nodes, as the agents that wait have reported them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::lines::span;
use super::places::Hosts;
use super::ranges::Ranges;
use super::{LISTED_MAX, RANGES_MAX, keep, seconds};
use crate::jobs::NodeStalls;

#[derive(Clone, Debug, Serialize)]
pub struct Round {
    pub arrived: usize,
    pub expected: u32,
    #[serde(flatten)]
    pub on: Hosts,
    /// Node ranks. Both are empty unless every agent has one.
    pub missing: Ranges,
    pub repeated: Ranges,
    #[serde(serialize_with = "seconds")]
    pub longest_seconds: Duration,
}

/// The oldest comes first.
pub fn incomplete(nodes: &[Arc<NodeStalls>], now: Instant) -> Vec<Round> {
    let mut rounds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        for (round, since) in &node.agents {
            let agents = rounds.entry((&round.torchrun, round.nodes)).or_default();
            agents.push((round.node, &*node.host, now - *since));
        }
    }
    let rounds = rounds.into_iter().map(|((_, expected), agents)| {
        let mut numbers: Option<Vec<_>> = agents.iter().map(|(node, ..)| *node).collect();
        numbers.iter_mut().for_each(|numbers| numbers.sort_unstable());
        let pairs = numbers.iter().flat_map(|it| it.windows(2)).filter(|pair| pair[0] == pair[1]);
        let repeated = Ranges::of_unsorted(pairs.map(|pair| pair[0]).collect());
        Round {
            arrived: agents.len(),
            expected,
            on: Hosts::of(agents.iter().map(|(_, host, _)| *host)),
            missing: numbers.map(|it| Ranges::gaps(&it, 0, expected)).unwrap_or_default(),
            repeated,
            longest_seconds: agents.iter().map(|(.., waited)| *waited).max().unwrap_or_default(),
        }
    });
    let is_short = |it: &Round| it.arrived < it.expected as usize || !it.missing.is_empty();
    let mut rounds = Vec::from_iter(rounds.filter(is_short));
    rounds.sort_by_key(|it| std::cmp::Reverse(it.longest_seconds));
    keep(&mut rounds, LISTED_MAX);
    for round in &mut rounds {
        keep(&mut round.missing.0, RANGES_MAX);
        keep(&mut round.repeated.0, RANGES_MAX);
    }
    rounds
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arrived, expected, on, missing, repeated, longest_seconds } = self;
        let waited = span(*longest_seconds);
        write!(f, "torchrun has {arrived} of {expected} nodes,{on}, after {waited}")?;
        for (nodes, what) in [(repeated, "given more than once"), (missing, "missing")] {
            match nodes.count() {
                0 => {}
                1 => write!(f, "; node rank {nodes} is {what}")?,
                _ => write!(f, "; node ranks {nodes} are {what}")?,
            }
        }
        Ok(())
    }
}
