//! Requests, as a server reads them.

use super::{MAGIC, Numbering, Opcode};
use crate::blobs::{array_at, u64_at};
use crate::{Blobs, DecodeError, Decoded, Limits, Measure};

// With a one-byte tag it is copied in unaligned pieces, which stalls the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Request<'a> {
    Validate,
    Set {
        key: &'a [u8],
        value: &'a [u8],
    },
    CompareSet {
        key: &'a [u8],
        expected: &'a [u8],
        desired: &'a [u8],
    },
    Get {
        key: &'a [u8],
    },
    Add {
        key: &'a [u8],
        delta: i64,
    },
    Check {
        keys: Blobs<'a>,
    },
    Wait {
        keys: Blobs<'a>,
    },
    NumKeys,
    DeleteKey {
        key: &'a [u8],
    },
    Append {
        key: &'a [u8],
        value: &'a [u8],
    },
    MultiGet {
        keys: Blobs<'a>,
    },
    /// Keys and values alternate.
    MultiSet {
        pairs: Blobs<'a>,
    },
    CancelWait,
    Ping {
        nonce: [u8; 4],
    },
    QueuePush {
        key: &'a [u8],
        value: &'a [u8],
    },
    QueuePop {
        key: &'a [u8],
    },
    QueueLen {
        key: &'a [u8],
    },
    ListKeys,
    Barrier {
        key: &'a [u8],
        world_size: i64,
    },
}

/// The fields after an opcode: an optional count, that many groups of a key and its values, then
/// a number of fixed size.
#[derive(Clone, Copy)]
struct Shape {
    counted: bool,
    blobs_per_group: usize,
    trailer_bytes: usize,
}

impl Shape {
    fn of(opcode: Opcode) -> Self {
        let (counted, blobs_per_group, trailer_bytes) = match opcode {
            Opcode::NumKeys | Opcode::CancelWait | Opcode::ListKeys => (false, 0, 0),
            Opcode::Validate | Opcode::Ping => (false, 0, 4),
            Opcode::Get | Opcode::DeleteKey | Opcode::QueuePop | Opcode::QueueLen => (false, 1, 0),
            Opcode::Add | Opcode::Barrier => (false, 1, 8),
            Opcode::Set | Opcode::Append | Opcode::QueuePush => (false, 2, 0),
            Opcode::CompareSet => (false, 3, 0),
            Opcode::Check | Opcode::Wait | Opcode::MultiGet => (true, 1, 0),
            Opcode::MultiSet => (true, 2, 0),
        };
        Self { counted, blobs_per_group, trailer_bytes }
    }
}

/// Finds the end of the next request, reading each length once however the bytes are split.
#[derive(Debug, Default)]
pub struct Decoder {
    numbering: Numbering,
    blobs_passed: usize,
    /// How many bytes those blobs take. The last of them may not have arrived yet.
    blob_bytes: usize,
}

impl Decoder {
    pub fn new(numbering: Numbering) -> Self {
        Self { numbering, ..Self::default() }
    }

    /// Decodes the request at the start of `input`. Until [`Decoder::next_request`] is called,
    /// `input` must start with the same bytes each time, and decoding again costs next to nothing.
    #[inline(always)]
    pub fn decode<'a>(&mut self, input: &'a [u8], limits: &Limits) -> Decoded<Request<'a>> {
        let Some(&first) = input.first() else { return Ok(None) };
        let opcode =
            self.numbering.opcode(first).ok_or(DecodeError::UnknownOpcode(first.into()))?;
        let shape = Shape::of(opcode);

        let (blobs_start, groups) = match (shape.counted, u64_at(input, 1)) {
            (false, _) => (1, 1),
            (true, Some(count)) => (9, limits.admit(Measure::RequestKeys, count)?),
            (true, None) => return Ok(None),
        };
        let blob_count = groups.saturating_mul(shape.blobs_per_group);
        while self.blobs_passed < blob_count {
            let offset = blobs_start + self.blob_bytes;
            let Some(length) = u64_at(input, offset) else { return Ok(None) };
            let is_key = shape.blobs_per_group == 1
                || self.blobs_passed.is_multiple_of(shape.blobs_per_group);
            limits.admit(if is_key { Measure::KeyBytes } else { Measure::ValueBytes }, length)?;
            let end =
                limits.admit(Measure::RequestBytes, length.saturating_add(offset as u64 + 8))?;
            self.blob_bytes = end - blobs_start;
            self.blobs_passed += 1;
        }

        let blobs_end = blobs_start + self.blob_bytes;
        let end = blobs_end + shape.trailer_bytes;
        let Some(trailer) = input.get(blobs_end..end) else { return Ok(None) };
        let blobs = Blobs::new(&input[blobs_start..blobs_end], blob_count);
        Ok(Some((assemble(opcode, blobs, trailer)?, end)))
    }

    /// Call when the decoded request has been taken off the front of the input.
    pub fn next_request(&mut self) {
        *self = Self::new(self.numbering);
    }
}

#[inline(always)]
fn assemble<'a>(
    opcode: Opcode,
    blobs: Blobs<'a>,
    trailer: &[u8],
) -> Result<Request<'a>, DecodeError> {
    let mut fields = blobs;
    let mut field = || fields.next().unwrap_or_default();
    let number = || i64::from_le_bytes(array_at(trailer, 0).unwrap_or_default());
    Ok(match opcode {
        Opcode::Validate if trailer == MAGIC.to_le_bytes() => Request::Validate,
        Opcode::Validate => return Err(DecodeError::Malformed("VALIDATE has the wrong magic")),
        Opcode::Set => Request::Set { key: field(), value: field() },
        Opcode::CompareSet => {
            Request::CompareSet { key: field(), expected: field(), desired: field() }
        }
        Opcode::Get => Request::Get { key: field() },
        Opcode::Add => Request::Add { key: field(), delta: number() },
        Opcode::Check => Request::Check { keys: blobs },
        Opcode::Wait => Request::Wait { keys: blobs },
        Opcode::NumKeys => Request::NumKeys,
        Opcode::DeleteKey => Request::DeleteKey { key: field() },
        Opcode::Append => Request::Append { key: field(), value: field() },
        Opcode::MultiGet => Request::MultiGet { keys: blobs },
        Opcode::MultiSet => Request::MultiSet { pairs: blobs },
        Opcode::CancelWait => Request::CancelWait,
        Opcode::Ping => Request::Ping { nonce: array_at(trailer, 0).unwrap_or_default() },
        Opcode::QueuePush => Request::QueuePush { key: field(), value: field() },
        Opcode::QueuePop => Request::QueuePop { key: field() },
        Opcode::QueueLen => Request::QueueLen { key: field() },
        Opcode::ListKeys => Request::ListKeys,
        Opcode::Barrier => Request::Barrier { key: field(), world_size: number() },
    })
}
