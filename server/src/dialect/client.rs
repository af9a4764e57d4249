//! What the store dialects have in common: the way into the job's store, work on lists of keys
//! that can pause and go on, and the ways out of a wait.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use muster_wire::{Blobs, Bookmark};

use super::Context;
use crate::jobs::{GivenUp, Refusal};
use crate::snapshot::Unfit;
use crate::store::{Address, Departure, Filing, Key, Loader, Satisfied, Saver, Store, Wait};

/// How many of an abandoned wait's keys are looked at to name one that is still missing.
const MISSING_KEY_PROBES_MAX: usize = 64;

/// Work that stops when the budget is spent. `Paused` asks for the same call again.
#[derive(Debug)]
pub enum Progress<T> {
    Done(T),
    Paused,
}

/// Returns from a function that yields `Progress` if `$work` paused.
macro_rules! finished {
    ($work:expr) => {
        match $work {
            Progress::Done(outcome) => outcome,
            Progress::Paused => return Ok(Progress::Paused),
        }
    };
}
pub(super) use finished;

/// One connection's use of its job's store.
pub struct StoreClient {
    pub store: Arc<Store>,
    /// Boxed because nearly every request finishes in one go.
    paused: Option<Box<Paused>>,
    /// Waits that have been given up, and are still being taken off their keys.
    departures: Vec<Departure>,
}

enum Paused {
    Reading(Bookmark),
    Filing(Bookmark, Filing),
    Writing(Bookmark, Satisfied),
    Listing { next_shard: usize, keys: Vec<Key> },
    Clearing { next_shard: usize, keys: Vec<Key> },
    Naming(std::vec::IntoIter<Key>),
}

impl StoreClient {
    pub fn open(cx: &Context<'_>, starts_a_launch: bool) -> Self {
        Self { store: cx.job.open_store(starts_a_launch), paused: None, departures: Vec::new() }
    }

    /// Whether a request is half done, and so perhaps half answered.
    pub fn is_mid_request(&self) -> bool {
        self.paused.is_some()
    }

    /// Whether it is in a request, or has waits to [withdraw](StoreClient::withdraw).
    pub fn has_work_left(&self) -> bool {
        self.is_mid_request() || !self.departures.is_empty()
    }

    fn pause<T>(&mut self, paused: Paused) -> Progress<T> {
        self.paused = Some(Box::new(paused));
        Progress::Paused
    }

    fn unpause(&mut self) -> Option<Paused> {
        self.paused.take().map(|paused| *paused)
    }

