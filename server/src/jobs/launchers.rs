//! The launchers that hold a job through their relays' links, and who may join them.
//!
//! A rank that comes again is a relaunch, and so is any launcher once the old ones have all gone.
//! A link can look open after its launchers were killed, as when the server has stalled. So a node
//! joins only once another has answered a probe that was sent after it came.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use muster_wire::relay::{CLIENTS_MAX, Claim, EXITS_MAX, Exit, Master, Notice, Verdict};

use super::access::LaunchHosts;
use super::records::Leaving;
use super::{Attendance, Refusal, Tenant};
use crate::accounts::{Account, Charge, OverQuota, Resource};
use crate::store::{Address, Wakes};

/// A claim that has been pending this often, which takes a relay about 5 s, is decided without the
/// silent nodes. Asks are counted, not timed, so a stall of the server uses up none.
pub(super) const ASKS_MAX: u32 = 25;

/// Of a host's or a user's name.
const NAME_BYTES_MAX: usize = 253;
pub(super) const LINK_BYTES: usize = 1024;
pub(super) const ENTRY_BYTES: usize = 64;

/// What has become of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankClaim {
    Held,
    /// Its command exited without using the store, so it may come again.
    Free,
    Succeeded,
    Failed,
}

/// What a job's launchers mean for its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchState {
    NoneYet,
    Present,
    /// Those that came have left, at this time, and others may still come to what they left.
    Incomplete(Instant),
    Gone {
        was_killed: bool,
    },
    /// A later launch has come, and is asking for a new attempt.
    Superseded,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Exited {
    pub host: String,
    pub user: String,
    pub rank: Option<u32>,
    /// As in [`Exit`].
    pub status: Option<i32>,
}

pub(super) struct Link {
    pub wake: Address,
    pub host: String,
    pub user: String,
    pub hosts: LaunchHosts,
    /// The rank of each launcher that has been let in.
    pub granted: BTreeMap<u32, Option<u32>>,
    /// The clock when it began to ask.
    pub asked_at: Option<u64>,
    pub is_probe_due: bool,
    /// Its session waits for the relay to come back.
    pub is_broken: bool,
    pub charge: Charge,
}

#[derive(Default)]
pub struct Launchers {
    /// By the link's place among the job's nodes.
    pub(super) links: BTreeMap<usize, Link>,
    pub(super) live: usize,
    pub(super) ranks: BTreeMap<u32, RankClaim>,
    pub(super) ranks_charge: Option<Charge>,
    pub(super) expected: Option<u32>,
    pub(super) has_agents: bool,
    pub(super) master: Option<Master>,
    pub(super) awaiting_master: BTreeSet<usize>,
    pub(super) last_left: Option<Instant>,
    pub(super) was_killed: bool,
    pub(super) has_failed: bool,
    pub(super) is_superseded: bool,
    pub(super) exits: Vec<Exited>,
    /// It ticks for each node that comes, and probes carry it.
    pub(super) clock: u64,
    /// The latest probe that a node with launchers has answered.
    pub(super) heard: u64,
    /// The nodes that have launchers, and owe no answer.
    pub(super) askable: BTreeSet<usize>,
    /// The job's, which is told how each launcher leaves.
    pub(super) attendance: Option<Arc<Attendance>>,
}

pub(super) fn printable(name: &[u8]) -> String {
    name[..name.len().min(NAME_BYTES_MAX)].escape_ascii().to_string()
}

impl Link {
    pub fn new(
        wake: Address,
        host: String,
        tenant: &Arc<Tenant>,
        account: &Arc<Account>,
    ) -> Result<Self, OverQuota> {
        Ok(Self {
            wake,
            host,
            user: String::new(),
            hosts: LaunchHosts::new(tenant, account)?,
            granted: BTreeMap::new(),
            asked_at: None,
            is_probe_due: false,
            is_broken: false,
            charge: account.charge(Resource::Bytes, LINK_BYTES)?,
        })
    }
}

