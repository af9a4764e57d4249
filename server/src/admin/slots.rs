//! The admin address's connections, and each requester's share of them.
//!
//! When all are taken and another client is waiting, one that has kept us waiting past its grace
//! loses its slot, so slow clients cannot lock others out.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::connection::READ_TIMEOUT;
use crate::accounts::{Account, Holding, Resource};
use crate::server::Requester;

/// No requester may claim these, so a newcomer is always heard: it may be a health check.
const SPARE: u64 = 16;
/// Beyond its reserve, the address may use half of the descriptors that jobs have left, up to this.
const BORROWED_MAX: u64 = 4096;
/// What a connection can hold: a head, a body and TLS's buffers.
pub const SLOT_BYTES: u64 = 128 << 10;
/// Borrowed slots fit in this fraction of `memory_max`.
const MEMORY_DIVISOR: u64 = 16;
/// Many round trips, so that a launch's own crowd evicts nobody. It also sets how fast a backlog of
/// slow clients clears: a full table of them in each such time.
const GRACE: Duration = Duration::from_millis(250);
/// A requester with no more slots than this is no part of the crowd, so another's storm does not
/// shorten its time. The spare slots always have only [`GRACE`].
const FEW: u64 = 4;

pub struct ConnectionSlots {
    reserved: u64,
    server: Arc<Account>,
    table: Mutex<Table>,
    vacated: Notify,
}

#[derive(Default)]
struct Table {
    occupants: Slab<Occupant>,
    /// Those that we wait for, by the end of their grace.
    idle: BTreeSet<(Instant, usize)>,
    claims: HashMap<Requester, u64>,
    claimed: u64,
}

#[derive(Default)]
struct Occupant {
    grace_end: Option<Instant>,
    claim: Option<(Requester, u64)>,
    evicted: Arc<Notify>,
}

/// Given up on drop.
pub struct Slot {
    slots: Arc<ConnectionSlots>,
    index: usize,
    evicted: Arc<Notify>,
}

#[derive(Debug)]
pub struct Overloaded;

impl ConnectionSlots {
    pub fn new(reserved: u64, server: Arc<Account>) -> Arc<Self> {
        Arc::new(Self { reserved, server, table: Mutex::default(), vacated: Notify::new() })
    }

    fn capacity(&self) -> u64 {
        let limit = |resource| self.server.limit(resource).unwrap_or_default();
        let used = self.server.used(Resource::Connections);
        let by_descriptors = limit(Resource::Connections).saturating_sub(used) / 2;
        let by_memory = limit(Resource::Bytes) / MEMORY_DIVISOR / SLOT_BYTES;
        self.reserved + BORROWED_MAX.min(by_descriptors).min(by_memory)
    }

    pub async fn take(self: &Arc<Self>) -> Slot {
        loop {
            match self.try_take() {
                Ok(slot) => return slot,
                Err(pause) => drop(timeout(pause, self.vacated.notified()).await),
            }
        }
    }

    /// Failing that, it evicts one whose grace is over, and says when to try again.
    fn try_take(self: &Arc<Self>) -> Result<Slot, Duration> {
        let (mut table, now) = (self.table.lock(), Instant::now());
        if (table.occupants.len() as u64) < self.capacity() {
            let index = table.occupants.insert(Occupant::default());
            table.set_idle(index, Some(now));
            let evicted = table.occupants[index].evicted.clone();
            return Ok(Slot { slots: self.clone(), index, evicted });
        }
        match table.idle.first() {
            Some(&(grace_end, _)) if now < grace_end => return Err(GRACE.min(grace_end - now)),
            Some(&(_, index)) => table.occupants[index].evicted.notify_one(),
            None => {}
        }
        Err(GRACE)
    }
}

impl Table {
    fn set_idle(&mut self, index: usize, since: Option<Instant>) {
        let occupant = &mut self.occupants[index];
        let held = occupant.claim.as_ref().and_then(|(requester, _)| self.claims.get(requester));
        let grace = if held.is_some_and(|&held| held <= FEW) { READ_TIMEOUT } else { GRACE };
        let grace_end = since.map(|since| since + grace);
        if let Some(before) = std::mem::replace(&mut occupant.grace_end, grace_end) {
            self.idle.remove(&(before, index));
        }
        self.idle.extend(grace_end.map(|grace_end| (grace_end, index)));
    }

    fn unclaim(&mut self, index: usize) {
        let Some((requester, slots)) = self.occupants[index].claim.take() else { return };
        self.claimed -= slots;
        let held = self.claims.remove(&requester).unwrap_or_default() - slots;
        self.claims.extend((held > 0).then_some((requester, held)));
    }
}

