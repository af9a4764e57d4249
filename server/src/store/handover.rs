//! One job's store into a snapshot and back.
//!
//! In both directions the connections come first, with their waits and replies. The keys follow,
//! and list those waits in the order that they had.

use std::sync::Arc;
use std::time::Instant;

use ahash::HashMap;

use super::entry::{Barrier, Entry, Traffic};
use super::map::Slot;
use super::queue::ITEM_BYTES;
use super::waiter::{WaitList, Waiter};
use super::{Address, Key, Store, StoreError, Value, Wait};
use crate::accounts::{OverQuota, Resource};
use crate::snapshot::{self as saved, Bytes, Clock, Unfit};

/// Up to here, copying a key and its value takes no more memory than describing them would.
const PACKED_ENTRY_BYTES_MAX: usize = 256;
const PACKED_RUN_BYTES: usize = 64 << 10;

/// Only a failover meets this. A server that is starting has no limit in force yet.
impl From<OverQuota> for Unfit {
    fn from(_: OverQuota) -> Self {
        Self("it does not fit in its tenant's quota or the server's memory")
    }
}

/// Lends a value's bytes to the snapshot, so that saving a large store does not double it.
struct Lent(Value);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Its tables go by address, which is sound because nothing changes while it is in use.
pub struct Saver {
    pub clock: Clock,
    pub store: Arc<Store>,
    values: Vec<Bytes>,
    shared_values: HashMap<usize, saved::ValueIndex>,
    awaited: Vec<Bytes>,
    awaited_keys: HashMap<usize, saved::KeyIndex>,
    waits: HashMap<usize, saved::WaitNumber>,
}

impl Saver {
    pub fn new(store: Arc<Store>, clock: Clock) -> Self {
        let (values, awaited, shared_values, awaited_keys, waits) = Default::default();
        Self { clock, store, values, shared_values, awaited, awaited_keys, waits }
    }

    /// A reply's value may be only the start of what is saved, if it has been appended to since.
    pub fn value(&mut self, value: &Value) -> saved::ValueIndex {
        let mut add = || {
            self.values.push(Bytes::from_owner(Lent(value.whole())));
            self.values.len() - 1
        };
        match value.is_shared() {
            true => *self.shared_values.entry(value.as_ptr().addr()).or_insert_with(add),
            false => add(),
        }
    }

    pub fn key(&mut self, key: &Key) -> saved::KeyIndex {
        *self.awaited_keys.entry(key.as_ptr().addr()).or_insert_with(|| {
            self.awaited.push(Bytes::copy_from_slice(key));
            self.awaited.len() - 1
        })
    }

    pub fn retry(&mut self, retry: &Option<(Key, Instant)>) -> Option<saved::Retry> {
        let (key, since) = retry.as_ref()?;
        Some(saved::Retry { key: self.key(key), since: self.clock.save(*since) })
    }

    pub fn wait(&mut self, wait: &Wait) -> saved::Wait {
        let Wait { waiter, keys, arrival_version, parked_at, bytes: _, clients: _, age: _ } = wait;
        let Waiter { claim, address: _, since, may_need_other_keys: _ } = &**waiter;
        let (number, others) = (self.waits.len(), wait.clients() - 1);
        self.waits.insert(Arc::as_ptr(waiter).addr(), number);
        saved::Wait {
            number,
            keys: keys.iter().map(|key| self.key(key)).collect(),
            arrival_version: *arrival_version,
            since: self.clock.save(*since),
            parked_at: self.clock.save(*parked_at),
            others: (others > 0).then(|| (others, others - claim.others())),
        }
    }

    pub fn finish(mut self) -> saved::Store {
        let store = self.store.clone();
        let Store { map, ages: _, account: _, journal: _, is_replaying: _ } = &*store;
        let (mut entries, mut runs, mut version_floor) = (Vec::new(), Vec::new(), 0);
        for shard in map.shards.iter().map(|shard| shard.read()) {
            let unpacked = shard.slots().filter(|slot| !pack(slot, &mut runs));
            entries.extend(unpacked.map(|slot| self.entry(&slot.name, &slot.entry)));
            version_floor = shard.version_floor.max(version_floor);
        }
        let packed = runs.into_iter().map(Bytes::from).collect();
        saved::Store { values: self.values, awaited: self.awaited, entries, packed, version_floor }
    }

