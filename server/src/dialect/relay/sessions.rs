//! The sessions that a job keeps: opening one, giving it a new link, and giving up on it.

use std::time::{Duration, Instant};

use muster_wire::relay::Frame;
use parking_lot::Mutex;

use super::nodes::{Link, Nodes, SharedSession};
use super::session::NodeSession;
use super::{handover, replay};
use crate::dialect::Context;
use crate::dialect::client::Progress;
use crate::dialect::context::without_connection;
use crate::jobs::{Job, NodeRanks, Refusal, Sessions};
use crate::journal::{Entry, SessionChange};
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Saver, Wakes};

/// How long a session with no link waits for its relay. A killed relay's link is sometimes reset
/// and not closed, so this is also how long such a relay may hold its job.
const RESUME_PATIENCE: Duration = Duration::from_mins(5);

/// `bytes` is the length of the record that asks for it.
pub fn open(own: &SharedSession, id: u64, bytes: usize, cx: &Context<'_>) -> Result<(), Refusal> {
    NodeSession::make_resumable(own, id, Link::At(cx.address), cx.job)?;
    let mut session = own.lock();
    let (host, peer) = (&session.node.lock().host.clone(), cx.peer.ip());
    let has_credential = cx.job.launchers().has_link(session.link_id);
    session.transcript.record(SessionChange::Opened { id, host, peer, has_credential }, cx);
    session.transcript.count_applied(bytes)
}

/// Returns the session that takes the place of `own`, which has served nothing.
pub fn resume(
    own: &SharedSession,
    id: u64,
    seen: u64,
    cx: &mut Context<'_>,
) -> Result<Progress<SharedSession>, Refusal> {
    const ENDED: Refusal = Refusal::Session("the job has ended this node's session");
    let nodes = cx.job.state::<Nodes>();
    let kept = nodes.session_links.get(&id).and_then(|link_id| nodes.sessions.get(link_id));
    let shared = kept.ok_or(ENDED)?.session.clone();
    drop(nodes);
    let (mut own, mut session) = (own.lock(), shared.lock());
    if session.is_ending {
        return Err(ENDED);
    }
    let launchers = cx.job.launchers();
    if launchers.has_link(session.link_id) && !launchers.has_link(own.link_id) {
        return Err(Refusal::Credential("it resumed a launch's session without the credential"));
    }
    drop(launchers);
    // Its old link is being served on another reactor.
    if session.is_mid_request() {
        return Ok(Progress::Paused);
    }
    // This link was delayed, and its relay has long been using a later one.
    if session.transcript.0.as_ref().is_some_and(|kept| seen < kept.seen) {
        return Err(Refusal::Session("a later link has resumed this node's session"));
    }
    if !session.transcript.rewind(seen) {
        let (job, tenant) = (cx.job.name(), &cx.job.tenant.name);
        tracing::error!(target: "lifecycle", job, tenant, "a relay has seen more than the job's journal has, so the job ends");
        cx.job.mark_failed();
        return Err(Refusal::Session("the server has lost writes that this node has seen"));
    }
    own.end(cx);
    cx.effects.wakes.extend(session.connection);
    session.set_link(Link::At(cx.address), cx.job);
    let applied = session.transcript.0.as_ref().map_or(0, |kept| kept.applied);
    cx.outbox.put(&Frame::Resumed { applied }.encode());
    drop(session);
    Ok(Progress::Done(shared))
}

impl Nodes {
    pub(super) fn resumable(&self) -> Vec<SharedSession> {
        self.sessions.values().map(|kept| kept.session.clone()).collect()
    }
}

impl Sessions for Mutex<Nodes> {
    fn route(&self, wakes: &mut Wakes) {
        wakes.dedup_by(|a, b| a == b && a.session().is_some());
        let nodes = self.lock();
        wakes.retain_mut(|wake| {
            let Some(link_id) = wake.session() else { return true };
            let Some(Link::At(at)) = nodes.sessions.get(&link_id).map(|kept| kept.link) else {
                return false;
            };
            *wake = Address { tag: wake.tag, ..at };
            true
        });
    }

    fn linked(&self) -> usize {
        let nodes = self.lock();
        nodes.sessions.len() - nodes.broken_links().count()
    }

    fn broken(&self) -> usize {
        self.lock().broken_links().count()
    }

    fn for_each_node(&self, visit: &mut dyn FnMut(NodeRanks)) {
        let nodes = self.lock().all();
        nodes.iter().filter_map(|node| node.lock().named_ranks()).for_each(visit);
    }

    fn end_overdue(&self, job: &Job, now: Instant) -> Wakes {
        let is_overdue = |(_, since): &(usize, Instant)| now >= *since + RESUME_PATIENCE;
        let nodes = self.lock();
        let overdue = nodes.broken_links().filter(is_overdue);
        let overdue: Vec<_> = overdue.map(|(id, _)| nodes.sessions[&id].session.clone()).collect();
        drop(nodes);
        let ((), wakes) = without_connection(job, now, |cx| {
            for shared in overdue {
                let mut session = shared.lock();
                if session.connection.is_none() && !session.is_ending {
                    session.end(cx);
                }
            }
        });
        wakes
    }

    fn save(&self, saver: &mut Saver) -> Result<Vec<saved::RelaySession>, Unfit> {
        handover::save_sessions(self, saver)
    }

    fn restore(
        &self,
        from: Vec<saved::RelaySession>,
        job: &Job,
        loader: &mut Loader,
    ) -> Result<(), Unfit> {
        from.into_iter().try_for_each(|session| handover::restore_session(session, job, loader))
    }

    fn begin_replay(&self, job: &Job, now: Instant) {
        replay::begin(job, now);
    }

    fn replay(&self, entry: Entry<'_>, job: &Job, now: Instant) -> Result<(), Refusal> {
        without_connection(job, now, |cx| replay::apply(entry, cx)).0
    }

    fn finish_replay(&self, job: &Job) {
        replay::finish(job);
    }
}
