//! A roster: counts and grids of everything, and rows for the worst hosts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_api::{Grid, RankGroup, Roster, RosterHost};

use super::census::{Census, HostView, State};
use super::faults::LATE_MILLIS;
use super::seconds;

/// Unless the query has a `limit`.
pub const HOSTS_LISTED: usize = 64;
pub const HOSTS_LISTED_MAX: usize = 16_384;
const CELLS_MAX: u64 = 1024;
/// For a host, and for a group. The counts cover everything.
const GROUPS_MAX: usize = 16;
const RANGES_MAX: usize = 16;

#[derive(Default)]
pub struct RosterQuery {
    /// Part of a name.
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub offset: usize,
    pub limit: usize,
}

/// From `start` up to but not including `end`.
struct Span {
    start: u64,
    end: u64,
    state: State,
}

pub fn of(census: &Census, query: &RosterQuery) -> Roster {
    let ranks = rank_spans(census);
    let hosts = (0..).zip(&census.hosts);
    let hosts =
        Vec::from_iter(hosts.map(|(at, it)| Span { start: at, end: at + 1, state: it.state }));

    let has_rank = |host: &HostView, rank| {
        host.runs.iter().any(|run| (run.range[0]..=run.range[1]).contains(&rank))
    };
    let mut matching = Vec::from_iter(census.hosts.iter().filter(|host| {
        query.takes_name(&host.name) && query.rank.is_none_or(|rank| has_rank(host, rank))
    }));
    let lateness = |host: &HostView| Some(host.late_millis).filter(|&it| it >= LATE_MILLIS);
    matching.sort_by_key(|host| (host.state as usize, Reverse(lateness(host))));
    let (listed, hosts_omitted) = query.page(matching);
    Roster {
        ranks_by_state: counts(&ranks),
        hosts_by_state: counts(&hosts),
        rank_grid: grid(&ranks),
        host_grid: grid(&hosts),
        hosts: listed.into_iter().map(row).collect(),
        hosts_omitted,
    }
}

impl RosterQuery {
    /// For the roster that an ended job has kept.
    pub fn narrow(&self, mut kept: Roster) -> Roster {
        kept.hosts.retain(|it| {
            self.takes_name(&it.host) && self.rank.is_none_or(|rank| it.has_rank(rank))
        });
        let (hosts, omitted) = self.page(kept.hosts);
        Roster { hosts, hosts_omitted: kept.hosts_omitted + omitted, ..kept }
    }

    fn takes_name(&self, name: &str) -> bool {
        self.host.as_ref().is_none_or(|part| name.contains(part))
    }

    /// With how many come after it.
    fn page<T>(&self, all: Vec<T>) -> (Vec<T>, u64) {
        let after = all.len().saturating_sub(self.offset).saturating_sub(self.limit);
        (all.into_iter().skip(self.offset).take(self.limit).collect(), after as u64)
    }
}

/// Each of the job's ranks once, in order. The work does not grow with the gaps.
fn rank_spans(census: &Census) -> Vec<Span> {
    let mut runs = Vec::from_iter(census.hosts.iter().flat_map(|host| &host.runs));
    runs.sort_by_key(|run| (run.range[0], run.state as usize));
    let (mut spans, mut next) = (Vec::new(), 0);
    let mut reach = |end: u64, state| {
        if end > next {
            spans.push(Span { start: std::mem::replace(&mut next, end), end, state });
        }
    };
    for run in runs {
        reach(run.range[0].into(), State::Unreported);
        reach(u64::from(run.range[1]) + 1, run.state);
    }
    reach(census.ranks, State::Unreported);
    spans
}

fn counts(spans: &[Span]) -> BTreeMap<String, u64> {
    let mut counts = [0; State::ALL.len()];
    spans.iter().for_each(|span| counts[span.state as usize] += span.end - span.start);
    let named = State::ALL.iter().zip(counts).map(|(state, count)| (state.label().into(), count));
    named.filter(|&(_, count)| count > 0).collect()
}

/// `spans` follow each other from 0.
fn grid(spans: &[Span]) -> Grid {
    let total = spans.last().map_or(0, |span| span.end);
    let per_cell = total.div_ceil(CELLS_MAX).max(1);
    let mut cells = vec![State::Succeeded; total.div_ceil(per_cell) as usize];
    for &Span { start, end, state } in spans {
        let touched = (start / per_cell) as usize..end.div_ceil(per_cell) as usize;
        cells[touched].iter_mut().for_each(|cell| *cell = cell.worse(state));
    }
    let runs = cells.chunk_by(State::eq).map(|run| (run[0].label().into(), run.len() as u64));
    Grid { per_cell, runs: runs.collect() }
}

fn row(host: &HostView) -> RosterHost {
    let mut groups = BTreeMap::new();
    for run in &host.runs {
        let (state, status) = (run.state, run.status);
        let new =
            || RankGroup { state: state.label().into(), status, count: 0, ranges: Vec::new() };
        let group = groups.entry((state as usize, status)).or_insert_with(new);
        group.count += u64::from(run.range[1] - run.range[0]) + 1;
        group.ranges.extend((group.ranges.len() < RANGES_MAX).then_some(run.range));
    }
    RosterHost {
        host: host.name.clone(),
        state: host.state.label().into(),
        status: host.status,
        arrived_seconds: host.arrived().map(seconds),
        late_seconds: seconds(host.late_millis),
        ranks: groups.into_values().take(GROUPS_MAX).collect(),
    }
}