    fn entry(&mut self, key: &[u8], entry: &Entry) -> saved::Entry {
        let Entry { value, version, traffic } = entry;
        let no_traffic = Traffic::default();
        let Traffic { queue, waiters, barrier } = traffic.as_deref().unwrap_or(&no_traffic);
        saved::Entry {
            key: Bytes::copy_from_slice(key),
            value: value.as_ref().map(|value| self.value(value)),
            version: *version,
            queue: queue.iter().map(|item| self.value(item)).collect(),
            waiters: self.list(waiters),
            barrier: barrier.as_deref().map(|barrier| {
                let Barrier { ref arrivals, world_size, first_version, replaced_version } =
                    *barrier;
                let arrivals = self.list(arrivals);
                saved::Barrier { arrivals, world_size, first_version, replaced_version }
            }),
        }
    }

    fn list(&self, list: &WaitList) -> Vec<saved::WaitNumber> {
        let number = |waiter: &Waiter| self.waits.get(&std::ptr::from_ref(waiter).addr()).copied();
        list.parked().filter_map(number).collect()
    }
}

/// Returns false if it needs a full entry.
fn pack(Slot { name, entry }: &Slot, runs: &mut Vec<Vec<u8>>) -> bool {
    let &Entry { value: Some(ref value), version, traffic: None } = entry else { return false };
    if name.len() + value.len() > PACKED_ENTRY_BYTES_MAX || !value.is_unique() {
        return false;
    }
    if runs.last().is_none_or(|run| run.len() + 2 * PACKED_ENTRY_BYTES_MAX > PACKED_RUN_BYTES) {
        // The first grows from nothing, since most jobs are small.
        runs.push(Vec::with_capacity(if runs.is_empty() { 0 } else { PACKED_RUN_BYTES }));
    }
    let (packed, run) = (saved::PackedEntry { key: name, value, version }, runs.len() - 1);
    postcard::to_io(&packed, &mut runs[run]).expect("memory takes any entry");
    true
}

pub struct Loader {
    pub clock: Clock,
    pub store: Arc<Store>,
    values: Vec<Value>,
    awaited: Vec<Key>,
    entries: Vec<saved::Entry>,
    packed: Vec<Bytes>,
    waits: HashMap<saved::WaitNumber, LoadedClient>,
}

struct LoadedClient {
    waiter: Arc<Waiter>,
    /// A merged wait is listed on the keys of its last client.
    is_last: bool,
    /// How many keys list this client.
    listings: u32,
}

impl Loader {
    /// `store` must be empty.
    pub fn new(store: Arc<Store>, from: saved::Store, clock: Clock) -> Result<Self, Unfit> {
        let saved::Store { values, awaited, entries, packed, version_floor } = from;
        store.map.shards.iter().for_each(|it| it.write().version_floor = version_floor);
        let values = values.into_iter().map(|bytes| Value::new(&bytes, &store.account));
        let values = values.collect::<Result<_, _>>()?;
        let awaited = awaited.iter().map(|key| Key::from(&key[..])).collect();
        Ok(Self { clock, store, values, awaited, entries, packed, waits: HashMap::default() })
    }

    pub fn value(&self, index: saved::ValueIndex) -> Result<Value, Unfit> {
        self.values.get(index).cloned().ok_or(Unfit("a value is missing"))
    }

    pub fn key(&self, index: saved::KeyIndex) -> Result<Key, Unfit> {
        self.awaited.get(index).cloned().ok_or(Unfit("an awaited key is missing"))
    }

    pub fn retry(&self, retry: Option<saved::Retry>) -> Result<Option<(Key, Instant)>, Unfit> {
        retry.map(|it| Ok((self.key(it.key)?, self.clock.load(it.since)))).transpose()
    }

    pub fn wait(&mut self, from: saved::Wait, address: Address) -> Result<Wait, Unfit> {
        let wait = self.merged_wait(vec![from], address)?;
        if wait.clients() == 1 { Ok(wait) } else { Err(Unfit("only a relay's waits are merged")) }
    }

