//! The waits that one link has parked. Each is filed once, however many clients have merged in it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use ahash::HashMap;
use muster_wire::Blobs;
use muster_wire::relay::{CLIENTS_MAX, Frame};

use super::tickets::{self, QueueTickets};
use super::transcript::Transcript;
use crate::dialect::Context;
use crate::dialect::client::{Progress, StoreClient, finished};
use crate::dialect::pytorch::{excuse_if_finished, sole_key};
use crate::jobs::Refusal;
use crate::journal::SessionChange;
use crate::store::{Address, Arrival, Key, Store, Wait};

#[derive(Default)]
pub struct Waits {
    /// By the relay's id, which is also the tag of their wake-ups.
    pub(super) parked: HashMap<u32, Wait>,
    /// How many those have in all.
    pub(super) clients: u32,
    pub(super) woken: VecDeque<u32>,
    /// A key of the wait that was cancelled last, and when that wait began, for its retry.
    pub(super) cancelled: Option<(Key, Instant)>,
    pub(super) tickets: QueueTickets,
}

impl Waits {
    pub fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    #[inline]
    pub fn note_wake(&mut self, id: u32) {
        if self.woken.back() != Some(&id) {
            self.woken.push_back(id);
        }
    }

    /// For when wake-ups may have been missed. By id, so that a simulator's seed replays.
    pub fn wake_all(&mut self) {
        self.woken = self.parked.keys().copied().collect();
        self.woken.make_contiguous().sort_unstable();
    }

    /// The wait to [announce](Waits::announce) next.
    #[inline]
    pub fn next_woken(&mut self) -> Option<(u32, &Wait)> {
        while self.woken.pop_front_if(|id| !self.parked.contains_key(id)).is_some() {}
        if self.woken.is_empty() {
            self.woken = VecDeque::new();
        }
        let id = *self.woken.front()?;
        Some((id, &self.parked[&id]))
    }

    /// Tells the relay how many of its clients are free. `key` is the only one that it waits for.
    pub fn announce(
        &mut self,
        id: u32,
        key: Option<&Key>,
        store: &Store,
        out: &mut Transcript,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        self.woken.pop_front();
        let wait = &self.parked[&id];
        let clients = wait.released_clients();
        cx.budget.spend(2 + wait.keys().len() / 4);
        cx.note_waits_ended(wait, clients);
        self.forget(id, clients);
        self.release(id, clients, key, store, out, cx)
    }

    /// The tag of `address` is the wait's id. Returns whether it has parked.
    pub fn wait(
        &mut self,
        address: Address,
        clients: u32,
        keys: Blobs<'_>,
        client: &mut StoreClient,
        out: &mut Transcript,
        cx: &mut Context<'_>,
    ) -> Result<Progress<bool>, Refusal> {
        let (id, since) = (address.tag, self.since(keys.clone().next(), cx));
        self.check_room(id, clients)?;
        let Some(wait) = finished!(client.wait(keys, address, since, clients, cx)?) else {
            out.say(&Frame::release(id, clients), cx);
            return Ok(Progress::Done(false));
        };
        self.park(id, wait, cx);
        Ok(Progress::Done(true))
    }

    pub fn arrive(
        &mut self,
        address: Address,
        key: &[u8],
        world_size: i64,
        client: &StoreClient,
        out: &mut Transcript,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let (id, since) = (address.tag, self.since(Some(key), cx));
        self.check_room(id, 1)?;
        match client.store.arrive(key, world_size, address, since)? {
            Arrival::Parked(wait) => self.park(id, wait, cx),
            Arrival::Passed(satisfied) => {
                out.say(&Frame::release(id, 1), cx);
                cx.wake(satisfied);
            }
        }
        Ok(())
    }

    /// Ends the wait of one client, if any is still parked.
    pub fn withdraw_one(
        &mut self,
        id: u32,
        timed_out: bool,
        client: &mut StoreClient,
        out: &mut Transcript,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let Some(wait) = self.parked.get_mut(&id) else { return Ok(()) };
        if timed_out {
            self.cancelled = wait.keys().first().map(|key| (key.clone(), wait.since()));
        }
        if client.give_up_others(wait, 1, timed_out, cx) == 1 {
            self.clients -= 1;
            out.record(SessionChange::WaitsEnded { id, clients: 1 }, cx);
            return Ok(());
        }
        let (key, mut released) = (sole_key(wait).cloned(), wait.clients() - 1);
        cx.note_waits_ended(wait, released);
        let last = self.remove(id);
        if if timed_out { client.cancel(last, cx) } else { client.abandon(last, cx) } {
            out.record(SessionChange::WaitsEnded { id, clients: 1 }, cx);
        } else {
            released += 1;
        }
        self.release(id, released, key.as_ref(), &client.store, out, cx)
    }

