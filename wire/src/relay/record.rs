//! What a relay sends: PyTorch's own requests, and records of its own from 0x80 up.

use super::launch::to_json;
use super::{CLIENTS_MAX, Report, put_text, text_at, u32_at, unknown};
use crate::blobs::u64_at;
use crate::pytorch::{Decoder, Opcode, Request};
use crate::{Blobs, DecodeError, Decoded, Limits};

/// Cancels nothing, and is answered all the same.
pub const NO_WAIT: u32 = u32::MAX;
const UNKNOWN_RANK: u32 = u32::MAX;

const PARK: u8 = 0x80;
const CANCEL: u8 = 0x81;
const ABANDON: u8 = 0x82;
const EXPECT: u8 = 0x83;
const JOIN: u8 = 0x84;
const LEAVE: u8 = 0x85;
const END: u8 = 0x86;
const USE: u8 = 0x87;
const PASS: u8 = 0x88;
const REPORT: u8 = 0x89;
const OPEN: u8 = 0x8a;
const SEEN: u8 = 0x8b;
const RESUME: u8 = 0x8c;

const PARK_BYTES: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// Any that cannot park, and is not part of a handshake or a cancel.
    Request(Request<'a>),
    Wait {
        id: u32,
        clients: u32,
        keys: Blobs<'a>,
    },
    Barrier {
        id: u32,
        key: &'a [u8],
        world_size: i64,
    },
    Control(Control),
    /// A [`Report`], in JSON.
    Report(&'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// One client of the wait has timed out.
    Cancel {
        id: u32,
    },
    /// One client of the wait has gone.
    Abandon {
        id: u32,
    },
    /// The rank has been launched on this node.
    Expect {
        rank: u32,
    },
    Join {
        rank: Option<u32>,
    },
    Leave {
        rank: Option<u32>,
    },
    /// The next record is from the client that has this ticket.
    Use {
        ticket: u32,
    },
    /// The client that had this ticket has gone.
    Pass {
        ticket: u32,
    },
    /// Of a batch.
    End,
    /// As a link's first record: what follows is a session, which can go on over another link.
    Open {
        session: u64,
    },
    /// The relay has had this many of the session's frames.
    Seen {
        frames: u64,
    },
    /// As a link's first record: go on with the session, from the first frame that was not seen.
    Resume {
        session: u64,
        frames: u64,
    },
}

impl Control {
    pub fn encode(self, out: &mut Vec<u8>) {
        let (kind, number) = match self {
            Self::Cancel { id } => (CANCEL, id),
            Self::Abandon { id } => (ABANDON, id),
            Self::Expect { rank } => (EXPECT, rank),
            Self::Join { rank } => (JOIN, rank.unwrap_or(UNKNOWN_RANK)),
            Self::Leave { rank } => (LEAVE, rank.unwrap_or(UNKNOWN_RANK)),
            Self::Use { ticket } => (USE, ticket),
            Self::Pass { ticket } => (PASS, ticket),
            Self::End => return out.push(END),
            Self::Open { session } => return put_numbers(out, OPEN, &[session]),
            Self::Seen { frames } => return put_numbers(out, SEEN, &[frames]),
            Self::Resume { session, frames } => {
                return put_numbers(out, RESUME, &[session, frames]);
            }
        };
        out.push(kind);
        out.extend(number.to_le_bytes());
    }
}

fn put_numbers(out: &mut Vec<u8>, kind: u8, numbers: &[u64]) {
    out.push(kind);
    numbers.iter().for_each(|number| out.extend(number.to_le_bytes()));
}

fn decode_session_record(kind: u8, input: &[u8]) -> Option<(Record<'_>, usize)> {
    let first = u64_at(input, 1)?;
    let (control, bytes) = match kind {
        OPEN => (Control::Open { session: first }, 9),
        SEEN => (Control::Seen { frames: first }, 9),
        _ => (Control::Resume { session: first, frames: u64_at(input, 9)? }, 17),
    };
    Some((Record::Control(control), bytes))
}

impl Report {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(REPORT);
        put_text(out, &to_json(self));
    }
}

impl Record<'_> {
    /// What goes in front of a WAIT or a BARRIER.
    pub fn encode_park(id: u32, clients: u32, out: &mut Vec<u8>) {
        out.push(PARK);
        out.extend(id.to_le_bytes());
        out.extend(clients.to_le_bytes());
    }
}

/// Resumes as [`Decoder`] does.
#[derive(Debug, Default)]
pub struct RecordDecoder(Decoder);

impl RecordDecoder {
    #[inline(always)]
    pub fn decode<'a>(&mut self, input: &'a [u8], limits: &Limits) -> Decoded<Record<'a>> {
        let Some(&kind) = input.first() else { return Ok(None) };
        let control: fn(u32) -> Control = match kind {
            ..PARK => return self.request(kind, input, limits),
            PARK => return self.park(input, limits),
            END => return Ok(Some((Record::Control(Control::End), 1))),
            REPORT => return Ok(text_at(input, 1).map(|(text, end)| (Record::Report(text), end))),
            OPEN | SEEN | RESUME => return Ok(decode_session_record(kind, input)),
            CANCEL => |id| Control::Cancel { id },
            ABANDON => |id| Control::Abandon { id },
            EXPECT => |rank| Control::Expect { rank },
            JOIN => |rank| Control::Join { rank: (rank != UNKNOWN_RANK).then_some(rank) },
            LEAVE => |rank| Control::Leave { rank: (rank != UNKNOWN_RANK).then_some(rank) },
            USE => |ticket| Control::Use { ticket },
            PASS => |ticket| Control::Pass { ticket },
            _ => return Err(unknown(kind)),
        };
        Ok(u32_at(input, 1).map(|number| (Record::Control(control(number)), 5)))
    }

    pub fn next_record(&mut self) {
        self.0.next_request();
    }

    #[inline(always)]
    fn request<'a>(&mut self, kind: u8, input: &'a [u8], limits: &Limits) -> Decoded<Record<'a>> {
        use Opcode::{Barrier, CancelWait, Validate, Wait};
        if matches!(Opcode::from_byte(kind), Some(Validate | Wait | Barrier | CancelWait)) {
            return Err(unknown(kind));
        }
        Ok(self.0.decode(input, limits)?.map(|(request, bytes)| (Record::Request(request), bytes)))
    }

    #[inline(always)]
    fn park<'a>(&mut self, input: &'a [u8], limits: &Limits) -> Decoded<Record<'a>> {
        let (Some(id), Some(clients)) = (u32_at(input, 1), u32_at(input, 5)) else {
            return Ok(None);
        };
        let Some((request, bytes)) = self.0.decode(&input[PARK_BYTES..], limits)? else {
            return Ok(None);
        };
        let record = match (request, clients as usize) {
            _ if id == NO_WAIT => return Err(DecodeError::Malformed("a wait has the reserved id")),
            (Request::Wait { keys }, 1..=CLIENTS_MAX) => Record::Wait { id, clients, keys },
            (Request::Barrier { key, world_size }, 1) => Record::Barrier { id, key, world_size },
            _ => return Err(DecodeError::Malformed("that request cannot park for that many")),
        };
        Ok(Some((record, PARK_BYTES + bytes)))
    }
}
