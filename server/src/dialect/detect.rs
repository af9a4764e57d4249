//! Telling a connection's protocol from its first bytes. `docs/protocols/detection.md` gives the
//! reasoning.

use std::ops::RangeInclusive;

use muster_wire::pytorch::{MAGIC, Opcode};
use muster_wire::relay;

use crate::settings::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    PyTorch,
    OldPyTorch,
    Paddle,
    TorchNpu,
    XgBoost,
    Bootstrap,
    Relay,
    Tls,
    Http,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detection {
    Sure(Opening),
    /// More bytes could change the answer. If none come soon, this is it.
    Leaning(Opening),
    /// The start of something known, so the rest is worth any wait.
    Incomplete,
}

/// How well some first bytes fit one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// Only because anything would.
    Possible,
    SoFar,
    Yes,
}

type Test = fn(&[u8]) -> Fit;

/// The most distinctive first: a match counts once everything above it has been ruled out.
const TESTS: [(Opening, Test); 9] = [
    (Opening::PyTorch, pytorch),
    (Opening::Relay, |first| bytes_at(first, 0, &relay::MAGIC)),
    (Opening::Http, http),
    (Opening::Paddle, paddle),
    (Opening::XgBoost, xgboost),
    (Opening::Bootstrap, bootstrap),
    (Opening::TorchNpu, torch_npu),
    (Opening::Tls, tls),
    (Opening::OldPyTorch, old_pytorch),
];

pub fn detect(first: &[u8], pin: Protocol) -> Detection {
    let mut best_rival = Fit::No;
    for (opening, test) in TESTS.into_iter().filter(|(opening, _)| allows(pin, *opening)) {
        match test(first) {
            Fit::Yes if best_rival == Fit::No => return Detection::Sure(opening),
            Fit::Yes => return Detection::Leaning(opening),
            fit => best_rival = best_rival.max(fit),
        }
    }
    match best_rival {
        Fit::No => Detection::Sure(Opening::Unknown),
        Fit::Possible if pin == Protocol::Auto => Detection::Leaning(Opening::Unknown),
        _ => Detection::Incomplete,
    }
}

fn allows(pin: Protocol, opening: Opening) -> bool {
    let pinned = match pin {
        Protocol::Auto => return true,
        Protocol::PyTorch => Opening::PyTorch,
        Protocol::PyTorch21 | Protocol::PyTorch20 => Opening::OldPyTorch,
        Protocol::Paddle | Protocol::PaddleLegacy => Opening::Paddle,
        Protocol::TorchNpu => Opening::TorchNpu,
        Protocol::XgBoost => Opening::XgBoost,
        Protocol::Bootstrap => Opening::Bootstrap,
    };
    let is_relayed = matches!(pinned, Opening::PyTorch | Opening::OldPyTorch);
    [pinned, Opening::Tls, Opening::Http].contains(&opening)
        || (is_relayed && opening == Opening::Relay)
}

/// Whether the bytes from `offset` on are `expected`.
fn bytes_at(first: &[u8], offset: usize, expected: &[u8]) -> Fit {
    match first.get(offset..).unwrap_or_default() {
        found if found.starts_with(expected) => Fit::Yes,
        found if expected.starts_with(found) => Fit::SoFar,
        _ => Fit::No,
    }
}

fn byte_at(first: &[u8], offset: usize, allowed: RangeInclusive<u8>) -> Fit {
    first.get(offset).map_or(Fit::SoFar, |it| if allowed.contains(it) { Fit::Yes } else { Fit::No })
}

fn all<const N: usize>(fits: [Fit; N]) -> Fit {
    fits.into_iter().min().unwrap_or(Fit::Yes)
}

fn any<const N: usize>(fits: [Fit; N]) -> Fit {
    fits.into_iter().max().unwrap_or(Fit::No)
}

fn pytorch(first: &[u8]) -> Fit {
    all([bytes_at(first, 0, &[Opcode::Validate as u8]), bytes_at(first, 1, &MAGIC.to_le_bytes())])
}

fn http(first: &[u8]) -> Fit {
    any([b"GET ", b"HEAD", b"POST", b"PUT ", b"PRI "].map(|method| bytes_at(first, 0, method)))
}

/// A small opcode as a `u32`. Nagle's algorithm holds back the rest until we acknowledge it.
fn paddle(first: &[u8]) -> Fit {
    all([byte_at(first, 0, 0..=5), bytes_at(first, 1, &[0; 3])])
}

/// A worker sends its magic and waits for ours. Followed by zeros it is a torch_npu size.
fn xgboost(first: &[u8]) -> Fit {
    match bytes_at(first, 4, &[0; 4]) {
        Fit::Yes => Fit::No,
        _ => bytes_at(first, 0, &[0x99, 0xff, 0, 0]),
    }
}

/// Any 8 bytes, which come in one piece, then the socket type and the length of a check-in.
fn bootstrap(first: &[u8]) -> Fit {
    if first.len() < 8 {
        return Fit::Possible;
    }
    all([
        bytes_at(first, 8, &[1, 0, 0, 0]),
        byte_at(first, 12, 1..=255),
        bytes_at(first, 13, &[0; 3]),
    ])
}

/// A size of at least 25, a type, and a small count of keys, perhaps behind a tag. Where an old
/// PyTorch request can look the same, it has the text of a key or its length in these places.
fn torch_npu(first: &[u8]) -> Fit {
    let size =
        any([byte_at(first, 0, 25..=255), any([1, 2, 3].map(|at| byte_at(first, at, 1..=255)))]);
    let count_at = |offset: usize| bytes_at(first, offset + 3, &[0; 5]);
    let untagged = all([count_at(9), bytes_at(first, 20, &[0; 5])]);
    let tag = any([bytes_at(first, 12, &[0]), bytes_at(first, 9, &[0xff; 4])]);
    let fit = all([
        size,
        bytes_at(first, 4, &[0; 4]),
        byte_at(first, 8, 0..=8),
        any([untagged, all([tag, count_at(13)])]),
    ]);
    // A client writes each request whole, so a few bytes are no sign of one.
    if first.len() < 8 { fit.min(Fit::Possible) } else { fit }
}

fn tls(first: &[u8]) -> Fit {
    bytes_at(first, 0, &[0x16, 0x03])
}

/// An opcode, then a length or a count that is not enormous. GETNUMKEYS has nothing after it.
fn old_pytorch(first: &[u8]) -> Fit {
    any([all([byte_at(first, 0, 0..=10), bytes_at(first, 4, &[0; 5])]), bytes_at(first, 0, &[6])])
}