    /// The tickets of those that were released, and not yet announced, go to other connections.
    pub fn abandon_all(&mut self, client: &mut StoreClient, cx: &mut Context<'_>) {
        self.clients = 0;
        // By id, since a hash table's order would spoil the replay of a simulator's seed.
        for mut wait in BTreeMap::from_iter(std::mem::take(&mut self.parked)).into_values() {
            client.give_up_others(&mut wait, u32::MAX, false, cx);
            let (key, others) = (sole_key(&wait).cloned(), wait.clients() - 1);
            cx.note_waits_ended(&wait, others);
            let released = others + u32::from(!client.abandon(wait, cx));
            if let Some(queue) = key.filter(|key| client.store.queue_len(key) > 0) {
                (0..released).for_each(|_| tickets::offer_again(&queue, cx));
            }
        }
    }

    /// Clients cost nothing while they are merged, but each costs a step when it leaves.
    pub(super) fn check_room(&self, id: u32, clients: u32) -> Result<(), Refusal> {
        if self.parked.contains_key(&id) {
            return Err(Refusal::Misuse("two parked waits have one id"));
        } else if self.clients as usize + clients as usize > CLIENTS_MAX {
            return Err(Refusal::Misuse("more ranks are waiting than one relay may have"));
        }
        Ok(())
    }

    fn since(&self, first_key: Option<&[u8]>, cx: &Context<'_>) -> Instant {
        let retried = self.cancelled.as_ref().filter(|(key, _)| first_key == Some(key));
        retried.map_or(cx.now, |(_, since)| *since)
    }

    fn park(&mut self, id: u32, mut wait: Wait, cx: &Context<'_>) {
        wait.set_parked_at(cx.now);
        self.insert(id, wait);
    }

    pub(super) fn insert(&mut self, id: u32, wait: Wait) {
        self.clients += wait.clients();
        self.parked.insert(id, excuse_if_finished(wait));
    }

    /// Forgets so many of a wait's clients. Returns the wait if they were its last.
    pub(super) fn forget(&mut self, id: u32, clients: u32) -> Option<Wait> {
        let wait = self.parked.get_mut(&id)?;
        if clients < wait.clients() {
            wait.forget_clients(clients);
            self.clients -= clients;
            return None;
        }
        Some(self.remove(id))
    }

    /// Nobody pays for empty slots.
    fn remove(&mut self, id: u32) -> Wait {
        let wait = self.parked.remove(&id).expect("the caller has just seen it");
        self.clients -= wait.clients();
        if self.parked.capacity() > 4 * self.parked.len() {
            self.parked.shrink_to(2 * self.parked.len());
        }
        wait
    }

    fn release(
        &mut self,
        id: u32,
        clients: u32,
        sole_key: Option<&Key>,
        store: &Store,
        out: &mut Transcript,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        if clients == 0 {
            return Ok(());
        }
        self.cancelled = None;
        out.record(SessionChange::WaitsEnded { id, clients }, cx);
        // A queue that has emptied since owes nobody a ticket.
        let Some(queue) = sole_key.filter(|key| store.queue_len(key) > 0) else {
            out.say(&Frame::release(id, clients), cx);
            return Ok(());
        };
        cx.budget.spend(clients as usize);
        for left in (1..=clients).rev() {
            let ticket = self.tickets.grant(queue, cx).inspect_err(|_| {
                (0..left).for_each(|_| tickets::offer_again(queue, cx));
            })?;
            out.record(SessionChange::Ticket { ticket, queue }, cx);
            out.say(&Frame::Ticket { id, ticket }.encode(), cx);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounts::Account;

    #[test]
    fn the_table_shrinks_as_its_waits_go() {
        let store = Store::new(Account::server(), 1);
        let wait = || match store.arrive(b"b", i64::MAX, Address::NOWHERE, Instant::now()).unwrap()
        {
            Arrival::Parked(wait) => wait,
            Arrival::Passed(_) => panic!("nobody passes"),
        };
        let mut waits = Waits::default();
        (0..1000).for_each(|id| waits.insert(id, wait()));
        (1..1000).for_each(|id| _ = waits.forget(id, 1));
        assert_eq!((waits.parked.len(), waits.clients), (1, 1));
        assert!(waits.parked.capacity() <= 4);
    }
}
