//! Launches that can never start: their ranks disagree on the world's size, or share a number.

use std::collections::BTreeMap;

use serde::Serialize;

use super::LISTED_MAX;
use super::places::{Placed, Placements};
use super::ranges::Ranges;
use crate::jobs::Job;
use crate::store::Store;

/// The shim counts each rank's calls of `init_process_group` in `<INITS><size><ENTERED><rank>`.
const INITS: &[u8] = b"/muster/inits/";
const ENTERED: &str = "/entered/";

/// The ranks that gave one size to `init_process_group`.
#[derive(Clone, Debug, Serialize)]
pub struct WorldSize {
    pub size: u32,
    #[serde(flatten)]
    pub given_by: Placed,
}

/// Empty unless they disagree, with each other or with the job. The rarest comes first.
pub fn world_sizes(store: &Store, ranks: Option<u32>, placements: &Placements) -> Vec<WorldSize> {
    let mut sizes: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    store.visit(|view| {
        if let Some((size, rank)) = entry(view.name()).filter(|_| view.has_value())
            && (sizes.len() < LISTED_MAX || sizes.contains_key(&size))
        {
            sizes.entry(size).or_default().push(rank);
        }
    });
    let sizes = Vec::from_iter(sizes.into_iter().map(|(size, it)| (size, Ranges::of_unsorted(it))));
    let is_short = |(size, came): &(u32, Ranges)| came.count() < u64::from(*size);
    // Every rank of the job has come, and they wait for more.
    let is_too_large = |came: &Ranges| ranks.is_some_and(|ranks| came.0 == [[0, ranks - 1]]);
    // A program may init again with another size, so that alone is no disagreement.
    let is_rival = |own: &(u32, Ranges), other: &(u32, Ranges)| {
        own.0 != other.0 && (is_short(other) || !own.1.overlaps(&other.1))
    };
    let disagree = (sizes.iter().filter(|it| is_short(it)))
        .any(|own| is_too_large(&own.1) || sizes.iter().any(|other| is_rival(own, other)));
    let sizes = sizes.into_iter().filter(|_| disagree);
    let mut sizes = Vec::from_iter(
        sizes.map(|(size, came)| WorldSize { size, given_by: placements.place(came) }),
    );
    sizes.sort_by_key(|it| it.given_by.count);
    sizes
}

fn entry(key: &[u8]) -> Option<(u32, u32)> {
    let (size, rank) = str::from_utf8(key.strip_prefix(INITS)?).ok()?.split_once(ENTERED)?;
    size.parse().ok().zip(rank.parse().ok())
}

/// The ranks that are connected from several nodes, or that a second launcher has asked for.
pub fn duplicates(job: &Job, placements: &Placements) -> Option<Placed> {
    let turned_away = job.stalls().duplicates.clone();
    let asked_for = Ranges::of_unsorted(turned_away.iter().map(|(rank, _)| *rank).collect());
    let mut holders = Vec::new();
    if !asked_for.is_empty() {
        for link in job.launchers().links.values() {
            let held = link.granted.values().flatten().filter(|&&rank| asked_for.contains(rank));
            holders.extend(held.map(|&rank| (rank, link.host.clone())));
        }
    }
    // Once the first has gone, the second was only a retry.
    let held = Ranges::of_unsorted(holders.iter().map(|(rank, _)| *rank).collect());
    let launched = turned_away.iter().filter(|(rank, _)| held.contains(*rank)).chain(&holders);

    let shared = placements.ranks.chunk_by(|a, b| a.rank == b.rank);
    let shared = shared.filter(|alike| alike.iter().filter(|it| it.is_connected).count() > 1);
    let connected = shared.flatten().filter(|it| it.is_connected);
    let all = launched.map(|(rank, host)| (*rank, &**host));
    Some(Placed::of(all.chain(connected.map(|it| placements.with_host(it)))))
        .filter(|it| it.count > 0)
}
