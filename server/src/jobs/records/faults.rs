//! Which hosts a job puts in doubt, and how those doubts add up across jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use muster_api::{HostFault, HostRecord, split_round};

use super::census::{Census, State};
use super::{seconds, timeline};
use crate::jobs::launch_token::ID_DIGITS_IN_ROUNDS;
use crate::jobs::{EndReason, Summary};

/// A host that is this far behind the median is late. Healthy nodes differ by a few seconds.
pub const LATE_MILLIS: u64 = 10_000;
/// Of each kind, from one job. If more hosts than this are in trouble, the cause is a shared one.
const FAULTS_IN_JOB_MAX: usize = 8;
/// What one server adds to a ranking.
const FAULTS_MAX: usize = 16_384;
const FAULTS_LISTED_MAX: usize = 8;
/// SIGINT and SIGTERM, also as a shell reports them. Somebody stopped the job.
const STOPPED: [i32; 4] = [-2, -15, 130, 143];

const LATE: &str = "late";

pub fn of(census: &Census, job: &Summary) -> Vec<HostFault> {
    // A lone host has nothing to be compared with, and a job that moved is judged where it is now.
    if census.hosts.len() < 2 || job.end_reason.as_deref() == Some(EndReason::Moved.label()) {
        return Vec::new();
    }
    let fault = |host: &str, kind: &str| HostFault {
        host: host.into(),
        kind: kind.into(),
        late_seconds: None,
        status: None,
        tenant: job.tenant.clone(),
        job: job.full_name(),
        id: job.id.clone(),
        at: job.created_at,
    };
    let late = timeline::latest(census, LATE_MILLIS, FAULTS_IN_JOB_MAX).into_iter();
    let mut faults = Vec::from_iter(late.map(|host| HostFault {
        late_seconds: Some(seconds(host.late_millis)),
        ..fault(&host.name, LATE)
    }));

    // The first failure brings the rest down, unless a host that is still counted on had gone silent.
    let lost = Vec::from_iter(census.hosts.iter().filter(|host| host.state == State::Lost));
    let are_few_lost = lost.len() * 2 <= census.hosts.len();
    let silent = lost.iter().filter(|host| are_few_lost && host.noted.leavings.is_empty());
    let silent = Vec::from_iter(silent.take(FAULTS_IN_JOB_MAX));
    faults.extend(silent.iter().map(|host| fault(&host.name, State::Lost.label())));
    if let Some(first) = job.first_failure.as_ref().filter(|_| silent.is_empty()) {
        faults.extend(match first.status {
            None => are_few_lost.then(|| fault(&first.host, State::Lost.label())),
            Some(status) if STOPPED.contains(&status) => None,
            status => Some(HostFault { status, ..fault(&first.host, State::Failed.label()) }),
        });
    }
    faults
}

/// The latest first, within the bound.
pub fn latest(mut faults: Vec<HostFault>) -> Vec<HostFault> {
    faults.sort_by_key(|fault| Reverse(fault.at));
    faults.truncate(FAULTS_MAX);
    faults
}

/// The worst first.
pub fn rank_hosts(faults: &[HostFault]) -> Vec<HostRecord> {
    // Agents exit in no telling order, so a round knows better which host failed first.
    let is_of_round = |it: &HostFault| split_round(&it.job).is_some();
    let of_rounds = faults.iter().filter(|it| it.kind != LATE && is_of_round(it));
    let of_rounds = BTreeSet::from_iter(of_rounds.map(launch_of));
    let is_repeat = |it: &HostFault| {
        it.kind == State::Failed.label() && !is_of_round(it) && of_rounds.contains(&launch_of(it))
    };
    let mut faults = Vec::from_iter(faults.iter().filter(|it| !is_repeat(it)).cloned());
    faults.sort_by_key(|fault| Reverse(fault.at));
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    faults.into_iter().for_each(|fault| by_host.entry(fault.host.clone()).or_default().push(fault));
    let mut hosts = Vec::from_iter(by_host.into_iter().map(|(host, mut faults)| {
        let launches = |kind: Option<&str>| {
            let of_kind = faults.iter().filter(|fault| kind.is_none_or(|kind| fault.kind == kind));
            BTreeSet::from_iter(of_kind.map(launch_of)).len() as u64
        };
        let kinds = [None, Some(LATE), Some(State::Lost.label()), Some(State::Failed.label())];
        let [launches, late, lost, failed] = kinds.map(launches);
        let late_seconds = faults.iter().filter_map(|it| it.late_seconds).fold(0.0, f64::max);
        faults.truncate(FAULTS_LISTED_MAX);
        HostRecord { host, launches, late, lost, failed, late_seconds, faults }
    }));
    hosts.sort_by(|a, b| {
        b.launches.cmp(&a.launches).then(b.late_seconds.total_cmp(&a.late_seconds))
    });
    hosts
}

/// The same for torchrun's agents and all their rounds.
fn launch_of(fault: &HostFault) -> (&str, &str) {
    let own = fault.id.get(..ID_DIGITS_IN_ROUNDS).unwrap_or(&fault.id);
    (&fault.tenant, split_round(&fault.job).map_or(own, |(_, agents, _)| agents))
}
