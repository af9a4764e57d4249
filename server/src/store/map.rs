//! From names to entries.
//!
//! Ranks number their keys, and a node's ranks come together. So names that differ only at the end
//! share a shard and lie side by side in its index, and a node's batch misses the cache a few times
//! in all. Entries are packed in the order of their arrival, so growing moves only the index.

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;
use parking_lot::RwLock;

use super::entry::Entry;
use super::key::Name;

/// A shard is also the unit of rehashing and of listing, so even a host with few cores wants
/// enough of them to keep those short.
const SHARDS_MIN: usize = 32;
/// So many fill one of the allocator's sizes.
const CHUNK_SLOTS: usize = (10 << 10) / size_of::<Slot>();
/// A shard may keep room for this many entries unpaid for, so that a key that comes and goes does
/// not resize it.
const SLOTS_KEPT: usize = 8;

pub(super) struct Map {
    /// Clients choose the keys, so it is randomly keyed.
    hasher: ahash::RandomState,
    pub shards: Box<[CachePadded<RwLock<Shard>>]>,
}

/// A name, and where to look for it.
#[derive(Clone, Copy)]
pub(super) struct Hashed<'a> {
    pub name: &'a [u8],
    pub shard: usize,
    hash: u64,
}

#[derive(Default)]
pub(super) struct Shard {
    /// The numbers of the slots.
    index: HashTable<u32>,
    /// All but the last are full.
    chunks: Vec<Vec<Slot>>,
    /// How many of its entries have a value.
    pub values: usize,
    /// The highest version of any removed entry. New entries start here, so that a key's version
    /// keeps rising through a delete.
    pub version_floor: u64,
}

pub(super) struct Slot {
    pub name: Name,
    pub entry: Entry,
}

/// What up to a hundred numbered keys have in common.
#[inline]
pub fn stem(name: &[u8]) -> &[u8] {
    &name[..name.len().saturating_sub(2)]
}

impl Map {
    pub fn new(reactors: usize) -> Self {
        let shards = (reactors * 4).next_power_of_two().max(SHARDS_MIN);
        let shards = std::iter::repeat_with(CachePadded::default).take(shards).collect();
        Self { hasher: ahash::RandomState::new(), shards }
    }

    /// The stem chooses the shard, and two last digits are a distance in the index. So a client can
    /// make at most 65,536 names share a shard, and 100 a stretch of its index.
    #[inline]
    pub fn hash<'a>(&self, name: &'a [u8]) -> Hashed<'a> {
        let stem = self.hasher.hash_one(stem(name));
        let hash = match *name {
            [.., tens @ b'0'..=b'9', ones @ b'0'..=b'9'] => {
                let number = u64::from((tens - b'0') * 10 + (ones - b'0'));
                // The table takes a position from the low bits, and a tag from the top seven.
                stem.wrapping_add(number | number << 57)
            }
            _ => self.hasher.hash_one((stem, &name[name.len().saturating_sub(2)..])),
        };
        Hashed { name, shard: (stem >> 32) as usize & (self.shards.len() - 1), hash }
    }
}

