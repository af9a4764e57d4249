//! Which of the node's clients have been waiting for a while, be it parked or by polling.
//!
//! The driver looks now and then, and a wait counts once it has lasted from one look to the next.
//! So a start with no long wait sends no report, and keeps nothing for a rank.

use std::collections::BTreeMap;
use std::time::Instant;

use muster_wire::pytorch::Request;
use muster_wire::relay::{
    Report, STALL_NAME_BYTES_MAX, STALLED_RANKS_MAX, STALLS_MAX, StalledPoll, StalledWait, Stalls,
    is_barrier_counter,
};

use super::client::Waiting;
use super::{ClientId, Relay};

/// Requests in a row that could be polls, before the relay keeps their key.
const POLLS_OF_NOTE: u8 = 8;
/// Programs and NCCL's monitor check flags as they work, so slower polls are not waits. This does
/// not hold for PyTorch's barrier, which is a wait at any rate.
const POLLS_A_SECOND_MIN: u64 = 20;

#[derive(Default)]
pub struct Watch {
    /// When the driver last looked, and the batch that was filling then.
    last_look: Option<(Instant, u64)>,
    polls: BTreeMap<ClientId, Poll>,
    /// The batch that has the last report.
    reported_in: u64,
}

struct Poll {
    key: Vec<u8>,
    /// Since the last look.
    requests: u64,
    /// The first look that found it.
    since: Option<Instant>,
}

impl Relay {
    #[inline]
    pub(super) fn count_poll(&mut self, id: ClientId, request: &Request<'_>) {
        let key = match *request {
            Request::Add { key, delta: 0 } => Some(key),
            Request::Check { mut keys } => keys.next(),
            _ => None,
        };
        let polls = &mut self.clients[id].polls_in_a_row;
        let Some(key) = key.filter(|key| key.len() <= STALL_NAME_BYTES_MAX) else {
            *polls = 0;
            return;
        };
        *polls = polls.saturating_add(1);
        if *polls >= POLLS_OF_NOTE {
            let is_same_run = *polls > POLLS_OF_NOTE;
            match self.watch.polls.get_mut(&id).filter(|it| is_same_run && it.key == key) {
                Some(poll) => poll.requests += 1,
                None => {
                    self.watch.polls.insert(id, Poll { key: key.into(), requests: 1, since: None });
                }
            }
        }
    }

    /// Whether a later look could find something, even if no more requests come.
    pub fn may_stall(&self) -> bool {
        self.has_waits() || !self.filling.is_empty() || !self.watch.polls.is_empty()
    }

    /// The waits and polls that have gone on since the last call.
    pub fn look_for_stalls(&mut self, now: Instant) -> Stalls {
        let (at, batch) =
            self.watch.last_look.replace((now, self.batch_number)).unwrap_or((now, 0));
        let polls = self.lasting_polls(at, now);
        Stalls { waits: self.waits_parked_before(batch), polls, agents: Vec::new() }
    }

    pub fn report_stalls(&mut self, stalls: Stalls) {
        self.watch.reported_in = self.batch_number;
        self.report(&Report::Stalls(stalls));
    }

    pub fn has_unsent_stalls(&self) -> bool {
        self.watch.reported_in == self.batch_number
    }

    fn waits_parked_before(&self, batch: u64) -> Vec<StalledWait> {
        let lasting = self.waits.iter().filter_map(|(id, members)| {
            let clients = members.iter().map(|&member| &self.clients[member]);
            let parked = clients.filter(|it| it.waiting == Waiting::Parked(id));
            let ranks = parked.filter(|it| it.last_batch < batch).filter_map(|it| it.rank);
            let ranks = Vec::from_iter(ranks.take(STALLED_RANKS_MAX));
            (!ranks.is_empty()).then_some(StalledWait { id: id as u32, ranks })
        });
        lasting.take(STALLS_MAX).collect()
    }

    fn lasting_polls(&mut self, last_look: Instant, now: Instant) -> Vec<StalledPoll> {
        let mut lasting: Vec<StalledPoll> = Vec::new();
        let requests_min = POLLS_A_SECOND_MIN * (now - last_look).as_secs().max(1);
        self.watch.polls.retain(|&id, poll| {
            let client = self.clients.get(id);
            let client = client.filter(|it| it.is_connected && it.polls_in_a_row >= POLLS_OF_NOTE);
            let requests = std::mem::take(&mut poll.requests);
            let Some(client) = client.filter(|_| requests > 0) else { return false };
            let Some(since) = poll.since else {
                poll.since = Some(now);
                return true;
            };
            if requests < requests_min && !is_barrier_counter(&poll.key) {
                return false;
            }
            if lasting.len() < STALLS_MAX && lasting.iter().all(|it| it.key != poll.key) {
                let key = poll.key.clone();
                lasting.push(StalledPoll { key, clients: 0, ranks: Vec::new(), seconds: 0 });
            }
            if let Some(all) = lasting.iter_mut().find(|it| it.key == poll.key) {
                all.clients += 1;
                all.ranks.extend(client.rank.filter(|_| all.ranks.len() < STALLED_RANKS_MAX));
                all.seconds = all.seconds.max((now - since).as_secs() as u32);
            }
            true
        });
        lasting
    }
}