    /// Calls `read` for each key until it breaks. Returns whether it reached the end.
    #[inline]
    pub fn read_each(
        &mut self,
        mut keys: Blobs<'_>,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&Store, &[u8], &mut Context<'_>) -> ControlFlow<()>,
    ) -> Progress<bool> {
        if let Some(Paused::Reading(at)) = self.unpause() {
            keys = keys.resume(at);
        }
        while let Some(key) = keys.next() {
            if read(&self.store, key, cx).is_break() {
                return Progress::Done(false);
            }
            cx.budget.spend_on_bytes(key.len());
            if cx.budget.is_spent() && !keys.is_empty() {
                return self.pause(Paused::Reading(keys.bookmark()));
            }
        }
        Progress::Done(true)
    }

    /// Whether every key is present.
    pub fn check(&mut self, keys: Blobs<'_>, cx: &mut Context<'_>) -> Progress<bool> {
        self.read_each(keys, cx, |store, key, _| match store.contains(key) {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        })
    }

    /// Returns the wait to park, or `None` if there is nothing to wait for.
    pub fn wait(
        &mut self,
        keys: Blobs<'_>,
        address: Address,
        since: Instant,
        clients: u32,
        cx: &mut Context<'_>,
    ) -> Result<Progress<Option<Wait>>, Refusal> {
        let (mut keys, mut filing) = match self.unpause() {
            Some(Paused::Filing(at, filing)) => (keys.resume(at), filing),
            _ => (keys, Filing::new(address, since, keys.len()).for_clients(clients)),
        };
        while let Some(key) = keys.next() {
            let filed = self.store.file(&mut filing, key);
            cx.budget.spend_on_bytes(key.len());
            if filed.is_err() || (cx.budget.is_spent() && !keys.is_empty()) {
                // After a refusal, `leave` finds the half-filed wait here and withdraws it.
                let paused = self.pause(Paused::Filing(keys.bookmark(), filing));
                return Ok(filed.map(|()| paused)?);
            }
        }
        Ok(Progress::Done(filing.finish()))
    }

    /// Writes alternating keys and values, and wakes nobody until all are written.
    pub fn set_all(
        &mut self,
        pairs: Blobs<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Progress<()>, Refusal> {
        let (mut pairs, mut satisfied) = match self.unpause() {
            Some(Paused::Writing(at, satisfied)) => (pairs.resume(at), satisfied),
            _ => (pairs, Satisfied::default()),
        };
        while let (Some(key), Some(value)) = (pairs.next(), pairs.next()) {
            let written = self.store.set(key, value).map(|more| satisfied.merge(more));
            cx.budget.spend(2);
            cx.budget.spend_on_bytes(key.len() + value.len());
            if written.is_err() || (cx.budget.is_spent() && !pairs.is_empty()) {
                // After a refusal, `leave` finds the waiters here and wakes them.
                let paused = self.pause(Paused::Writing(pairs.bookmark(), satisfied));
                return Ok(written.map(|()| paused)?);
            }
        }
        cx.wake(satisfied);
        Ok(Progress::Done(()))
    }

    /// Replies with the number of keys that have a value, and then each as a blob.
    pub fn list_keys(&mut self, cx: &mut Context<'_>) -> Progress<()> {
        let (first_shard, mut keys) = match self.unpause() {
            Some(Paused::Naming(keys)) => return self.name_keys(keys, cx),
            Some(Paused::Listing { next_shard, keys }) => (next_shard, keys),
            _ => (0, Vec::new()),
        };
        for shard in first_shard..self.store.shard_count() {
            self.store.visit_shard(shard, |view| {
                cx.budget.spend(1);
                keys.extend(view.has_value().then(|| view.key()));
            });
            cx.budget.spend(1);
            if cx.budget.is_spent() {
                return self.pause(Paused::Listing { next_shard: shard + 1, keys });
            }
        }
        cx.outbox.put_u64(keys.len() as u64);
        self.name_keys(keys.into_iter(), cx)
    }

    fn name_keys(
        &mut self,
        mut keys: std::vec::IntoIter<Key>,
        cx: &mut Context<'_>,
    ) -> Progress<()> {
        while let Some(key) = keys.next() {
            cx.outbox.put_blob(&key);
            cx.budget.spend_on_bytes(key.len());
            if cx.budget.is_spent() {
                return self.pause(Paused::Naming(keys));
            }
        }
        Progress::Done(())
    }

    /// Drops every value and queue whose key does not start with `spared`. Waits stay.
    pub fn clear(&mut self, spared: &[u8], cx: &mut Context<'_>) -> Progress<()> {
        let (mut next_shard, mut keys) = match self.unpause() {
            Some(Paused::Clearing { next_shard, keys }) => (next_shard, keys),
            _ => (0, Vec::new()),
        };
        loop {
            if let Some(key) = keys.last() {
                if self.store.pop(key).is_none() {
                    self.store.delete(key);
                    keys.pop();
                }
            } else if next_shard < self.store.shard_count() {
                self.store.visit_shard(next_shard, |view| {
                    cx.budget.spend(1);
                    keys.extend((!view.name().starts_with(spared)).then(|| view.key()));
                });
                next_shard += 1;
            } else {
                return Progress::Done(());
            }
            cx.budget.spend(2);
            if cx.budget.is_spent() {
                return self.pause(Paused::Clearing { next_shard, keys });
            }
        }
    }

    /// Ends a wait that its client has timed out on. Returns false if the release came first.
    pub fn cancel(&mut self, wait: Wait, cx: &mut Context<'_>) -> bool {
        cx.note_waits_ended(&wait, 1);
        let departure = self.store.cancel(wait);
        departure.map(|departure| self.depart(departure, true, cx)).is_some()
    }

    /// Ends a wait whose client has gone. Returns false if the release came first.
    pub fn abandon(&mut self, wait: Wait, cx: &mut Context<'_>) -> bool {
        cx.note_waits_ended(&wait, 1);
        wait.abandon().map(|departure| self.depart(departure, false, cx)).is_some()
    }

    /// As [`Wait::withdraw_others`], for clients that have timed out or gone.
    pub fn give_up_others(
        &self,
        wait: &mut Wait,
        clients: u32,
        timed_out: bool,
        cx: &mut Context<'_>,
    ) -> u32 {
        let gone = wait.withdraw_others(clients);
        cx.note_waits_ended(wait, gone);
        self.note_given_up(wait, gone, timed_out, cx);
        gone
    }

    /// Ends a wait that nobody has given up on, whether or not it has been released.
    pub fn end_quietly(&mut self, wait: Wait, cx: &mut Context<'_>) {
        cx.note_waits_ended(&wait, 1);
        self.departures.extend(wait.abandon());
    }

    fn depart(&mut self, departure: Departure, timed_out: bool, cx: &mut Context<'_>) {
        self.note_given_up(departure.wait(), 1, timed_out, cx);
        self.departures.push(departure);
    }

    fn note_given_up(&self, wait: &Wait, clients: u32, timed_out: bool, cx: &mut Context<'_>) {
        if clients == 0 {
            return;
        }
        let mut probed = wait.keys().iter().take(MISSING_KEY_PROBES_MAX);
        if let Some(key) = probed.find(|key| !self.store.contains(key)).or(wait.keys().last()) {
            let (waited, is_barrier) = (cx.now - wait.since(), wait.is_barrier());
            let given_up = GivenUp { waited, timed_out, is_barrier };
            let mut incidents = cx.job.incidents();
            (0..clients).for_each(|_| incidents.record_given_up(key, given_up, cx.now));
            cx.budget.spend(clients as usize - 1);
        }
    }

    /// Takes given-up waits off their keys. Call it until it is done before serving anything else.
    #[inline]
    pub fn withdraw(&mut self, cx: &mut Context<'_>) -> Progress<()> {
        while let Some(departure) = self.departures.last_mut() {
            match self.store.withdraw(departure) {
                Some(steps) => cx.budget.spend(steps),
                None => drop(self.departures.pop()),
            }
            if cx.budget.is_spent() {
                return Progress::Paused;
            }
        }
        Progress::Done(())
    }

    /// Winds up whatever was half done. Parked waits must have been abandoned first.
    pub fn leave(&mut self, cx: &mut Context<'_>) -> Progress<()> {
        match self.unpause() {
            Some(Paused::Writing(_, satisfied)) => cx.wake(satisfied),
            Some(Paused::Filing(_, filing)) => {
                self.departures.extend(filing.finish().and_then(Wait::abandon));
            }
            _ => {}
        }
        self.withdraw(cx)
    }
}

impl StoreClient {
    /// Returns whether there is a client. Waits that it has given up are listed in no snapshot.
    pub fn save(client: &Option<Self>, saver: &Saver) -> Result<bool, Unfit> {
        let Some(Self { store, paused, departures: _ }) = client else { return Ok(false) };
        match paused {
            Some(_) => Err(Unfit("a request is half done")),
            None if !Arc::ptr_eq(store, &saver.store) => {
                Err(Unfit("a client has a replaced store"))
            }
            None => Ok(true),
        }
    }

    pub fn restore(has_store: bool, loader: &Loader) -> Option<Self> {
        has_store.then(|| Self {
            store: loader.store.clone(),
            paused: None,
            departures: Vec::new(),
        })
    }
}