    /// For a wait that may have been stored as one for each client.
    pub fn merged_wait(&mut self, from: Vec<saved::Wait>, address: Address) -> Result<Wait, Unfit> {
        let numbers = Vec::from_iter(from.iter().map(|client| client.number));
        let saved::Wait { number: last, keys, arrival_version, since, parked_at, others } =
            from.into_iter().next_back().ok_or(Unfit("a wait has no client"))?;
        let (others, released) = others.unwrap_or((numbers.len() as u32 - 1, 0));
        let (Some(clients), Some(parked)) = (others.checked_add(1), others.checked_sub(released))
        else {
            return Err(Unfit("a wait's clients do not add up"));
        };
        let since = self.clock.load(since);
        let mut wait = Wait::new(&self.store, address, since, keys.len(), clients)?;
        wait.waiter.claim.keep_others(parked);
        for key in keys {
            wait.keys.push(self.key(key)?);
        }
        wait.arrival_version = arrival_version;
        wait.set_parked_at(self.clock.load(parked_at));
        for number in numbers {
            let (waiter, is_last) = (wait.waiter.clone(), number == last);
            if self.waits.insert(number, LoadedClient { waiter, is_last, listings: 0 }).is_some() {
                return Err(Unfit("two waits have one number"));
            }
        }
        Ok(wait)
    }

    pub fn finish(mut self) -> Result<(), Unfit> {
        self.store.account.clone().defer_during(|| {
            std::mem::take(&mut self.entries).into_iter().try_for_each(|it| self.entry(it))?;
            std::mem::take(&mut self.packed).into_iter().try_for_each(|run| self.unpack(&run))
        })?;
        for LoadedClient { waiter, is_last, listings } in self.waits.into_values() {
            if is_last {
                waiter.claim.filed(listings);
            } else if listings == 0 {
                waiter.claim.take_other();
            }
        }
        Ok(())
    }

    fn unpack(&self, mut run: &[u8]) -> Result<(), Unfit> {
        while !run.is_empty() {
            let (saved::PackedEntry { key, value, version }, rest) =
                postcard::take_from_bytes(run).or(Err(Unfit("its packed keys are garbled")))?;
            let value = Some(Value::new(value, &self.store.account)?);
            self.insert(key, Entry { value, version, traffic: None })?;
            run = rest;
        }
        Ok(())
    }

    fn entry(&mut self, from: saved::Entry) -> Result<(), Unfit> {
        let saved::Entry { key, value, version, queue, waiters, barrier } = from;
        let value = value.map(|index| self.value(index)).transpose()?;
        let queue = queue.into_iter().map(|index| self.value(index)).collect::<Result<_, _>>()?;
        let mut traffic = Traffic { queue, waiters: self.list(waiters)?, barrier: None };
        if let Some(saved::Barrier { arrivals, world_size, first_version, replaced_version }) =
            barrier
        {
            let arrivals = self.list(arrivals)?;
            traffic.barrier =
                Some(Box::new(Barrier { arrivals, world_size, first_version, replaced_version }));
        }

        let is_busy =
            !traffic.queue.is_empty() || !traffic.waiters.is_empty() || traffic.barrier.is_some();
        self.insert(&key, Entry { value, version, traffic: is_busy.then(|| Box::new(traffic)) })
    }

    fn insert(&self, key: &[u8], restored: Entry) -> Result<(), Unfit> {
        let (account, items) = (&self.store.account, restored.queue_len());
        let keys = usize::from(restored.value.is_some()) + usize::from(items > 0);
        account.take(Resource::Keys, keys)?;
        account.take(Resource::Bytes, items * ITEM_BYTES)?;
        let was_vacant: Result<_, StoreError> =
            self.store.update(key, |_, entry| Ok(std::mem::replace(entry, restored).is_vacant()));
        if was_vacant == Ok(true) { Ok(()) } else { Err(Unfit("a key is there twice")) }
    }

    fn list(&mut self, numbers: Vec<saved::WaitNumber>) -> Result<WaitList, Unfit> {
        let mut list = WaitList::default();
        for number in numbers {
            let client = self.waits.get_mut(&number).ok_or(Unfit("a wait is missing"))?;
            client.listings += 1;
            if client.is_last {
                list.push(client.waiter.clone());
            }
        }
        Ok(list)
    }
}
