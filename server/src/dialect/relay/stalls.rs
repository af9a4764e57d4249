//! Taking in a node's report of the waits that have lasted.

use std::time::Duration;

use muster_wire::relay::{STALL_NAME_BYTES_MAX, STALLED_RANKS_MAX, STALLS_MAX, Stalls};

use super::session::NodeSession;
use crate::accounts::Resource;
use crate::dialect::Context;
use crate::jobs::{NodeStalls, Polling, Refusal, Stall};

/// What a report counts against the job, besides its keys and ranks.
const REPORT_BYTES: usize = 1536;
const ENTRY_BYTES: usize = 128;

pub fn note(report: Stalls, session: &NodeSession, cx: &Context<'_>) -> Result<(), Refusal> {
    if !is_within_limits(&report) {
        return Err(Refusal::Misuse("a report of stalls is over its limits"));
    }
    let since = |seconds: u32| cx.now.checked_sub(Duration::from_secs(seconds.into()));
    let since = |seconds| since(seconds).unwrap_or(cx.now);
    // A wait may have been released while the report was on its way.
    let waits = report.waits.into_iter().filter_map(|it| {
        let key = session.waits.parked.get(&it.id)?.keys().first()?.clone();
        Some(Stall { key, ranks: it.ranks, polling: None })
    });
    let polls = report.polls.into_iter().map(|it| {
        let polling = Some(Polling { clients: it.clients, since: since(it.seconds) });
        Stall { key: it.key[..].into(), ranks: it.ranks, polling }
    });
    let stalls = Vec::from_iter(waits.chain(polls));
    let agents = Vec::from_iter(report.agents.into_iter().map(|it| (it.round, since(it.seconds))));

    let sizes = stalls.iter().map(|it| it.key.len() + it.ranks.capacity() * size_of::<u32>());
    let sizes = sizes.chain(agents.iter().map(|(round, _)| round.torchrun.len()));
    let bytes: usize = sizes.map(|size| ENTRY_BYTES + size).sum();
    cx.job.stalls().remove(session.link_id);
    // A job at its quota loses only detail from its diagnosis.
    if bytes > 0
        && let Ok(_charge) = cx.job.account.charge(Resource::Bytes, REPORT_BYTES + bytes)
    {
        let host = session.node.lock().host.clone();
        cx.job.stalls().insert(session.link_id, NodeStalls { host, stalls, agents, _charge });
    }
    Ok(())
}

fn is_within_limits(Stalls { waits, polls, agents }: &Stalls) -> bool {
    let mut ranks = waits.iter().map(|it| &it.ranks).chain(polls.iter().map(|it| &it.ranks));
    let names = polls.iter().map(|it| it.key.len());
    let mut names = names.chain(agents.iter().map(|it| it.round.torchrun.len()));
    waits.len().max(polls.len()).max(agents.len()) <= STALLS_MAX
        && ranks.all(|ranks| ranks.len() <= STALLED_RANKS_MAX)
        && names.all(|bytes| bytes <= STALL_NAME_BYTES_MAX)
}
