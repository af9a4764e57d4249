//! What relays' reports mean for their job. Unlike what keys suggest, they are fact.

use std::cmp::Reverse;
use std::time::Instant;

use parking_lot::Mutex;

use super::nodes::{Nodes, SharedNode};
use crate::jobs::{
    Findings, Job, Placement, ProtocolState, Ranges, RankStatus, RelayedRanks, Sessions, ago,
    counted,
};
use crate::snapshot::{self as saved, Clock, Unfit};

impl ProtocolState for Mutex<Nodes> {
    fn sessions(&self) -> Option<&dyn Sessions> {
        Some(self)
    }

    fn reset(&self, _: Instant) {
        self.lock().forget_departures();
    }

    fn diagnose(&self, job: &Job, suspects: Option<&Ranges>, now: Instant, out: &mut Findings) {
        // Not locked during the walk, which would keep reactors from linking nodes.
        let nodes = self.lock().all();
        let named = find_ranks(nodes, job, suspects, now, out);
        out.relays = self.lock().links();
        out.facts.extend(broken_links(&self.lock(), job, now));
        out.has_unnamed_ranks |= job.clients() > named;
    }

    fn save(&self, into: &mut saved::Protocols, clock: Clock) {
        into.nodes = self.lock().save(clock);
    }

    fn restore(&self, from: &mut saved::Protocols, job: &Job, clock: Clock) -> Result<(), Unfit> {
        *self.lock() = Nodes::restore(std::mem::take(&mut from.nodes), &job.account, clock)?;
        Ok(())
    }
}

fn broken_links(nodes: &Nodes, job: &Job, now: Instant) -> Option<String> {
    let (link_id, since) = nodes.broken_links().min_by_key(|(_, since)| *since)?;
    let (host, when) = (nodes.linked.get(&link_id)?.lock().host.clone(), ago(job, now - since));
    let others = match nodes.broken_links().count() - 1 {
        0 => String::new(),
        count => format!(" The same goes for {}.", counted(count, "other node")),
    };
    Some(format!("The link from {host} broke {when}, and its relay has not come back.{others}"))
}

/// Finds where each rank is, which are not connected, and which of the `suspects` are. Returns how
/// many connections relays have named a rank for.
fn find_ranks(
    nodes: Vec<SharedNode>,
    job: &Job,
    suspects: Option<&Ranges>,
    now: Instant,
    out: &mut Findings,
) -> u64 {
    use RankStatus::{Connected, CutOff, Disconnected, NotConnected, Unreported};
    let Findings { relayed_ranks: findings, placements, .. } = out;
    let mut named = 0;
    for node in nodes {
        let node = node.lock();
        let host = placements.hosts.len() as u32;
        placements.hosts.push(node.host.clone());
        placements.ranks.extend(node.ranks.iter().map(|it| Placement {
            rank: it.rank,
            host,
            is_connected: it.connections > 0,
        }));
        named += node.ranks.iter().map(|reported| u64::from(reported.connections)).sum::<u64>();
        for state in [NotConnected, CutOff, Disconnected, Connected] {
            let is_of_note =
                |rank| state != Connected || suspects.is_some_and(|it| it.contains(rank));
            let alike =
                || node.ranks.iter().filter(|it| node.status(it) == state && is_of_note(it.rank));
            let ranks = Ranges::of(alike().map(|it| it.rank));
            if !ranks.is_empty() {
                let seconds_ago = alike()
                    .filter_map(|it| Some(node.departures.get(&it.rank)?.at))
                    .min()
                    .map(|at| now - at);
                let (host, count) = (Some(node.host.clone()), ranks.count());
                findings.push(RelayedRanks { host, ranks, count, state, seconds_ago });
            }
        }
    }
    placements.ranks.sort_unstable_by_key(|it| it.rank);
    if let (false, Some(world)) = (placements.ranks.is_empty(), job.ranks()) {
        let reported = Vec::from_iter(placements.ranks.iter().map(|it| it.rank));
        let ranks = Ranges::gaps(&reported, 0, world);
        let count = ranks.count();
        let unreported =
            RelayedRanks { host: None, ranks, count, state: Unreported, seconds_ago: None };
        findings.extend((count > 0).then_some(unreported));
    }
    findings.sort_by_key(|it| (it.state, Reverse(it.seconds_ago), it.ranks.0[0]));
    named
}
