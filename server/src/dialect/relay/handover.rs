//! A relay's link, and a job's nodes and sessions, into a snapshot and back.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_wire::relay::CLIENTS_MAX;
use parking_lot::Mutex;

use super::Relay;
use super::nodes::{
    Departure, Link, NODE_BYTES, Node, Nodes, RANK_BYTES, ReportedRank, SharedNode, SharedSession,
};
use super::session::NodeSession;
use super::tickets::{QueueTicket, QueueTickets};
use super::waits::Waits;
use crate::accounts::{Account, Resource};
use crate::dialect::client::StoreClient;
use crate::jobs::{Job, Refusal};
use crate::snapshot::{self as saved, Bytes, Clock, Unfit};
use crate::store::{Address, Loader, Saver};

pub fn save(link: &Relay, saver: &mut Saver) -> Result<saved::Relay, Unfit> {
    let saved = link.with_session(|session| match session.transcript.id() {
        Some(_) => Ok(saved::Relay {
            node: Some(session.link_id),
            has_session: true,
            ..Default::default()
        }),
        None => Ok(saved::Relay { is_new: !link.has_had_a_record, ..save_state(session, saver)? }),
    });
    saved.unwrap_or(Ok(saved::Relay::default()))
}

pub fn restore(
    from: saved::Relay,
    job: &Job,
    address: Address,
    loader: &mut Loader,
) -> Result<Relay, Unfit> {
    let Some(link_id) = from.node else { return Ok(Relay::at(address)) };
    let has_had_a_record = !from.is_new;
    let session = if from.has_session {
        let kept = job.state::<Nodes>().sessions.get(&link_id).map(|it| it.session.clone());
        let session = kept.ok_or(Unfit("a link's session is missing"))?;
        session.lock().set_link(Link::At(address), job);
        session
    } else {
        Arc::new(Mutex::new(restore_state(from, link_id, job, address, loader)?))
    };
    Ok(Relay { session: Some(session), has_had_a_record, ..Relay::at(address) })
}

pub fn save_sessions(
    nodes: &Mutex<Nodes>,
    saver: &mut Saver,
) -> Result<Vec<saved::RelaySession>, Unfit> {
    let all =
        Vec::from_iter(nodes.lock().sessions.values().map(|it| (it.session.clone(), it.link)));
    let save = |(shared, link): (SharedSession, Link)| {
        let session = shared.lock();
        let kept = session.transcript.0.as_ref().ok_or(Unfit("a session is being opened"))?;
        Ok(saved::RelaySession {
            id: kept.id,
            state: save_state(&session, saver)?,
            applied: kept.applied,
            seen: kept.seen,
            frames: Bytes::copy_from_slice(kept.unseen()),
            unrepeated: kept.unrepeated,
            detached: match link {
                Link::BrokenSince(since) => Some(saver.clock.save(since)),
                Link::At(_) => None,
            },
        })
    };
    all.into_iter().map(save).collect()
}

/// It has no link until its connection is restored.
pub fn restore_session(
    from: saved::RelaySession,
    job: &Job,
    loader: &mut Loader,
) -> Result<(), Unfit> {
    let saved::RelaySession { id, state, applied, seen, frames, unrepeated, detached } = from;
    let unfit = |_: Refusal| Unfit("a session is there twice, or there is no room for it");
    let link_id = state.node.ok_or(Unfit("a session has no node"))?;
    let session = restore_state(state, link_id, job, Address::of_session(link_id), loader)?;
    let (shared, since) = (Arc::new(Mutex::new(session)), loader.clock.load(detached.unwrap_or(0)));
    NodeSession::make_resumable(&shared, id, Link::BrokenSince(since), job).map_err(unfit)?;
    let transcript = &mut shared.lock().transcript;
    transcript.restore_progress(applied, &frames).map_err(unfit)?;
    if let Some(kept) = &mut transcript.0 {
        (kept.seen, kept.unrepeated) = (seen, unrepeated.min(frames.len()));
    }
    Ok(())
}

fn save_state(session: &NodeSession, saver: &mut Saver) -> Result<saved::Relay, Unfit> {
    let NodeSession {
        node: _,
        link_id,
        connection: _,
        address: _,
        joined,
        client,
        waits,
        has_notices: _,
        transcript: _,
        is_ending: _,
    } = session;
    let Waits { parked, clients: _, woken: _, cancelled, tickets } = waits;
    let QueueTickets { held, next_ticket: _, in_use } = tickets;
    Ok(saved::Relay {
        node: Some(*link_id),
        has_session: false,
        is_new: false,
        joined: *joined,
        has_store: StoreClient::save(client, saver)?,
        cancelled: saver.retry(cancelled),
        // By id, since releases are announced in this order after the upgrade.
        groups: (BTreeMap::from_iter(parked).into_iter())
            .map(|(&id, wait)| saved::WaitGroup {
                id,
                waits: vec![saver.wait(wait)],
                has_several_keys: wait.keys().len() > 1,
            })
            .collect(),
        tickets: (held.iter())
            .map(|(&ticket, queue_ticket)| saved::QueueTicket {
                ticket,
                queue: saver.key(&queue_ticket.queue),
            })
            .collect(),
        ticket_in_use: in_use.as_ref().map(|queue| saver.key(queue)),
    })
}

