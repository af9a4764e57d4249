//! A job's keys and waits.

use serde::{Deserialize, Serialize};

use super::{Bytes, Moment};

/// A place in [`Store::values`].
pub type ValueIndex = usize;
/// A place in [`Store::awaited`].
pub type KeyIndex = usize;
/// A [`Wait::number`].
pub type WaitNumber = usize;

#[derive(Serialize, Deserialize)]
pub struct Store {
    /// Each once, however many keys, queues and replies hold it.
    pub values: Vec<Bytes>,
    /// The names that waits refer to.
    pub awaited: Vec<Bytes>,
    pub entries: Vec<Entry>,
    /// Runs of [`PackedEntry`] in postcard's encoding, for the keys that are not in `entries`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packed: Vec<Bytes>,
    /// The version that a new key starts from.
    pub version_floor: u64,
}

/// A small value and nothing else, as nearly all keys have. Its fields go by their order.
#[derive(Serialize, Deserialize)]
pub struct PackedEntry<'a> {
    #[serde(with = "serde_bytes")]
    pub key: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub value: &'a [u8],
    pub version: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub key: Bytes,
    pub value: Option<ValueIndex>,
    pub version: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queue: Vec<ValueIndex>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiters: Vec<WaitNumber>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub barrier: Option<Barrier>,
}

#[derive(Serialize, Deserialize)]
pub struct Barrier {
    /// The key's value counts them already.
    pub arrivals: Vec<WaitNumber>,
    pub world_size: i64,
    pub first_version: u64,
    pub replaced_version: u64,
}

/// One that no entry lists has been released, and its client has yet to be told.
#[derive(Serialize, Deserialize)]
pub struct Wait {
    pub number: WaitNumber,
    /// Those that were missing when it began.
    pub keys: Vec<KeyIndex>,
    pub arrival_version: Option<u64>,
    pub since: Moment,
    pub parked_at: Moment,
    /// Of a merged wait: its clients beside the last, and how many of those an item has released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub others: Option<(u32, u32)>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_entry_keeps_its_bytes() {
        let entry = PackedEntry { key: b"key", value: b"v", version: 300 };
        assert_eq!(postcard::to_stdvec(&entry).unwrap(), b"\x03key\x01v\xac\x02");
    }
}
