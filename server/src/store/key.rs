//! A key's name: in the map's own slot if it is short, and else one allocation that waits share.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use triomphe::ThinArc;

/// Keeps a [`Name`] at 32 bytes.
const INLINE_BYTES_MAX: usize = 30;

#[derive(Clone)]
pub struct Key(ThinArc<(), u8>);

/// A key as the map holds it.
pub(super) enum Name {
    Inline { length: u8, bytes: [u8; INLINE_BYTES_MAX] },
    Shared(Key),
}

impl Name {
    pub fn to_key(&self) -> Key {
        match self {
            Self::Inline { .. } => Key::from(&**self),
            Self::Shared(key) => key.clone(),
        }
    }

    /// Gives all who ask the same allocation.
    pub fn share(&mut self) -> Key {
        let key = self.to_key();
        if let Self::Inline { .. } = self {
            *self = Self::Shared(key.clone());
        }
        key
    }
}

impl From<&[u8]> for Name {
    #[inline]
    fn from(name: &[u8]) -> Self {
        let mut bytes = [0; INLINE_BYTES_MAX];
        let Some(front) = bytes.get_mut(..name.len()) else { return Self::Shared(name.into()) };
        front.copy_from_slice(name);
        Self::Inline { length: name.len() as u8, bytes }
    }
}

impl Deref for Name {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline { length, bytes } => &bytes[..usize::from(*length)],
            Self::Shared(key) => key,
        }
    }
}

#[cfg(test)]
impl Key {
    pub fn holders(&self) -> usize {
        ThinArc::strong_count(&self.0)
    }
}

impl From<&[u8]> for Key {
    fn from(name: &[u8]) -> Self {
        Self(ThinArc::from_header_and_slice((), name))
    }
}

impl Default for Key {
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl Deref for Key {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0.slice
    }
}

// A map of keys is searched by plain bytes, so a key compares and hashes as they do.

impl Borrow<[u8]> for Key {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.escape_ascii())
    }
}
