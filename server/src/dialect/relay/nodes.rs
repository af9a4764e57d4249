//! What relays have reported: which ranks are on which host, and whether they are connected.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use muster_wire::relay::CLIENTS_MAX;
use parking_lot::Mutex;

use super::session::NodeSession;
use crate::accounts::{Account, Charge, OverQuota, Resource};
use crate::jobs::{Attendance, NodeRanks, RankStatus, SharedHost};
use crate::store::Address;

/// The longest name that DNS allows.
const HOST_BYTES_MAX: usize = 253;
pub(super) const NODE_BYTES: usize = 1024;
pub(super) const RANK_BYTES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct ReportedRank {
    pub rank: u32,
    pub connections: u32,
}

/// How a rank's last connection went. With none open and no such record, it has never connected.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    pub at: Instant,
    /// It did not leave: the link broke under it.
    pub was_cut_off: bool,
}

pub struct Node {
    /// Printable ASCII.
    pub host: String,
    /// In order. There are few enough that one can be put in the middle.
    pub ranks: Vec<ReportedRank>,
    /// By rank. They are apart since a job that is starting has none.
    pub departures: BTreeMap<u32, Departure>,
    /// Its host in the job's attendance, which is looked up only for the node's first rank.
    pub(super) attending: OnceCell<Option<SharedHost>>,
    pub(super) charge: Charge,
}

/// Each node has a lock of its own, so that links on different reactors do not contend.
pub type SharedNode = Arc<Mutex<Node>>;

pub type SharedSession = Arc<Mutex<NodeSession>>;

/// A session that can resume. Lock it only while [`Nodes`] is not locked.
pub struct Resumable {
    pub session: SharedSession,
    /// Its connection, or else since when it has had none.
    pub link: Link,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    At(Address),
    BrokenSince(Instant),
}

/// Trees, so that their memory goes with the nodes that pay for it.
#[derive(Default)]
pub struct Nodes {
    /// By the link's id.
    pub(super) linked: BTreeMap<usize, SharedNode>,
    /// By host: the last link that it had, until it has another.
    pub(super) unlinked: BTreeMap<String, SharedNode>,
    /// By the link's id. Their nodes count as linked throughout.
    pub(super) sessions: BTreeMap<usize, Resumable>,
    /// From a session's id to its link's.
    pub(super) session_links: BTreeMap<u64, usize>,
}

impl Nodes {
    /// Returns the node, and the id to give to [`Nodes::unlink`].
    pub fn link(
        &mut self,
        host: &[u8],
        account: &Arc<Account>,
    ) -> Result<(SharedNode, usize), OverQuota> {
        let link_id = self.linked.last_key_value().map_or(0, |(last, _)| last.wrapping_add(1));
        Ok((self.link_as(link_id, host, account)?, link_id))
    }

    pub fn link_as(
        &mut self,
        link_id: usize,
        host: &[u8],
        account: &Arc<Account>,
    ) -> Result<SharedNode, OverQuota> {
        let host = host[..host.len().min(HOST_BYTES_MAX)].escape_ascii().to_string();
        let charge = account.charge(Resource::Bytes, NODE_BYTES)?;
        self.unlinked.remove(&host);
        let node = Arc::new(Mutex::new(Node {
            host,
            ranks: Vec::new(),
            departures: BTreeMap::new(),
            attending: OnceCell::new(),
            charge,
        }));
        self.linked.insert(link_id, node.clone());
        Ok(node)
    }

    /// Returns false if the job has a session with that id.
    pub fn keep_session(&mut self, id: u64, link_id: usize, kept: Resumable) -> bool {
        let is_new = !self.session_links.contains_key(&id) && !self.sessions.contains_key(&link_id);
        if is_new {
            self.session_links.insert(id, link_id);
            self.sessions.insert(link_id, kept);
        }
        is_new
    }

