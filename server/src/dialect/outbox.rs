//! Replies on their way out: small pieces copied together, large values spliced in by reference.

use std::collections::VecDeque;
use std::io::IoSlice;

use crate::snapshot::{Bytes, Piece, Unfit};
use crate::store::{Loader, Saver, Value};

/// Copying a value this small is cheaper than another entry in the kernel's scatter list.
const COPIED_VALUE_BYTES_MAX: usize = 1024;
/// Past this much copying, every value is spliced, so that a request that names one key a million
/// times costs a few bytes for each, not a million copies.
const COPIED_BYTES_MAX: usize = 256 << 10;

/// The kernel's limit on a scatter list.
const SLICES_MAX: usize = 1024;

/// Filled first and drained afterwards. Replies that come meanwhile go in another outbox.
#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    /// Each value goes out just before the byte at its offset.
    splices: VecDeque<(usize, Value)>,
    bytes_sent: usize,
    /// How much of the first splice has gone.
    splice_sent: usize,
    unsent: usize,
}

/// A place in an outbox that is being filled.
#[derive(Clone, Copy)]
pub struct Mark {
    bytes: usize,
    splices: usize,
}

impl Outbox {
    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.unsent += bytes.len();
    }

    #[inline]
    pub fn put_u64(&mut self, number: u64) {
        self.put(&number.to_le_bytes());
    }

    /// A length, then the bytes.
    #[inline]
    pub fn put_blob(&mut self, bytes: &[u8]) {
        self.put_u64(bytes.len() as u64);
        self.put(bytes);
    }

    /// Like [`Outbox::put_blob`], but shares a large value instead of copying it.
    #[inline]
    pub fn put_value(&mut self, value: &Value) {
        let cheap = value.len() <= COPIED_VALUE_BYTES_MAX && self.bytes.len() < COPIED_BYTES_MAX;
        if cheap || !value.is_shared() {
            return self.put_blob(value);
        }
        self.put_u64(value.len() as u64);
        self.splices.push_back((self.bytes.len(), value.clone()));
        self.unsent += value.len();
    }

    /// Undoes the last [`Outbox::put`], which was of this many bytes.
    pub fn take_back(&mut self, bytes: usize) {
        self.bytes.truncate(self.bytes.len() - bytes);
        self.unsent -= bytes;
    }

    #[inline]
    pub fn mark(&self) -> Mark {
        Mark { bytes: self.bytes.len(), splices: self.splices.len() }
    }

    /// What has been put since `mark`, in order.
    pub fn since(&self, mark: Mark) -> impl Iterator<Item = &[u8]> + Clone {
        let (mut from, splices) = (mark.bytes, self.splices.range(mark.splices..));
        let tail = splices.clone().next_back().map_or(from, |(offset, _)| *offset);
        let spliced = splices.flat_map(move |(offset, value)| {
            [&self.bytes[std::mem::replace(&mut from, *offset)..*offset], value]
        });
        spliced.chain([&self.bytes[tail..]])
    }

    pub fn unsent(&self) -> usize {
        self.unsent
    }

    /// The memory that this outbox holds. Spliced values are paid for where they are stored.
    pub fn footprint(&self) -> usize {
        self.bytes.capacity() + self.splices.capacity() * size_of::<(usize, Value)>()
    }

    /// How much of its footprint it needs.
    pub fn used(&self) -> usize {
        self.bytes.len() + self.splices.len() * size_of::<(usize, Value)>()
    }

    /// Moves its replies, of which nothing has been sent, into one that is empty.
    pub fn move_to(&mut self, other: &mut Self) {
        other.bytes.extend_from_slice(&self.bytes);
        other.splices.append(&mut self.splices);
        other.unsent = self.unsent;
        self.clear();
    }

    /// The unsent bytes in order, as slices that are never empty.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let (mut from, mut skip) = (self.bytes_sent, self.splice_sent);
        let tail = self.splices.back().map_or(from, |(offset, _)| *offset);
        let spliced = self.splices.iter().flat_map(move |(offset, value)| {
            let before = &self.bytes[std::mem::replace(&mut from, *offset)..*offset];
            [before, &value[std::mem::take(&mut skip)..]]
        });
        spliced.chain([&self.bytes[tail..]]).filter(|slice| !slice.is_empty())
    }

    /// Up to `bytes_max` of the unsent bytes, as a scatter list.
    pub fn front(&self, bytes_max: usize) -> impl Iterator<Item = IoSlice<'_>> {
        self.slices().take(SLICES_MAX).scan(bytes_max, |room, slice| {
            let taken = slice.len().min(*room);
            *room -= taken;
            (taken > 0).then(|| IoSlice::new(&slice[..taken]))
        })
    }

    /// Forgets the first `sent` unsent bytes.
    pub fn advance(&mut self, mut sent: usize) {
        self.unsent -= sent;
        while let Some((offset, value)) = self.splices.front() {
            let before = sent.min(offset - self.bytes_sent);
            let within = (sent - before).min(value.len() - self.splice_sent);
            self.bytes_sent += before;
            self.splice_sent += within;
            sent -= before + within;
            if self.splice_sent < value.len() {
                return;
            }
            self.splices.pop_front();
            self.splice_sent = 0;
        }
        self.bytes_sent += sent;
    }

    /// Empties it and keeps its memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.splices.clear();
        (self.bytes_sent, self.splice_sent, self.unsent) = (0, 0, 0);
    }
}

