//! Replies, as a client reads them.

use super::{NOT_READY, READY, STOP_WAITING, WAIT_CANCELED};
use crate::blobs::{array_at, u64_at};
use crate::{Blobs, DecodeError, Decoded};

/// What a request is answered with. A reply has no opcode, so its reader has to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyShape {
    /// VALIDATE, SET, APPEND, MULTI_SET and QUEUE_PUSH: no bytes.
    Nothing,
    /// PING. The number is the nonce, read as a little-endian `u32`.
    Echo,
    /// ADD, GETNUMKEYS, DELETE_KEY and QUEUE_LEN.
    Number,
    /// GET and COMPARE_SET with one blob, MULTI_GET with one for each key.
    Blobs(usize),
    /// CHECK. The number is [`READY`] or [`NOT_READY`].
    Readiness,
    /// WAIT and BARRIER.
    Release,
    /// CANCEL_WAIT, together with the release that may have overtaken it. The number is
    /// [`STOP_WAITING`] if one did, and [`WAIT_CANCELED`] otherwise.
    Cancellation,
    /// QUEUE_POP: the length before the pop, and a blob unless that is 0.
    QueueItem,
    /// LIST_KEYS: a count and that many blobs.
    KeyList,
}

/// Every reply is a number and then blobs. A part that its shape lacks is 0 or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply<'a> {
    pub number: i64,
    pub blobs: Blobs<'a>,
}

/// Finds the end of one reply, reading each length once however the bytes are split.
#[derive(Debug)]
pub struct ReplyDecoder {
    shape: ReplyShape,
    blobs_passed: usize,
    /// How many bytes those blobs take. The last of them may not have arrived yet.
    blob_bytes: usize,
}

/// What comes before a reply's blobs.
struct Head {
    number: i64,
    bytes: usize,
    blob_count: usize,
}

impl ReplyDecoder {
    pub fn new(shape: ReplyShape) -> Self {
        Self { shape, blobs_passed: 0, blob_bytes: 0 }
    }

    pub fn shape(&self) -> ReplyShape {
        self.shape
    }

    /// Decodes the reply at the start of `input`, which must start with the same bytes each time.
    pub fn decode<'a>(&mut self, input: &'a [u8]) -> Decoded<Reply<'a>> {
        let Some(head) = decode_head(self.shape, input)? else { return Ok(None) };
        let body = &input[head.bytes..];
        while self.blobs_passed < head.blob_count {
            let Some(length) = u64_at(body, self.blob_bytes) else { return Ok(None) };
            self.blob_bytes = usize::try_from(length)
                .ok()
                .and_then(|length| length.checked_add(self.blob_bytes + 8))
                .ok_or(DecodeError::Malformed("a reply announces an impossible length"))?;
            self.blobs_passed += 1;
        }
        Ok(body.get(..self.blob_bytes).map(|bytes| {
            let reply = Reply { number: head.number, blobs: Blobs::new(bytes, head.blob_count) };
            (reply, head.bytes + bytes.len())
        }))
    }
}

fn decode_head(shape: ReplyShape, input: &[u8]) -> Result<Option<Head>, DecodeError> {
    let bare = |number, bytes| Head { number, bytes, blob_count: 0 };
    let number = array_at(input, 0).map(i64::from_le_bytes);
    Ok(match (shape, input) {
        (ReplyShape::Nothing, _) => Some(bare(0, 0)),
        (ReplyShape::Blobs(blob_count), _) => Some(Head { number: 0, bytes: 0, blob_count }),
        (ReplyShape::Echo, _) => {
            array_at(input, 0).map(|nonce| bare(u32::from_le_bytes(nonce).into(), 4))
        }
        (ReplyShape::Number, _) => number.map(|number| bare(number, 8)),
        (ReplyShape::QueueItem | ReplyShape::KeyList, _) => {
            let Some(number) = number else { return Ok(None) };
            let count = usize::try_from(number)
                .map_err(|_| DecodeError::Malformed("a reply announces a negative count"))?;
            let blob_count = if shape == ReplyShape::KeyList { count } else { count.min(1) };
            Some(Head { number, bytes: 8, blob_count })
        }
        (_, []) | (ReplyShape::Cancellation, [STOP_WAITING]) => None,
        (ReplyShape::Readiness, &[status @ (READY | NOT_READY), ..])
        | (ReplyShape::Release, &[status @ STOP_WAITING, ..])
        | (ReplyShape::Cancellation, &[status @ WAIT_CANCELED, ..]) => Some(bare(status.into(), 1)),
        (ReplyShape::Cancellation, [STOP_WAITING, WAIT_CANCELED, ..]) => {
            Some(bare(STOP_WAITING.into(), 2))
        }
        _ => return Err(DecodeError::Malformed("a reply has the wrong status byte")),
    })
}
