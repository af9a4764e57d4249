//! What an opcode means in each release. The fields that follow it have never changed.

use super::Opcode;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Numbering {
    /// From 2.2, which put VALIDATE in front of the rest.
    #[default]
    Current,
    V2_1,
    /// Also 1.13. Its opcode 7, WATCH_KEY, has no counterpart today and counts as unknown.
    V2_0,
}

impl Numbering {
    #[inline]
    pub fn opcode(self, byte: u8) -> Option<Opcode> {
        match (self, byte) {
            (Self::Current, _) => Opcode::from_byte(byte),
            (Self::V2_1, 0..=11) | (Self::V2_0, 0..=6) => Opcode::from_byte(byte + 1),
            (Self::V2_0, 8) => Some(Opcode::DeleteKey),
            _ => None,
        }
    }
}
