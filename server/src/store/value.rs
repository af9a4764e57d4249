//! Values: inline when tiny, otherwise one allocation that every reader shares.

use std::ops::Deref;
use std::sync::Arc;

use triomphe::ThinArc;

use super::append_only::AppendOnly;
use crate::accounts::{Account, Charge, OverQuota, Resource};
use crate::allocator::resident_bytes;

/// Holds any `i64` in decimal, so counters never allocate, and keeps a [`Value`] at 24 bytes.
const INLINE_BYTES_MAX: usize = 22;
/// The reference counts, the charge and the allocator's two headers.
const BLOB_OVERHEAD_BYTES: usize = 96;

#[derive(Clone)]
pub struct Value(Repr);

#[derive(Clone)]
enum Repr {
    Inline {
        length: u8,
        bytes: [u8; INLINE_BYTES_MAX],
    },
    // The charge lives with the bytes, so a value that was overwritten stays paid for until the
    // last reply that holds it has been sent.
    // The number is how much of the bytes this value is.
    Fixed(ThinArc<Charge, u8>, usize),
    /// It has been appended to. Readers' shorter values share the buffer.
    Growing(Arc<Blob>, usize),
}

struct Blob {
    buffer: AppendOnly,
    _charge: Charge,
}

impl Value {
    #[inline(always)]
    pub fn new(bytes: &[u8], account: &Arc<Account>) -> Result<Self, OverQuota> {
        if bytes.len() <= INLINE_BYTES_MAX {
            return Ok(Self::inline(bytes, &[]));
        }
        let charge = account.charge(Resource::Bytes, cost(bytes.len()))?;
        Ok(Self(Repr::Fixed(ThinArc::from_header_and_slice(charge, bytes), bytes.len())))
    }

    pub fn from_number(number: i64) -> Self {
        Self::inline(itoa::Buffer::new().format(number).as_bytes(), &[])
    }

    fn inline(head: &[u8], tail: &[u8]) -> Self {
        let length = head.len() + tail.len();
        let mut bytes = [0; INLINE_BYTES_MAX];
        bytes[..head.len()].copy_from_slice(head);
        bytes[head.len()..length].copy_from_slice(tail);
        Self(Repr::Inline { length: length as u8, bytes })
    }

    /// Copies the value only when its buffer is full, and then into one that is a quarter larger.
    pub fn append(&mut self, tail: &[u8], account: &Arc<Account>) -> Result<(), OverQuota> {
        let needed = self.len() + tail.len();
        match &mut self.0 {
            _ if tail.is_empty() => {}
            Repr::Growing(blob, length) if blob.buffer.append(*length, tail) => *length = needed,
            _ if needed <= INLINE_BYTES_MAX => *self = Self::inline(self, tail),
            _ => {
                let capacity = needed.max(self.len() + self.len() / 4);
                let _charge = account.charge(Resource::Bytes, cost(capacity))?;
                let buffer = AppendOnly::with_capacity(capacity);
                assert!(buffer.append(0, self) && buffer.append(self.len(), tail));
                *self = Self(Repr::Growing(Arc::new(Blob { buffer, _charge }), needed));
            }
        }
        Ok(())
    }

    /// The longest value that shares these bytes.
    pub(super) fn whole(&self) -> Self {
        match &self.0 {
            Repr::Inline { .. } => self.clone(),
            Repr::Fixed(shared, _) => Self(Repr::Fixed(shared.clone(), shared.slice.len())),
            Repr::Growing(blob, _) => Self(Repr::Growing(blob.clone(), blob.buffer.bytes().len())),
        }
    }

    pub fn prefix(&self, length: usize) -> Option<Self> {
        let bytes = self.get(..length)?;
        Some(match &self.0 {
            Repr::Inline { .. } => Self::inline(bytes, &[]),
            Repr::Fixed(shared, _) => Self(Repr::Fixed(shared.clone(), length)),
            Repr::Growing(blob, _) => Self(Repr::Growing(blob.clone(), length)),
        })
    }

    /// Whether no reply holds these bytes, and no room is kept behind them.
    pub(super) fn is_unique(&self) -> bool {
        match &self.0 {
            Repr::Inline { .. } => true,
            Repr::Fixed(shared, _) => ThinArc::strong_count(shared) == 1,
            Repr::Growing(..) => false,
        }
    }

    /// Whether a clone would refer to the same bytes instead of copying them.
    pub fn is_shared(&self) -> bool {
        !matches!(self.0, Repr::Inline { .. })
    }
}

fn cost(capacity: usize) -> usize {
    resident_bytes(capacity + BLOB_OVERHEAD_BYTES)
}

impl Deref for Value {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Repr::Inline { length, bytes } => &bytes[..usize::from(*length)],
            Repr::Fixed(shared, length) => &shared.slice[..*length],
            Repr::Growing(blob, length) => &blob.buffer.bytes()[..*length],
        }
    }
}

/// Values may be secrets, so not even a debug line shows one.
impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Value({} bytes)", self.len())
    }
}
