//! PaddlePaddle's TCPStore protocol. `docs/protocols/paddle.md` gives the format.

use crate::blobs::{array_at, u64_at};
use crate::{DecodeError, Decoded, Limits, Measure};

/// The key to which a client adds 1 before anything else.
pub const STARTUP_KEY: &[u8] = b"/init/";

/// The reply to a WAIT that is over, and to STOP.
pub const STOP_WAIT: [u8; 4] = 1_u32.to_le_bytes();
/// The reply to a CHECK whose key is present.
pub const READY: [u8; 4] = 2_u32.to_le_bytes();
/// The reply to any other CHECK.
pub const NOT_READY: [u8; 4] = 3_u32.to_le_bytes();

const OPCODE_BYTES: usize = 4;

/// Paddle 2.6 put CHECK in the middle of the list, which moved the opcodes after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbering {
    Current,
    Legacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Opcode {
    Add,
    Get,
    Check,
    Set,
    Wait,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Add { key: &'a [u8], delta: i64 },
    Get { key: &'a [u8] },
    Check { key: &'a [u8] },
    Set { key: &'a [u8], value: &'a [u8] },
    Wait { key: &'a [u8] },
    Stop,
}

impl Numbering {
    /// Indexed by opcode.
    fn opcodes(self) -> [Opcode; 5] {
        match self {
            Self::Current => [Opcode::Add, Opcode::Get, Opcode::Check, Opcode::Set, Opcode::Wait],
            Self::Legacy => [Opcode::Add, Opcode::Get, Opcode::Set, Opcode::Wait, Opcode::Stop],
        }
    }

    /// Judges by the request after the start-up ADD, once enough of it has come. A legacy client
    /// waits on the counter there, and no current one means those bytes: they would overwrite it.
    pub fn of_second_request(input: &[u8]) -> Option<Self> {
        const LEGACY_WAIT: &[u8] = b"\x03\0\0\0\x06\0\0\0\0\0\0\0/init/";
        if input.starts_with(LEGACY_WAIT) {
            Some(Self::Legacy)
        } else {
            (!LEGACY_WAIT.starts_with(input)).then_some(Self::Current)
        }
    }
}

/// Decodes the request at the start of `input`. It has at most two lengths, so there is no place
/// worth remembering between calls.
pub fn decode<'a>(input: &'a [u8], numbering: Numbering, limits: &Limits) -> Decoded<Request<'a>> {
    let Some(number) = array_at(input, 0).map(u32::from_le_bytes) else { return Ok(None) };
    let opcodes = numbering.opcodes();
    let opcode = opcodes.get(number as usize).ok_or(DecodeError::UnknownOpcode(number))?;
    let blob_at = |offset, measure| -> Decoded<&'a [u8]> {
        let Some(length) = u64_at(input, offset) else { return Ok(None) };
        limits.admit(measure, length)?;
        let end = limits.admit(Measure::RequestBytes, length.saturating_add(offset as u64 + 8))?;
        Ok(input.get(offset + 8..end).map(|blob| (blob, end)))
    };
    let key = || blob_at(OPCODE_BYTES, Measure::KeyBytes);

    Ok(match opcode {
        Opcode::Stop => Some((Request::Stop, OPCODE_BYTES)),
        Opcode::Get => key()?.map(|(key, end)| (Request::Get { key }, end)),
        Opcode::Check => key()?.map(|(key, end)| (Request::Check { key }, end)),
        Opcode::Wait => key()?.map(|(key, end)| (Request::Wait { key }, end)),
        Opcode::Add => key()?.and_then(|(key, end)| {
            let delta = i64::from_le_bytes(array_at(input, end)?);
            Some((Request::Add { key, delta }, end + 8))
        }),
        Opcode::Set => {
            let Some((key, end)) = key()? else { return Ok(None) };
            blob_at(end, Measure::ValueBytes)?
                .map(|(value, end)| (Request::Set { key, value }, end))
        }
    })
}

impl Request<'_> {
    /// The bytes that a client writes, or `None` if the numbering lacks this request.
    pub fn encode(self, numbering: Numbering) -> Option<Vec<u8>> {
        let blob = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
        let (opcode, fields) = match self {
            Self::Add { key, delta } => {
                (Opcode::Add, [blob(key), delta.to_le_bytes().into()].concat())
            }
            Self::Get { key } => (Opcode::Get, blob(key)),
            Self::Check { key } => (Opcode::Check, blob(key)),
            Self::Set { key, value } => (Opcode::Set, [blob(key), blob(value)].concat()),
            Self::Wait { key } => (Opcode::Wait, blob(key)),
            Self::Stop => (Opcode::Stop, Vec::new()),
        };
        let number = numbering.opcodes().iter().position(|it| *it == opcode)?;
        Some([&(number as u32).to_le_bytes(), &fields[..]].concat())
    }
}
