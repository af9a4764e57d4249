//! PyTorch's c10d TCPStore protocol. `docs/protocols/pytorch.md` gives the format.

mod decode;
mod encode;
mod numbering;
pub mod old;
mod reply;

pub use decode::{Decoder, Request};
pub use encode::Encoder;
pub use numbering::Numbering;
pub use reply::{Reply, ReplyDecoder, ReplyShape};

/// What follows [`Opcode::Validate`], as a little-endian `u32`.
pub const MAGIC: u32 = 0x3C85_F7CE;

/// The key to which a client that knows the world size adds 1 before anything else.
pub const STARTUP_KEY: &[u8] = b"init/";

/// The reply to a WAIT or BARRIER that is over.
pub const STOP_WAITING: u8 = 0;
/// The reply to every CANCEL_WAIT.
pub const WAIT_CANCELED: u8 = 1;
/// The reply to a CHECK whose keys are all present.
pub const READY: u8 = 0;
/// The reply to any other CHECK.
pub const NOT_READY: u8 = 1;

/// A request's first byte, as numbered from PyTorch 2.2 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Validate = 0,
    Set = 1,
    CompareSet = 2,
    Get = 3,
    Add = 4,
    Check = 5,
    Wait = 6,
    NumKeys = 7,
    DeleteKey = 8,
    Append = 9,
    MultiGet = 10,
    MultiSet = 11,
    CancelWait = 12,
    Ping = 13,
    QueuePush = 14,
    QueuePop = 15,
    QueueLen = 16,
    ListKeys = 17,
    Barrier = 18,
}

impl Opcode {
    /// Indexed by opcode.
    const ALL: [Self; 19] = [
        Self::Validate,
        Self::Set,
        Self::CompareSet,
        Self::Get,
        Self::Add,
        Self::Check,
        Self::Wait,
        Self::NumKeys,
        Self::DeleteKey,
        Self::Append,
        Self::MultiGet,
        Self::MultiSet,
        Self::CancelWait,
        Self::Ping,
        Self::QueuePush,
        Self::QueuePop,
        Self::QueueLen,
        Self::ListKeys,
        Self::Barrier,
    ];

    pub fn from_byte(byte: u8) -> Option<Self> {
        Self::ALL.get(usize::from(byte)).copied()
    }
}
