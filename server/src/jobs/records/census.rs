//! A job's hosts and ranks as they stand, from its attendance, its launchers and its relays.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::attendance::{Attendance, Host, Leaving};
use crate::jobs::{Job, RankStatus};

/// Hosts or links that are read under one hold of a lock that reactors take.
const BATCH: usize = 256;

labels! {
    /// The worst come first.
    pub enum State {
        Failed => "failed",
        Lost => "lost",
        Unreported => "unreported",
        NotConnected => "not_connected",
        Disconnected => "disconnected",
        Launched => "launched",
        Connected => "connected",
        Succeeded => "succeeded",
    }
}

impl State {
    pub fn worse(self, other: Self) -> Self {
        if (other as usize) < self as usize { other } else { self }
    }
}

/// What one relay has reported.
pub struct NodeRanks {
    pub host: String,
    pub ranks: Vec<(u32, RankStatus)>,
}

pub struct Census {
    /// By lowest rank, and then by name.
    pub hosts: Vec<HostView>,
    /// The job's size, or else up to the highest rank. It is 0 if no relay has named a rank.
    pub ranks: u64,
    pub longest_wait_millis: u64,
    pub failovers: u32,
}

pub struct HostView {
    pub name: String,
    pub noted: Host,
    pub state: State,
    pub status: Option<i32>,
    /// In order.
    pub runs: Vec<Run>,
    /// It has a rank that has never connected, and did not succeed without that.
    pub is_awaited: bool,
    pub late_millis: u64,
}

/// Consecutive ranks that are alike.
pub struct Run {
    pub range: [u32; 2],
    pub state: State,
    pub status: Option<i32>,
}

#[derive(Default)]
struct Facts {
    noted: Host,
    launchers: usize,
    is_broken: bool,
    ranks: Vec<(u32, RankStatus)>,
}

impl Census {
    pub fn of(job: &Job, now: Instant) -> Self {
        let attendance = &job.attendance;
        let has_failed = attendance.first_failure().is_some();
        // Read first, so that ranks that join during the walk do not look unnamed.
        let (clients, all) = (job.clients_ever(), gather(job));
        let has_unnamed = clients > all.values().map(|facts| facts.noted.connections).sum();
        // A rank that seems not to have come may then be one that came by another way.
        let unseen = if has_unnamed { State::Launched } else { State::NotConnected };
        let hosts = all.into_iter().map(|(name, facts)| view(name, facts, unseen, has_failed));
        let mut hosts = Vec::from_iter(hosts);
        hosts.sort_by_key(|host| host.runs.first().map_or(u32::MAX, |run| run.range[0]));
        measure_lateness(&mut hosts, attendance.age_millis(now));
        let highest = hosts.iter().filter_map(|host| Some(host.runs.last()?.range[1])).max();
        let size = job.ranks().map_or(0, u64::from);
        Self {
            hosts,
            ranks: highest.map_or(0, |highest| size.max(u64::from(highest) + 1)),
            longest_wait_millis: attendance.longest_wait_millis.load(Relaxed),
            failovers: attendance.failovers.load(Relaxed),
        }
    }
}

impl HostView {
    pub fn arrived(&self) -> Option<u64> {
        self.noted.times.came.or(self.noted.times.first_rank)
    }

    /// When its last rank connected. One that is awaited has no such time yet.
    fn ready(&self) -> Option<u64> {
        if self.is_awaited { Some(u64::MAX) } else { self.noted.times.last_rank }
    }
}

fn gather(job: &Job) -> BTreeMap<String, Facts> {
    let mut all = BTreeMap::<String, Facts>::new();
    job.attendance.for_each_host(|name, noted| all.entry(name.into()).or_default().noted = noted);
    let mut next = Some(0);
    while let Some(from) = next {
        let launchers = job.launchers();
        let links = launchers.links.range(from..).take(BATCH);
        let links = links.map(|(&id, it)| (id, it.host.clone(), it.granted.len(), it.is_broken));
        let links = Vec::from_iter(links);
        drop(launchers);
        next = links.last().and_then(|(id, ..)| id.checked_add(1));
        for (_, host, launchers, is_broken) in links.into_iter().filter(|link| link.2 > 0) {
            let facts = all.entry(host).or_default();
            facts.launchers += launchers;
            facts.is_broken |= is_broken;
        }
    }
    job.sessions().for_each_node(&mut |NodeRanks { host, ranks }| {
        all.entry(host).or_default().ranks.extend(ranks);
    });
    all
}

