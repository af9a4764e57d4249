//! The frames between a leader and a standby. `docs/internals/formats.md` has the format.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::{CopyId, JobRef};
use crate::jobs::JobKey;

/// Of one frame. A longer journal goes in pieces, so that other jobs' frames pass between them.
pub const BODY_BYTES_MAX: usize = 64 << 10;
/// The kind, the body's length, the copy and the position.
const HEAD_BYTES: usize = 1 + 4 + 8 + 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Heartbeat,
    Order(CopyId, Order),
    Report(CopyId, Report),
}

/// From a leader to its standby.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    Offer(JobRef),
    /// A piece of a journal that is to replace the copy's present one.
    Seed(Bytes),
    /// That journal is whole up to this position.
    Switch(u64),
    /// With these bytes, the present journal is whole up to this position.
    Append(u64, Bytes),
    Discard,
    TakeOver,
}

/// From a standby to the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    Accepted,
    Confirmed(u64),
    /// It asks to be told to discard the copy.
    Resigning,
    /// The copy was never used, and never will be.
    Discarded,
    Taken,
    /// It cannot say what became of the copy.
    Unknown,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the other server sent a malformed frame")]
pub struct Malformed;

impl Frame {
    pub fn encode(&self, out: &mut BytesMut) {
        let name;
        let (copy, (kind, position, body)): (_, (_, _, &[u8])) = match self {
            Self::Heartbeat => (0, (0, 0, &[])),
            Self::Order(copy, order) => match order {
                Order::Offer(JobRef { key, id }) => {
                    name = format!("{id}/{}/{}", key.tenant, key.name);
                    (*copy, (1, 0, name.as_bytes()))
                }
                Order::Seed(bytes) => (*copy, (2, 0, bytes)),
                Order::Switch(position) => (*copy, (3, *position, &[])),
                Order::Append(position, bytes) => (*copy, (4, *position, bytes)),
                Order::Discard => (*copy, (5, 0, &[])),
                Order::TakeOver => (*copy, (6, 0, &[])),
            },
            Self::Report(copy, report) => match report {
                Report::Accepted => (*copy, (16, 0, &[])),
                Report::Confirmed(position) => (*copy, (17, *position, &[])),
                Report::Resigning => (*copy, (18, 0, &[])),
                Report::Discarded => (*copy, (19, 0, &[])),
                Report::Taken => (*copy, (20, 0, &[])),
                Report::Unknown => (*copy, (21, 0, &[])),
            },
        };
        out.put_u8(kind);
        out.put_u32_le(body.len() as u32);
        out.put_u64_le(copy);
        out.put_u64_le(position);
        out.put_slice(body);
    }

    /// Takes one frame off the front, if it has all come.
    pub fn decode(input: &mut BytesMut) -> Result<Option<Self>, Malformed> {
        let Some(mut head) = input.get(..HEAD_BYTES) else { return Ok(None) };
        let (kind, length) = (head.get_u8(), head.get_u32_le() as usize);
        let (copy, position) = (head.get_u64_le(), head.get_u64_le());
        if length > BODY_BYTES_MAX {
            return Err(Malformed);
        }
        if input.len() < HEAD_BYTES + length {
            return Ok(None);
        }
        input.advance(HEAD_BYTES);
        let body = input.split_to(length).freeze();
        Ok(Some(match kind {
            0 => Self::Heartbeat,
            1 => Self::Order(copy, Order::Offer(job_in(&body).ok_or(Malformed)?)),
            2 => Self::Order(copy, Order::Seed(body)),
            3 => Self::Order(copy, Order::Switch(position)),
            4 => Self::Order(copy, Order::Append(position, body)),
            5 => Self::Order(copy, Order::Discard),
            6 => Self::Order(copy, Order::TakeOver),
            16 => Self::Report(copy, Report::Accepted),
            17 => Self::Report(copy, Report::Confirmed(position)),
            18 => Self::Report(copy, Report::Resigning),
            19 => Self::Report(copy, Report::Discarded),
            20 => Self::Report(copy, Report::Taken),
            21 => Self::Report(copy, Report::Unknown),
            _ => return Err(Malformed),
        }))
    }
}

fn job_in(body: &[u8]) -> Option<JobRef> {
    let (id, rest) = str::from_utf8(body).ok()?.split_once('/')?;
    let (tenant, name) = rest.split_once('/')?;
    Some(JobRef { key: JobKey::new(name, tenant), id: id.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_has_the_documented_bytes() {
        let (frame, mut bytes) =
            (Frame::Order(7, Order::Append(258, "ab".into())), BytesMut::new());
        frame.encode(&mut bytes);
        assert_eq!(&bytes[..], b"\x04\x02\0\0\0\x07\0\0\0\0\0\0\0\x02\x01\0\0\0\0\0\0ab");
        assert_eq!(Frame::decode(&mut bytes), Ok(Some(frame)));
    }

    #[test]
    fn a_body_that_is_too_long_is_refused_before_it_comes() {
        let mut head = BytesMut::from(&b"\x02\x01\0\x01\0"[..]);
        head.resize(HEAD_BYTES, 0);
        assert_eq!(Frame::decode(&mut head), Err(Malformed));
    }
}
