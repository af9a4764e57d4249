//! Telling PyTorch 2.1 from 1.13 and 2.0, none of which has a handshake. The server and the relay
//! both go by this.

use std::time::Duration;

use super::{Decoder, Numbering, STARTUP_KEY};
use crate::fit::{Fit, all, any, bytes_at};
use crate::{DecodeError, Limits};

/// WATCH_KEY up to 2.0, which only ever opens a connection of its own, and DELETE_KEY in 2.1.
const WATCH_OR_DELETE: u8 = 7;
/// DELETE_KEY up to 2.0, and APPEND in 2.1.
const DELETE_OR_APPEND: u8 = 8;

/// How long an APPEND's value may lag behind its key. It allows for several retransmissions.
pub const VALUE_TIMEOUT: Duration = Duration::from_secs(2);

const MAY_BE_A_WATCH: &str = "it began with opcode 7, which is DELETE_KEY in PyTorch 2.1 but \
    WATCH_KEY, which is not served, before that; for 2.1, set the job's protocol to pytorch-2.1";
pub const MAY_BE_A_DELETE: &str = "it sent opcode 8, which is DELETE_KEY in PyTorch 1.13 and 2.0 \
    but APPEND in 2.1; set the job's protocol to pytorch-2.0 or pytorch-2.1";

/// What the next request shows of its client's release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It means the same in every release.
    None,
    Proves21,
    KeyAwaited,
    /// If this lasts for [`VALUE_TIMEOUT`], refuse it with [`MAY_BE_A_DELETE`].
    ValueAwaited,
    /// Refuse it with this cause.
    Ambiguous(&'static str),
}

/// `has_spoken` is kept for the connection, and starts as false.
pub fn weigh(
    input: &[u8],
    has_spoken: &mut bool,
    limits: &Limits,
) -> Result<Evidence, DecodeError> {
    Ok(match input.first() {
        None => Evidence::None,
        Some(..WATCH_OR_DELETE) => {
            *has_spoken = true;
            Evidence::None
        }
        Some(&WATCH_OR_DELETE) if !*has_spoken => Evidence::Ambiguous(MAY_BE_A_WATCH),
        Some(&DELETE_OR_APPEND) => match Decoder::new(Numbering::V2_0).decode(input, limits)? {
            Some((_, key_end)) => weigh_what_follows_the_key(&input[key_end..]),
            None => Evidence::KeyAwaited,
        },
        Some(_) => Evidence::Proves21,
    })
}

/// A client that deletes sends nothing until it is answered or times out, so what cannot be its next
/// request is an APPEND's value. Silence proves nothing, and a wrong guess would delete a key and
/// garble the stream.
fn weigh_what_follows_the_key(bytes: &[u8]) -> Evidence {
    match (bytes.get(1..8), begins_a_request(bytes)) {
        // As a request, the first would have a key of no bytes.
        (Some([0, 0, 0, 0, 0, 0, 0]), _) | (Some(_), Fit::No) => Evidence::Proves21,
        (Some(_), Fit::Yes) => Evidence::Ambiguous(MAY_BE_A_DELETE),
        _ => Evidence::ValueAwaited,
    }
}

/// An opcode, then a key or a list of them. Every key starts with a slash, but for the start-up key.
pub fn begins_a_request(first: &[u8]) -> Fit {
    let size_at = |offset: usize| bytes_at(first, offset + 3, &[0; 5]);
    let key_at = |offset: usize| {
        let text =
            any([bytes_at(first, offset + 8, b"/"), bytes_at(first, offset + 8, STARTUP_KEY)]);
        all([size_at(offset), text])
    };
    match first {
        [] => Fit::SoFar,
        // GETNUMKEYS, whose sender is now waiting.
        [6] => Fit::Yes,
        [0..=3 | 7 | 8, ..] => key_at(1),
        [4 | 5 | 9 | 10, ..] => any([bytes_at(first, 1, &[0; 8]), all([size_at(1), key_at(9)])]),
        _ => Fit::No,
    }
}