impl Launchers {
    pub fn noting_in(attendance: Arc<Attendance>) -> Self {
        Self { attendance: Some(attendance), ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.live
    }

    pub fn exits(&self) -> &[Exited] {
        &self.exits
    }

    /// `is_used` says whether the job has ever had a client.
    pub fn launch_state(&self, is_used: bool) -> LaunchState {
        let is_incomplete = self.expected.is_some_and(|all| self.ranks.len() < all as usize);
        let is_spoilt = self.was_killed || (is_used && self.has_failed);
        match self.last_left {
            _ if self.is_superseded => LaunchState::Superseded,
            _ if self.live > 0 => LaunchState::Present,
            None => LaunchState::NoneYet,
            Some(at) if is_incomplete && !is_spoilt => LaunchState::Incomplete(at),
            Some(_) => LaunchState::Gone { was_killed: self.was_killed },
        }
    }

    /// Whether launchers have been, and may have left keys or processes behind.
    pub fn is_spent(&self, is_used: bool) -> bool {
        match self.launch_state(is_used) {
            LaunchState::Superseded => true,
            LaunchState::Gone { was_killed } => was_killed || is_used,
            _ => false,
        }
    }

    pub fn link(
        &mut self,
        link_id: usize,
        wake: Address,
        host: &[u8],
        tenant: &Arc<Tenant>,
        account: &Arc<Account>,
    ) -> Result<(), OverQuota> {
        self.links.insert(link_id, Link::new(wake, printable(host), tenant, account)?);
        Ok(())
    }

    pub fn unlink(&mut self, link_id: usize, now: Instant) {
        let Some(link) = self.links.get(&link_id) else { return };
        for launcher in Vec::from_iter(link.granted.keys().copied()) {
            self.remove(link_id, launcher, None, true, now);
        }
        self.links.remove(&link_id);
        self.awaiting_master.remove(&link_id);
    }

    /// Whether the link has shown the job's credential.
    pub fn has_link(&self, link_id: usize) -> bool {
        self.links.contains_key(&link_id)
    }

    pub fn set_broken(&mut self, link_id: usize, is_broken: bool) {
        self.links.entry(link_id).and_modify(|link| link.is_broken = is_broken);
    }

    fn link_at(&mut self, link_id: usize) -> Result<&mut Link, Refusal> {
        let refusal = Refusal::Credential("it spoke for a launch without the job's credential");
        self.links.get_mut(&link_id).ok_or(refusal)
    }

    pub fn set_user(&mut self, link_id: usize, user: &str) -> Result<(), Refusal> {
        self.link_at(link_id)?.user = printable(user.as_bytes());
        Ok(())
    }

    pub fn add_hosts(&mut self, link_id: usize, hosts: &[IpAddr]) -> Result<(), Refusal> {
        Ok(self.link_at(link_id)?.hosts.add(hosts)?)
    }

    /// Probes go out through `wakes`.
    pub fn claim(
        &mut self,
        (link_id, launcher): (usize, u32),
        (claim, asks): (Claim, u32),
        is_used: bool,
        account: &Arc<Account>,
        wakes: &mut Wakes,
    ) -> Result<Verdict, Refusal> {
        let granted = &self.link_at(link_id)?.granted;
        if granted.contains_key(&launcher) || granted.len() >= CLIENTS_MAX {
            return Err(Refusal::Misuse("a launcher came twice, or one too many came"));
        }
        // A relay has seen any death on its own node before it passes on a claim.
        let is_vouched_for = !granted.is_empty();
        let earlier = claim.rank.and_then(|rank| self.ranks.get(&rank).copied());
        let earlier = earlier.filter(|&state| state != RankClaim::Free);
        let repeated = earlier.filter(|_| !self.has_agents);

        if self.live > 0 && !is_vouched_for && !self.has_heard_since_ask_of(link_id)? {
            if asks < ASKS_MAX || !self.askable.is_empty() {
                self.probe(1 << asks.min(16), wakes);
                return Ok(Verdict::Pending);
            }
            // Silence alone replaces nothing, since a late node may find the rest cut off.
            // Links that were reset and have not come back are what a killed launch leaves.
            let is_dead = |link: &Link| link.is_broken || link.granted.is_empty();
            self.is_superseded =
                self.is_superseded || repeated.is_some() || self.links.values().all(is_dead);
        }
        self.link_at(link_id)?.asked_at = None;
        let is_new_rank = claim.rank.is_some() && earlier.is_none();
        let have_left = self.live == 0 && self.last_left.is_some();
        if self.is_spent(is_used) || (have_left && is_used && !is_new_rank) {
            self.is_superseded = true;
            return Ok(Verdict::Over);
        }
        if let Some(state) = repeated {
            return Ok(Verdict::Taken { has_succeeded: state == RankClaim::Succeeded });
        }
        self.grant(link_id, launcher, claim, account)?;
        Ok(Verdict::Granted(self.master.clone()))
    }

    fn has_heard_since_ask_of(&mut self, link_id: usize) -> Result<bool, Refusal> {
        let next = self.clock + 1;
        let asked_at = *self.link_at(link_id)?.asked_at.get_or_insert(next);
        self.clock = self.clock.max(asked_at);
        Ok(self.heard >= asked_at)
    }

    fn probe(&mut self, nodes: usize, wakes: &mut Wakes) {
        for link_id in std::iter::from_fn(|| self.askable.pop_last()).take(nodes) {
            if let Some(link) = self.links.get_mut(&link_id) {
                link.is_probe_due = true;
                wakes.push(link.wake);
            }
        }
    }

    pub fn grant(
        &mut self,
        link_id: usize,
        launcher: u32,
        claim: Claim,
        account: &Arc<Account>,
    ) -> Result<(), Refusal> {
        if let Some(rank) = claim.rank {
            let entries = self.ranks.len() + usize::from(!self.ranks.contains_key(&rank));
            self.charge_for_ranks(entries, account)?;
        }
        let link = self.link_at(link_id)?;
        link.charge.resize(LINK_BYTES + (link.granted.len() + 1) * ENTRY_BYTES)?;
        link.granted.insert(launcher, claim.rank);
        if link.granted.len() == 1 {
            self.askable.insert(link_id);
        }
        self.ranks.extend(claim.rank.map(|rank| (rank, RankClaim::Held)));
        self.live += 1;
        self.expected = claim.rank.and(claim.launchers).or(self.expected);
        self.has_agents |= claim.is_agent;
        Ok(())
    }

    pub(super) fn charge_for_ranks(
        &mut self,
        ranks: usize,
        account: &Arc<Account>,
    ) -> Result<(), OverQuota> {
        match &mut self.ranks_charge {
            Some(charge) => charge.resize(ranks * ENTRY_BYTES)?,
            none => *none = Some(account.charge(Resource::Bytes, ranks * ENTRY_BYTES)?),
        }
        Ok(())
    }

    pub fn release(
        &mut self,
        link_id: usize,
        launcher: u32,
        exit: Exit,
        is_used: bool,
        now: Instant,
    ) {
        self.remove(link_id, launcher, Some(exit), is_used, now);
    }

    /// There is no `exit` if the launcher's relay has gone.
    fn remove(
        &mut self,
        link_id: usize,
        launcher: u32,
        exit: Option<Exit>,
        is_used: bool,
        now: Instant,
    ) {
        let Some(link) = self.links.get_mut(&link_id) else { return };
        let Some(rank) = link.granted.remove(&launcher) else { return };
        let (was_cut_off, exit) = (exit.is_none(), exit.unwrap_or_default());
        if let Some(attendance) = &self.attendance {
            let leaving = Leaving { rank, status: exit.status, was_cut_off };
            attendance.note_leaving(&link.host, leaving, now);
            // An agent that comes after this is a replacement, and not a late one.
            if self.has_agents {
                attendance.note_start_is_over();
            }
        }
        link.charge.shrink_to(LINK_BYTES + link.granted.len() * ENTRY_BYTES);
        if link.granted.is_empty() {
            self.askable.remove(&link_id);
        }
        // Whatever was killed may have left processes that have yet to connect.
        let was_killed = exit.status.is_none_or(|status| status < 0);
        let state = match exit.status {
            _ if !(was_killed || exit.may_have_connected && is_used) => RankClaim::Free,
            Some(0) => RankClaim::Succeeded,
            _ => RankClaim::Failed,
        };
        self.ranks.extend(rank.map(|rank| (rank, state)));
        self.live -= 1;
        self.last_left = Some(now);
        self.was_killed |= was_killed;
        self.has_failed |= exit.status != Some(0);
        if self.exits.len() < EXITS_MAX {
            let (host, user) = (link.host.clone(), link.user.clone());
            self.exits.push(Exited { host, user, rank, status: exit.status });
        }
    }

    pub fn note_alive(&mut self, link_id: usize, probe: u64) -> Result<(), Refusal> {
        if !self.link_at(link_id)?.granted.is_empty() {
            self.heard = self.heard.max(probe.min(self.clock));
            self.askable.insert(link_id);
        }
        Ok(())
    }

    pub fn publish(
        &mut self,
        link_id: usize,
        master: Master,
        wakes: &mut Wakes,
    ) -> Result<(), Refusal> {
        self.link_at(link_id)?;
        let is_plain = master.host.bytes().all(|byte| byte.is_ascii_graphic());
        if !is_plain || master.host.len() > NAME_BYTES_MAX {
            return Err(Refusal::Misuse("rank 0's host has no usable name"));
        }
        // Whoever waits for the first has been woken already.
        if self.master.replace(master).is_none() {
            let waiting = self.awaiting_master.iter().filter_map(|link_id| self.links.get(link_id));
            wakes.extend(waiting.map(|link| link.wake));
        }
        Ok(())
    }

    pub fn await_master(&mut self, link_id: usize) -> Result<(), Refusal> {
        self.link_at(link_id)?;
        self.awaiting_master.insert(link_id);
        Ok(())
    }

    /// What the link is now to be told unasked.
    pub fn take_notices(&mut self, link_id: usize) -> impl Iterator<Item = Notice> + use<> {
        let link = self.links.get_mut(&link_id);
        let is_probed = link.is_some_and(|link| std::mem::take(&mut link.is_probe_due));
        let master = self.master.clone().filter(|_| self.awaiting_master.remove(&link_id));
        is_probed.then_some(Notice::Probe(self.clock)).into_iter().chain(master.map(Notice::Master))
    }
}