impl Outbox {
    pub fn save(&self, pieces: &mut Vec<Piece>, saver: &mut Saver) {
        let Self { bytes, splices, bytes_sent, splice_sent, unsent: _ } = self;
        let copy = |it: &[u8]| (!it.is_empty()).then(|| Piece::Bytes(Bytes::copy_from_slice(it)));
        let (mut from, mut sent) = (*bytes_sent, *splice_sent);
        for (offset, value) in splices {
            pieces.extend(copy(&bytes[std::mem::replace(&mut from, *offset)..*offset]));
            let (sent, length) = (std::mem::take(&mut sent), Some(value.len()));
            pieces.push(Piece::Value { value: saver.value(value), sent, length });
        }
        pieces.extend(copy(&bytes[from..]));
    }

    pub fn restore(pieces: Vec<Piece>, loader: &Loader) -> Result<Self, Unfit> {
        let mut outbox = Self::default();
        for piece in pieces {
            match piece {
                Piece::Bytes(bytes) => outbox.put(&bytes),
                Piece::Value { value, sent, length } => {
                    let value = loader.value(value)?;
                    let value = value.prefix(length.unwrap_or(value.len()));
                    let value = value.ok_or(Unfit("a reply is longer than its value"))?;
                    if sent > value.len() || (sent > 0 && outbox.unsent > 0) {
                        return Err(Unfit("a reply was sent out of order"));
                    }
                    outbox.unsent += value.len() - sent;
                    outbox.splice_sent += sent;
                    outbox.splices.push_back((outbox.bytes.len(), value));
                }
            }
        }
        // It may be no dearer than it was, or its job's quota could refuse it.
        outbox.bytes.shrink_to_fit();
        outbox.splices.shrink_to_fit();
        Ok(outbox)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounts::Account;

    #[test]
    fn draining_in_steps_of_any_size_gives_the_same_bytes() {
        let large = Value::new(&[7; 1100], &Account::server()).unwrap();
        let blob = [&1100_u64.to_le_bytes()[..], &large].concat();
        for step in (1..40).chain([1107, 1108, 1109, 5000]) {
            let mut outbox = Outbox::default();
            outbox.put(b"head");
            outbox.put_value(&large);
            outbox.put_value(&large);
            outbox.put(b"tail");

            let mut sent = Vec::<u8>::new();
            while outbox.unsent() > 0 {
                let before = sent.len();
                sent.extend(outbox.slices().flatten().take(step));
                outbox.advance(sent.len() - before);
            }
            assert_eq!(sent, [b"head", &blob[..], &blob, b"tail"].concat(), "step {step}");
            assert_eq!(outbox.slices().count(), 0);
        }
    }

    #[test]
    fn naming_one_value_many_times_does_not_copy_it_many_times() {
        let value = Value::new(&[7; COPIED_VALUE_BYTES_MAX], &Account::server()).unwrap();
        let mut outbox = Outbox::default();
        (0..100_000).for_each(|_| outbox.put_value(&value));
        assert!(outbox.footprint() < outbox.unsent() / 10);
    }
}