impl Slot {
    /// Poll this after the connection. If the client has spoken meanwhile, the delay was ours.
    pub async fn evicted(&self) {
        loop {
            self.evicted.notified().await;
            tokio::task::yield_now().await;
            let grace_end = self.slots.table.lock().occupants[self.index].grace_end;
            if grace_end.is_some_and(|grace_end| grace_end <= Instant::now()) {
                return;
            }
            self.slots.vacated.notify_one();
        }
    }

    /// Counts this connection as `slots` of the requester's, if its share allows.
    pub fn claim(&self, requester: &Requester, slots: u64) -> Result<(), Overloaded> {
        let (mut table, claim) = (self.slots.table.lock(), Some((requester.clone(), slots)));
        // What has been begun for it is not thrown away.
        if table.occupants[self.index].claim == claim {
            return Ok(());
        }
        table.unclaim(self.index);
        let job = table.claims.get(requester).unwrap_or(&0) + slots;
        let free = (self.slots.capacity() - SPARE).checked_sub(table.claimed + slots);
        if !free.is_some_and(|free| Holding { tenant: None, job }.is_within_share(free)) {
            return Err(Overloaded);
        }
        table.claims.insert(requester.clone(), job);
        table.claimed += slots;
        table.occupants[self.index].claim = claim;
        Ok(())
    }

    /// Keeps the slot safe during `work`, and starts the client's grace afresh after it.
    pub async fn keep_during<T>(&self, work: impl Future<Output = T>) -> T {
        self.slots.table.lock().set_idle(self.index, None);
        let outcome = work.await;
        self.note_progress();
        outcome
    }

    pub fn note_progress(&self) {
        self.slots.table.lock().set_idle(self.index, Some(Instant::now()));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut table = self.slots.table.lock();
        table.set_idle(self.index, None);
        table.unclaim(self.index);
        table.occupants.remove(self.index);
        self.slots.vacated.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(slots: &Arc<ConnectionSlots>, requester: &Requester) -> Vec<Slot> {
        let claimed = || slots.try_take().ok().filter(|slot| slot.claim(requester, 1).is_ok());
        std::iter::from_fn(claimed).collect()
    }

    #[test]
    fn each_storm_leaves_room_for_the_next_requester_and_all_leave_the_spare_slots() {
        let slots = ConnectionSlots::new(1000 + SPARE, Account::server());
        let storms = ["a", "b", "c", "d"].map(|it| fill(&slots, &Requester::Tenant(it.into())));
        assert_eq!(storms.each_ref().map(Vec::len), [942, 55, 3, 0]);
        let newcomers: Vec<_> = std::iter::from_fn(|| slots.try_take().ok()).collect();
        assert_eq!(newcomers.len() as u64, SPARE);

        drop((storms, newcomers));
        let table = slots.table.lock();
        assert!(table.claims.is_empty() && table.idle.is_empty() && table.claimed == 0);
    }

    #[test]
    fn a_storm_and_the_unheard_are_evicted_before_a_requester_with_few_connections() {
        let slots = ConnectionSlots::new(100 + SPARE, Account::server());
        let bystander = slots.try_take().unwrap();
        bystander.claim(&Requester::Operator, 1).unwrap();
        bystander.note_progress();
        let storm = fill(&slots, &Requester::Stranger);
        storm.iter().for_each(Slot::note_progress);
        let _unheard = slots.try_take().unwrap();
        assert_eq!(slots.table.lock().idle.last().unwrap().1, bystander.index);
    }

    #[tokio::test]
    async fn a_client_that_has_spoken_since_it_was_chosen_is_not_evicted() {
        let slots = ConnectionSlots::new(SPARE, Account::server());
        let slot = slots.try_take().unwrap();
        slot.evicted.notify_one();
        let is_evicted = slot.keep_during(async {
            tokio::select! {
                () = slot.evicted() => true,
                () = slots.vacated.notified() => false,
            }
        });
        assert!(!is_evicted.await);
    }

    #[test]
    fn a_large_reply_counts_as_several_connections() {
        let slots = ConnectionSlots::new(1000 + SPARE, Account::server());
        let [first, second] = [(); 2].map(|()| slots.try_take().unwrap());
        assert!(first.claim(&Requester::Operator, 900).is_ok());
        assert!(second.claim(&Requester::Operator, 50).is_err());
        assert!(second.claim(&Requester::Stranger, 50).is_ok());
    }
}