    pub fn unlink(&mut self, link_id: usize, session: Option<u64>, now: Instant) {
        if let Some(id) = session {
            self.session_links.remove(&id);
            self.sessions.remove(&link_id);
        }
        let Some(shared) = self.linked.remove(&link_id) else { return };
        let Node { host, ranks, departures, .. } = &mut *shared.lock();
        let cut_off = ranks
            .iter_mut()
            .filter_map(|it| (std::mem::take(&mut it.connections) > 0).then_some(it.rank));
        departures.append(
            &mut cut_off.map(|it| (it, Departure { at: now, was_cut_off: true })).collect(),
        );
        if !ranks.is_empty() {
            self.unlinked.insert(host.clone(), shared.clone());
        }
    }

    pub fn links(&self) -> usize {
        self.linked.len() - self.broken_links().count()
    }

    /// Each one's id, and when it broke.
    pub fn broken_links(&self) -> impl Iterator<Item = (usize, Instant)> {
        self.sessions.iter().filter_map(|(&link_id, kept)| match kept.link {
            Link::BrokenSince(since) => Some((link_id, since)),
            Link::At(_) => None,
        })
    }

    pub fn all(&self) -> Vec<SharedNode> {
        self.linked.values().chain(self.unlinked.values()).cloned().collect()
    }

    /// A new launch has begun, in which nobody has left.
    pub fn forget_departures(&mut self) {
        self.unlinked.clear();
        for node in self.linked.values() {
            node.lock().departures.clear();
        }
    }
}

impl Node {
    /// `None` if the node has reported more ranks than one relay can serve.
    pub fn add(&mut self, rank: u32) -> Result<Option<&mut ReportedRank>, OverQuota> {
        let at = match self.find(rank) {
            Ok(at) => at,
            Err(_) if self.ranks.len() >= CLIENTS_MAX => return Ok(None),
            Err(at) => {
                self.charge.resize(self.charge.amount() + RANK_BYTES)?;
                self.ranks.insert(at, ReportedRank { rank, connections: 0 });
                at
            }
        };
        Ok(Some(&mut self.ranks[at]))
    }

    fn find(&self, rank: u32) -> Result<usize, usize> {
        match self.ranks.last() {
            // Launchers start their ranks in order.
            Some(last) if last.rank < rank => Err(self.ranks.len()),
            _ => self.ranks.binary_search_by_key(&rank, |reported| reported.rank),
        }
    }

    pub fn note_joining(
        &mut self,
        rank: u32,
        attendance: &Attendance,
        now: Instant,
    ) -> Result<(), OverQuota> {
        let Some(reported) = self.add(rank)? else { return Ok(()) };
        reported.connections = reported.connections.saturating_add(1);
        let is_only_connection = reported.connections == 1;
        let is_first = self.departures.remove(&rank).is_none() && is_only_connection;
        if let Some(host) = self.attending.get_or_init(|| attendance.host(&self.host)) {
            attendance.note_rank(&self.host, host, is_first, now);
        }
        Ok(())
    }

    pub fn status(&self, reported: &ReportedRank) -> RankStatus {
        match self.departures.get(&reported.rank) {
            _ if reported.connections > 0 => RankStatus::Connected,
            None => RankStatus::NotConnected,
            Some(departure) if departure.was_cut_off => RankStatus::CutOff,
            Some(_) => RankStatus::Disconnected,
        }
    }

    /// `None` if it has named no rank.
    pub fn named_ranks(&self) -> Option<NodeRanks> {
        let ranks = Vec::from_iter(self.ranks.iter().map(|it| (it.rank, self.status(it))));
        (!ranks.is_empty()).then(|| NodeRanks { host: self.host.clone(), ranks })
    }

    pub fn note_leaving(&mut self, rank: u32, now: Instant) {
        let Ok(reported) = self.find(rank).map(|at| &mut self.ranks[at]) else { return };
        reported.connections = reported.connections.saturating_sub(1);
        if reported.connections == 0 {
            self.departures.insert(rank, Departure { at: now, was_cut_off: false });
        }
    }
}
