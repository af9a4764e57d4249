//! Bringing a job's sessions forward from a checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use muster_wire::relay::{Record, RecordDecoder, Report, from_json};
use parking_lot::Mutex;

use super::nodes::{Link, Nodes};
use super::session::{self, NodeSession};
use super::tickets::QueueTicket;
use super::transcript::NO_LIMITS;
use crate::dialect::Context;
use crate::dialect::pytorch::sole_key;
use crate::jobs::{Job, Refusal};
use crate::journal::{Entry, SessionChange};
use crate::store::{Address, Arrival, Key};

const MISMATCH: Refusal = Refusal::Misuse("an entry does not fit what came before it");

/// Whatever had no session died with the server.
pub fn begin(job: &Job, now: Instant) {
    let nodes = job.state::<Nodes>();
    let gone = nodes.linked.keys().filter(|link_id| !nodes.sessions.contains_key(link_id));
    let (gone, sessions) = (Vec::from_iter(gone.copied()), nodes.resumable());
    drop(nodes);
    for link_id in gone {
        job.launchers().unlink(link_id, now);
        job.state::<Nodes>().unlink(link_id, None, now);
    }
    sessions.iter().for_each(|it| it.lock().set_link(Link::BrokenSince(now), job));
    job.set_clients(sessions.iter().map(|it| it.lock().joined).sum());
}

pub fn apply(entry: Entry<'_>, cx: &mut Context<'_>) -> Result<(), Refusal> {
    let job = cx.job;
    let session_at = |link_id| {
        let kept = job.state::<Nodes>().sessions.get(&link_id).map(|it| it.session.clone());
        kept.ok_or(MISMATCH)
    };
    match entry {
        Entry::Arrive { key, world_size, wait: Some((link_id, id)) } => {
            let shared = session_at(link_id)?;
            serve_silently(&mut shared.lock(), Record::Barrier { id, key, world_size }, &[], cx)
        }
        Entry::Arrive { key, world_size, wait: None } => {
            let store = job.store();
            match store.arrive(key, world_size, Address::NOWHERE, cx.now)? {
                Arrival::Passed(satisfied) => cx.wake(satisfied),
                Arrival::Parked(wait) => _ = wait.abandon().map(|mut it| store.withdraw(&mut it)),
            }
            Ok(())
        }
        Entry::Session {
            link_id,
            change: SessionChange::Opened { id, host, peer, has_credential },
        } => {
            if job.state::<Nodes>().linked.contains_key(&link_id) {
                return Err(MISMATCH);
            }
            let node = job.state::<Nodes>().link_as(link_id, host.as_bytes(), &job.account)?;
            if has_credential {
                let (mut launchers, host) = (job.launchers(), host.as_bytes());
                launchers.link(link_id, Address::NOWHERE, host, &job.tenant, &job.account)?;
                launchers.add_hosts(link_id, &[peer])?;
            }
            let shared = Arc::new(Mutex::new(NodeSession::new(node, link_id, Address::NOWHERE)));
            NodeSession::make_resumable(&shared, id, Link::BrokenSince(cx.now), job)
        }
        Entry::Session { link_id, change } => {
            change_session(&mut session_at(link_id)?.lock(), change, cx)
        }
        _ => Ok(()),
    }
}

fn change_session(
    session: &mut NodeSession,
    change: SessionChange<'_>,
    cx: &mut Context<'_>,
) -> Result<(), Refusal> {
    match change {
        SessionChange::Opened { .. } => return Err(MISMATCH),
        SessionChange::Closed => _ = session.end(cx),
        SessionChange::Applied(bytes) => {
            let (record, _) =
                RecordDecoder::default().decode(bytes, &NO_LIMITS)?.ok_or(MISMATCH)?;
            // Its verdict depended on probes, which the journal does not have.
            if let Record::Report(text) = record
                && let Report::Claim { launcher, claim, .. } = from_json(text)?
            {
                return cx.job.launchers().grant(session.link_id, launcher, claim, &cx.job.account);
            }
            serve_silently(session, record, bytes, cx)?;
        }
        SessionChange::WaitsEnded { id, clients } => {
            let client = session::open(&mut session.client, session.joined, false, cx)?;
            session.waits.parked.get(&id).filter(|it| clients <= it.clients()).ok_or(MISMATCH)?;
            if let Some(wait) = session.waits.forget(id, clients) {
                client.end_quietly(wait, cx);
                client.withdraw(cx);
            }
        }
        SessionChange::Ticket { ticket, queue } => {
            let held = QueueTicket::new(queue.into(), &cx.job.account)?;
            session.waits.tickets.held.insert(ticket, held);
        }
        SessionChange::Progress { applied, seen, frames, is_using_ticket } => {
            session.transcript.restore_progress(applied, frames)?;
            session.transcript.forget_up_to(seen)?;
            session.waits.tickets.in_use.take_if(|_| !is_using_ticket);
        }
    }
    Ok(())
}

/// The frames that it made the first time are in the journal, so these are dropped.
fn serve_silently(
    session: &mut NodeSession,
    record: Record<'_>,
    bytes: &[u8],
    cx: &mut Context<'_>,
) -> Result<(), Refusal> {
    let transcript = std::mem::take(&mut session.transcript);
    let served = session.counting_joins(cx.job, |it| it.serve(&record, bytes, cx));
    session.transcript = transcript;
    served.map(drop)
}

/// Wakes one waiter for each item that nobody has been woken for.
pub fn finish(job: &Job) {
    let (store, sessions) = (job.store(), job.state::<Nodes>().resumable());
    let mut unclaimed = BTreeMap::<Vec<u8>, usize>::new();
    let mut count = |queue: &Key, claims: usize| {
        let items = store.queue_len(queue);
        if items > 0 {
            let left = unclaimed.entry(queue.to_vec()).or_insert(items);
            *left = left.saturating_sub(claims);
        }
    };
    for shared in sessions {
        let waits = &shared.lock().waits;
        let tickets = waits.tickets.held.values().map(|it| &it.queue);
        tickets.chain(&waits.tickets.in_use).for_each(|queue| count(queue, 1));
        for wait in waits.parked.values() {
            sole_key(wait).into_iter().for_each(|it| count(it, wait.released_clients() as usize));
            wait.keys().iter().filter(|_| !wait.is_released()).for_each(|key| count(key, 0));
        }
    }
    for (queue, items) in unclaimed {
        (0..items).for_each(|_| store.offer_again(&queue, &mut Vec::new()));
    }
}