fn restore_state(
    from: saved::Relay,
    link_id: usize,
    job: &Job,
    address: Address,
    loader: &mut Loader,
) -> Result<NodeSession, Unfit> {
    let saved::Relay {
        node: _,
        has_session: _,
        is_new: _,
        joined,
        has_store,
        groups,
        cancelled,
        tickets,
        ticket_in_use,
    } = from;
    if joined > CLIENTS_MAX {
        return Err(Unfit("a relay has too many ranks"));
    }
    let held = tickets.into_iter().map(|saved::QueueTicket { ticket, queue }| {
        Ok((ticket, QueueTicket::new(loader.key(queue)?, &job.account)?))
    });
    let tickets = QueueTickets {
        held: held.collect::<Result<_, Unfit>>()?,
        next_ticket: 0,
        in_use: ticket_in_use.map(|queue| loader.key(queue)).transpose()?,
    };
    let mut all = Waits { cancelled: loader.retry(cancelled)?, tickets, ..Waits::default() };
    for saved::WaitGroup { id, waits, has_several_keys: _ } in groups {
        let wait = loader.merged_wait(waits, Address { tag: id, ..address })?;
        all.check_room(id, wait.clients())
            .or(Err(Unfit("a relay has too many waits, or one twice")))?;
        all.insert(id, wait);
        all.note_wake(id);
    }
    job.launchers().wake_at(link_id, Address { tag: super::launch::NOTICES, ..address });
    let node = job.state::<Nodes>().linked_at(link_id)?;
    Ok(NodeSession {
        joined,
        client: StoreClient::restore(has_store, loader),
        waits: all,
        has_notices: true,
        ..NodeSession::new(node, link_id, address)
    })
}

impl Nodes {
    pub(super) fn save(&self, clock: Clock) -> Vec<saved::Node> {
        let Self { linked, unlinked, sessions: _, session_links: _ } = self;
        let linked = linked.iter().map(|(&link_id, node)| (Some(link_id), node));
        let all = linked.chain(unlinked.values().map(|node| (None, node)));
        all.map(|(link_id, node)| {
            let Node { host, ranks, departures, attending: _, charge: _ } = &*node.lock();
            let ranks = ranks.iter().map(|&ReportedRank { rank, connections }| {
                let departure = departures.get(&rank);
                let was_cut_off = departure.is_some_and(|it| it.was_cut_off);
                let left = departure.map(|it| clock.save(it.at));
                saved::ReportedRank { rank, connections, left, was_cut_off }
            });
            saved::Node { link_id, host: host.clone(), ranks: ranks.collect() }
        })
        .collect()
    }

    pub(super) fn restore(
        from: Vec<saved::Node>,
        account: &Arc<Account>,
        clock: Clock,
    ) -> Result<Self, Unfit> {
        let (mut linked, mut unlinked) = (Vec::new(), Vec::new());
        for saved::Node { link_id, host, ranks } in from {
            let charge = account.charge(Resource::Bytes, NODE_BYTES + ranks.len() * RANK_BYTES)?;
            let mut departures = BTreeMap::new();
            let ranks = Vec::from_iter(ranks.into_iter().map(|from| {
                let saved::ReportedRank { rank, connections, left, was_cut_off } = from;
                let departure = |at| (rank, Departure { at: clock.load(at), was_cut_off });
                departures.extend(left.map(departure));
                ReportedRank { rank, connections }
            }));
            let attending = Default::default();
            let node = Node { host: host.clone(), ranks, departures, attending, charge };
            let node = Arc::new(Mutex::new(node));
            match link_id {
                Some(link_id) => linked.push((link_id, node)),
                None => unlinked.push((host, node)),
            }
        }
        let (linked, unlinked) = (linked.into_iter().collect(), unlinked.into_iter().collect());
        Ok(Self { linked, unlinked, ..Self::default() })
    }

    pub fn linked_at(&self, link_id: usize) -> Result<SharedNode, Unfit> {
        self.linked.get(&link_id).cloned().ok_or(Unfit("a relay's node is missing"))
    }
}
