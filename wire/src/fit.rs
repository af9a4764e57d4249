//! Matching bytes against a pattern while more of them may still come.

use std::ops::RangeInclusive;

/// How well some first bytes fit one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    /// Only because anything would.
    Possible,
    SoFar,
    Yes,
}

/// Whether the bytes from `offset` on are `expected`.
#[inline]
pub fn bytes_at(first: &[u8], offset: usize, expected: &[u8]) -> Fit {
    match first.get(offset..).unwrap_or_default() {
        found if found.starts_with(expected) => Fit::Yes,
        found if expected.starts_with(found) => Fit::SoFar,
        _ => Fit::No,
    }
}

#[inline]
pub fn byte_at(first: &[u8], offset: usize, allowed: RangeInclusive<u8>) -> Fit {
    first.get(offset).map_or(Fit::SoFar, |it| if allowed.contains(it) { Fit::Yes } else { Fit::No })
}

#[inline]
pub fn all<const N: usize>(fits: [Fit; N]) -> Fit {
    fits.into_iter().min().unwrap_or(Fit::Yes)
}

#[inline]
pub fn any<const N: usize>(fits: [Fit; N]) -> Fit {
    fits.into_iter().max().unwrap_or(Fit::No)
}

#[inline]
pub fn not(fit: Fit) -> Fit {
    match fit {
        Fit::Yes => Fit::No,
        Fit::No => Fit::Yes,
        undecided => undecided,
    }
}
