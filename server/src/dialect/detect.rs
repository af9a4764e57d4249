//! Telling a connection's protocol from its first bytes.

use muster_wire::pytorch::{MAGIC, Opcode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    PyTorch,
    Tls,
    Http,
    Unknown,
}

const VALIDATE: [u8; 5] = {
    let [a, b, c, d] = MAGIC.to_le_bytes();
    [Opcode::Validate as u8, a, b, c, d]
};

const SIGNATURES: [(&[u8], Opening); 7] = [
    (&VALIDATE, Opening::PyTorch),
    (&[0x16, 0x03], Opening::Tls),
    (b"GET ", Opening::Http),
    (b"HEAD", Opening::Http),
    (b"POST", Opening::Http),
    (b"PUT ", Opening::Http),
    (b"PRI ", Opening::Http),
];

/// `None` while the bytes so far could still be the start of something known.
pub fn detect(first: &[u8]) -> Option<Opening> {
    let found = SIGNATURES.iter().find(|(signature, _)| first.starts_with(signature));
    let undecided = SIGNATURES.iter().any(|(signature, _)| signature.starts_with(first));
    found.map(|(_, opening)| *opening).or((!undecided).then_some(Opening::Unknown))
}