impl Shard {
    pub fn len(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub fn find(&self, key: Hashed<'_>) -> Option<usize> {
        let found = self.index.find(key.hash, |&at| *self.slot(at as usize).name == *key.name);
        found.map(|&at| at as usize)
    }

    #[inline]
    pub fn slot(&self, at: usize) -> &Slot {
        &self.chunks[at / CHUNK_SLOTS][at % CHUNK_SLOTS]
    }

    #[inline]
    pub fn slot_mut(&mut self, at: usize) -> &mut Slot {
        &mut self.chunks[at / CHUNK_SLOTS][at % CHUNK_SLOTS]
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.chunks.iter().flatten()
    }

    /// Adds an empty entry for a name that has none, and returns its number.
    #[inline]
    pub fn insert(&mut self, key: Hashed<'_>, map: &Map) -> usize {
        let at = self.len();
        if at == self.index.capacity() {
            self.reindex(at + at / 2 + 1, map);
        }
        if at.is_multiple_of(CHUNK_SLOTS) {
            // The first chunk grows from nothing, since most jobs are small.
            self.chunks.push(Vec::with_capacity(at.min(CHUNK_SLOTS)));
        }
        let chunk = &mut self.chunks[at / CHUNK_SLOTS];
        if chunk.len() == chunk.capacity() {
            chunk.reserve_exact(chunk.len().clamp(1, CHUNK_SLOTS - chunk.len()));
        }
        chunk.push(Slot { name: key.name.into(), entry: Entry::new(self.version_floor) });
        index(&mut self.index, key.hash, at);
        at
    }

    /// The last entry takes its number.
    pub fn remove(&mut self, key: Hashed<'_>, at: usize, map: &Map) {
        if let Ok(found) = self.index.find_entry(key.hash, |&it| it as usize == at) {
            found.remove();
        }
        let last = self.len();
        let mut removed = self.chunks[last / CHUNK_SLOTS].pop().expect("it was in the index");
        if at != last {
            let moved =
                self.index.find_mut(map.hash(&removed.name).hash, |&it| it as usize == last);
            *moved.expect("every slot is in the index") = at as u32;
            std::mem::swap(self.slot_mut(at), &mut removed);
        }
        self.version_floor = self.version_floor.max(removed.entry.version);
        self.shrink(map);
    }

    /// Only entries are charged, so room that stayed would be memory beyond any quota.
    fn shrink(&mut self, map: &Map) {
        let entries = self.len();
        self.chunks.truncate(entries.div_ceil(CHUNK_SLOTS));
        if let [only] = &mut self.chunks[..]
            && only.capacity() > SLOTS_KEPT.max(3 * entries)
        {
            only.shrink_to(entries + entries / 2);
        }
        if self.index.num_buckets() > SLOTS_KEPT.max(8 * entries) {
            self.chunks.shrink_to_fit();
            self.reindex(2 * entries, map);
        }
    }

    /// In the order of the slots, which the table's own rehash would visit at random.
    #[cold]
    fn reindex(&mut self, capacity: usize, map: &Map) {
        let mut fresh = HashTable::with_capacity(capacity);
        for (at, slot) in self.slots().enumerate() {
            index(&mut fresh, map.hash(&slot.name).hash, at);
        }
        self.index = fresh;
    }

    /// Leaves it empty.
    pub fn take_slots(&mut self) -> impl Iterator<Item = Slot> + use<> {
        std::mem::take(self).chunks.into_iter().flatten()
    }

    /// The memory that it holds for slots, full or not.
    #[cfg(test)]
    pub fn footprint(&self) -> usize {
        let slots: usize = self.chunks.iter().map(Vec::capacity).sum();
        self.index.allocation_size() + slots * size_of::<Slot>()
    }
}

#[inline]
fn index(table: &mut HashTable<u32>, hash: u64, at: usize) {
    let at = u32::try_from(at).expect("so many entries would take nearly 300 GiB");
    table.insert_unique(hash, at, |_| unreachable!("it has room"));
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_shard_agrees_with_a_plain_map_as_it_grows_and_shrinks() {
        let (map, mut shard) = (Map::new(1), Shard::default());
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), HashMap::new());
        for round in 0..200_000_u64 {
            let number = random.usize(..3000);
            let name = match number % 3 {
                0 => number.to_string().into_bytes(),
                1 => format!("{}{number}", "long/".repeat(number % 11)).into_bytes(),
                _ => vec![number as u8; number % 4],
            };
            let (key, is_growing) = (map.hash(&name), round / 40_000 % 2 == 0);
            let found = shard.find(key);
            assert_eq!(found.map(|at| shard.slot(at).entry.version), model.get(&name).copied());
            match found {
                None if is_growing => {
                    let at = shard.insert(key, &map);
                    shard.slot_mut(at).entry.version = round;
                    model.insert(name, round);
                }
                Some(at) if !is_growing || random.bool() => {
                    shard.remove(key, at, &map);
                    model.remove(&name);
                }
                _ => {}
            }
            assert_eq!(shard.len(), model.len());
        }
    }

    #[test]
    fn numbered_keys_fill_the_shards_evenly() {
        let (map, mut counts) = (Map::new(1), [0; SHARDS_MIN]);
        (0..1 << 20).for_each(|rank| counts[map.hash(format!("/0/{rank}").as_bytes()).shard] += 1);
        assert!(counts.iter().all(|&count| count < 2 * (1 << 20) / SHARDS_MIN), "{counts:?}");
    }
}
