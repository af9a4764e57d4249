//! The waits that one link has parked.
//!
//! A merged wait is one record on the link, but here it is a wait for each of its clients. So a
//! queue's item frees exactly one of them, and a diagnosis counts them all.

use std::collections::VecDeque;
use std::time::Instant;

use ahash::HashMap;
use muster_wire::Blobs;
use muster_wire::relay::Frame;

use crate::dialect::Context;
use crate::dialect::client::{Progress, StoreClient, finished};
use crate::jobs::Refusal;
use crate::store::{Address, Arrival, Key, Wait};

#[derive(Default)]
pub struct Waits {
    /// By the relay's id, which is also the tag of their wake-ups.
    pub(super) groups: HashMap<u32, Group>,
    pub(super) woken: VecDeque<u32>,
    /// How many clients of the record being served have been filed.
    pub(super) filed: u32,
    /// A key of the wait that was cancelled last, and when that wait began, for its retry.
    pub(super) cancelled: Option<(Key, Instant)>,
}

#[derive(Default)]
pub(super) struct Group {
    /// Oldest first.
    pub waits: VecDeque<Wait>,
    /// Waits on one key are released in order, and waits on several need not be.
    pub has_several_keys: bool,
}

impl Waits {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    #[inline]
    pub fn note_wake(&mut self, id: u32) {
        if self.woken.back() != Some(&id) {
            self.woken.push_back(id);
        }
    }

    /// Tells the relay how many clients of each woken wait are free.
    #[inline]
    pub fn announce(&mut self, cx: &mut Context<'_>) -> Progress<()> {
        // A group that is half filed must stay, or the rest of its record would start another.
        while let Some(id) = self.woken.pop_front_if(|_| self.filed == 0) {
            let Some(Group { waits, has_several_keys }) = self.groups.get_mut(&id) else {
                continue;
            };
            let before = waits.len();
            let mut is_over = |wait: &mut Wait| {
                cx.budget.spend(1 + wait.keys().len() / 4);
                let is_released = wait.is_released();
                cx.effects.parked.extend(is_released.then(|| cx.now - wait.parked_at()));
                is_released
            };
            match has_several_keys {
                true => waits.retain_mut(|wait| !is_over(wait)),
                false => while waits.pop_front_if(&mut is_over).is_some() {},
            }
            let released = before - waits.len();
            self.release(id, released as u32, cx);
            if cx.budget.is_spent() {
                return Progress::Paused;
            }
        }
        Progress::Done(())
    }

    pub fn wait(
        &mut self,
        id: u32,
        clients: u32,
        keys: Blobs<'_>,
        client: &mut StoreClient,
        cx: &mut Context<'_>,
    ) -> Result<Progress<()>, Refusal> {
        if self.filed == 0 {
            self.check_unused(id)?;
        }
        let (address, since) =
            (Address { tag: id, ..cx.address }, self.since(keys.clone().next(), cx));
        while self.filed < clients {
            let Some(wait) = finished!(client.wait(keys, address, since, cx)?) else { break };
            self.park(id, wait, clients, cx).has_several_keys = keys.len() > 1;
            self.filed += 1;
            if cx.budget.is_spent() && self.filed < clients {
                return Ok(Progress::Paused);
            }
        }
        // If the keys were there for one client, they were there for all the rest.
        let free = clients - std::mem::take(&mut self.filed);
        if free > 0 {
            cx.outbox.put(&Frame::release(id, free));
        }
        Ok(Progress::Done(()))
    }

    pub fn arrive(
        &mut self,
        id: u32,
        key: &[u8],
        world_size: i64,
        client: &StoreClient,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        self.check_unused(id)?;
        let (address, since) = (Address { tag: id, ..cx.address }, self.since(Some(key), cx));
        match client.store.arrive(key, world_size, address, since)? {
            Arrival::Parked(wait) => _ = self.park(id, wait, 1, cx),
            Arrival::Passed(satisfied) => {
                cx.outbox.put(&Frame::release(id, 1));
                cx.wake(satisfied);
            }
        }
        Ok(())
    }

    /// Ends the wait of one client, if any is left. The youngest goes, so the rest keep their places.
    pub fn withdraw_one(
        &mut self,
        id: u32,
        timed_out: bool,
        client: &mut StoreClient,
        cx: &mut Context<'_>,
    ) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let mut released = 0;
        while let Some(wait) = group.waits.pop_back() {
            let retry = wait.keys().first().map(|key| (key.clone(), wait.since()));
            if timed_out {
                self.cancelled = retry;
            }
            if if timed_out { client.cancel(wait, cx) } else { client.abandon(wait, cx) } {
                break;
            }
            released += 1;
        }
        self.release(id, released, cx);
    }

    pub fn abandon_all(&mut self, client: &mut StoreClient, cx: &mut Context<'_>) {
        for wait in std::mem::take(&mut self.groups).into_values().flat_map(|group| group.waits) {
            client.abandon(wait, cx);
        }
    }

    fn check_unused(&self, id: u32) -> Result<(), Refusal> {
        match self.groups.contains_key(&id) {
            true => Err(Refusal::Misuse("two parked waits have one id")),
            false => Ok(()),
        }
    }

    fn since(&self, first_key: Option<&[u8]>, cx: &Context<'_>) -> Instant {
        let retried = self.cancelled.as_ref().filter(|(key, _)| first_key == Some(key));
        retried.map_or(cx.now, |(_, since)| *since)
    }

    fn park(&mut self, id: u32, mut wait: Wait, clients: u32, cx: &Context<'_>) -> &mut Group {
        wait.set_parked_at(cx.now);
        let group = self.groups.entry(id).or_default();
        // Most groups are of one, and would otherwise get room for four.
        if group.waits.capacity() == 0 {
            group.waits.reserve_exact((clients as usize).min(64));
        }
        group.waits.push_back(wait);
        group
    }

    /// Also forgets the group if that was the last of it.
    fn release(&mut self, id: u32, clients: u32, cx: &mut Context<'_>) {
        if clients > 0 {
            cx.outbox.put(&Frame::release(id, clients));
            self.cancelled = None;
        }
        if self.groups.get(&id).is_some_and(|group| group.waits.is_empty()) {
            self.groups.remove(&id);
        }
    }
}