impl Attendance {
    pub(super) fn for_each_host(&self, mut visit: impl FnMut(&str, Host)) {
        let mut from = Unbounded::<Arc<str>>;
        loop {
            let notes = self.notes.lock();
            let hosts = notes.hosts.range((from, Unbounded)).take(BATCH);
            let hosts = Vec::from_iter(hosts.map(|(name, host)| (name.clone(), host.clone())));
            drop(notes);
            let Some((last, _)) = hosts.last() else { return };
            from = Excluded(last.clone());
            for (name, host) in hosts {
                let noted = host.lock().clone();
                visit(&name, noted);
            }
        }
    }
}

/// `unseen` is the state of a running rank that has not connected to its relay.
fn view(name: String, facts: Facts, unseen: State, has_job_failed: bool) -> HostView {
    let Facts { mut noted, launchers, is_broken, mut ranks } = facts;
    let ending = |leaving: &Leaving| match leaving.status {
        Some(0) => (State::Succeeded, Some(0)),
        Some(status) => (State::Failed, Some(status)),
        None if leaving.was_cut_off || has_job_failed => (State::Lost, None),
        None => (State::Disconnected, None),
    };
    // The first failure, or else one whose status is known.
    let telling = noted.leavings.iter().min_by_key(|it| (!it.is_failure(), it.status.is_none()));
    let of_host = telling.filter(|it| launchers == 0 || it.is_failure()).map(ending);
    let by_rank = BTreeMap::from_iter(noted.leavings.iter().filter_map(|it| Some((it.rank?, it))));

    // Two relays of one host may have named one rank.
    ranks.sort_unstable_by_key(|&(rank, status)| (rank, status != RankStatus::Connected));
    ranks.dedup_by_key(|(rank, _)| *rank);
    let (mut runs, mut is_awaited) = (Vec::<Run>::new(), false);
    for (rank, seen) in ranks {
        let is_running = launchers > 0 && seen == RankStatus::Connected;
        let left = by_rank.get(&rank).filter(|_| !is_running).map(|it| ending(it));
        let (state, status) = left.or(of_host.filter(|_| launchers == 0)).unwrap_or(match seen {
            _ if is_broken => (State::Lost, None),
            RankStatus::Connected => (State::Connected, None),
            RankStatus::CutOff => (State::Lost, None),
            RankStatus::NotConnected => (unseen, None),
            _ => (State::Disconnected, None),
        });
        is_awaited |= seen == RankStatus::NotConnected && state != State::Succeeded;
        match runs.last_mut() {
            Some(run) if (run.range[1] + 1, run.state, run.status) == (rank, state, status) => {
                run.range[1] = rank;
            }
            _ => runs.push(Run { range: [rank, rank], state, status }),
        }
    }
    let of_launchers = match of_host {
        Some((state, _)) => state,
        None if is_broken => State::Lost,
        None if launchers > 0 => State::Connected,
        None => runs.first().map_or(State::Disconnected, |run| run.state),
    };
    let state = runs.iter().map(|run| run.state).fold(of_launchers, State::worse);
    is_awaited &= unseen == State::NotConnected;
    let status = of_host.and_then(|(_, status)| status);
    noted.times.left.take_if(|_| launchers > 0);
    HostView { name, noted, state, status, runs, is_awaited, late_millis: 0 }
}

/// Launchers and ranks are compared apart. Every node's ranks wait for rank 0's launcher, so if that
/// is late, the ranks' times alone would show nothing.
fn measure_lateness(hosts: &mut [HostView], now: u64) {
    let median = |time: fn(&HostView) -> Option<u64>| {
        let mut times = Vec::from_iter(hosts.iter().filter_map(time));
        // The lower one, so that of two hosts the second is late.
        let middle = times.len().checked_sub(1)? / 2;
        Some(*times.select_nth_unstable(middle).1)
    };
    let (usual_arrival, usual_ready) = (median(HostView::arrived), median(HostView::ready));
    let behind = |time: Option<u64>, usual| time.zip(usual).map_or(0, |(a, b)| a.saturating_sub(b));
    for host in hosts {
        let awaited_until = host.is_awaited.then(|| host.noted.times.left.unwrap_or(now));
        let ready = awaited_until.or(host.noted.times.last_rank);
        host.late_millis = behind(host.arrived(), usual_arrival).max(behind(ready, usual_ready));
    }
}
