//! The link between a node's relay and the server. `docs/protocols/relay.md` gives the format.

mod frame;
mod greeting;
mod launch;
mod record;
mod stalls;

pub use frame::{Answer, Frame, is_read_again};
pub use greeting::{ALPN, Hello, MAGIC, VERSION, Welcome};
pub use launch::{
    Claim, EXITS_MAX, Exit, HOSTS_IN_REPORT_MAX, Master, Notice, Report, Verdict, from_json,
};
pub use record::{Control, NO_WAIT, Record, RecordDecoder};
pub use stalls::{
    AwaitedRound, STALL_NAME_BYTES_MAX, STALLED_RANKS_MAX, STALLS_MAX, StalledAgent, StalledPoll,
    StalledWait, Stalls, is_barrier_counter, is_exit_barrier,
};

use crate::DecodeError;
use crate::blobs::array_at;

/// The most connections that one relay serves, and so the most that can share a wait.
pub const CLIENTS_MAX: usize = 4096;

fn u32_at(input: &[u8], offset: usize) -> Option<u32> {
    array_at(input, offset).map(u32::from_le_bytes)
}

/// A `u16` length and that many bytes, and the offset that follows them.
fn text_at(input: &[u8], offset: usize) -> Option<(&[u8], usize)> {
    let start = offset + 2;
    let end = start + usize::from(u16::from_le_bytes(array_at(input, offset)?));
    Some((input.get(start..end)?, end))
}

/// Anything past 65,535 bytes is left out.
fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    let length = u16::try_from(text.len()).unwrap_or(u16::MAX);
    out.extend(length.to_le_bytes());
    out.extend(&text[..length.into()]);
}

fn unknown(kind: u8) -> DecodeError {
    DecodeError::UnknownOpcode(kind.into())
}
