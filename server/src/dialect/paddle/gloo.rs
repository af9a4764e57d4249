//! Keeping apart the keys that all of Paddle's Gloo groups share.
//!
//! Each rank of a new group sets `/GROUP/RANK` and fetches its peers' keys of that form. Then it
//! does the same with a bare `/RANK`, the key that every other group uses too. A connection that
//! has been through the first round has thereby named its group, so its second round can use a copy
//! of the bare keys that belongs to that group alone.

/// One connection's progress through those two rounds.
#[derive(Clone, Copy, Default)]
pub enum Meeting {
    #[default]
    None,
    FirstRound {
        group: u32,
        rank: u32,
        peers: u32,
    },
    SecondRound {
        group: u32,
        peers_left: u32,
    },
}

impl Meeting {
    /// Returns the key of the group's copy, if the value should go there too.
    pub fn note_set(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        *self = match (*self, grouped(key)) {
            (_, Some((group, rank))) => Self::FirstRound { group, rank, peers: 0 },
            (Self::FirstRound { group, rank, peers: peers_left @ 1.. }, _)
                if bare(key) == Some(rank) =>
            {
                Self::SecondRound { group, peers_left }
            }
            _ => Self::None,
        };
        self.copy_of(key)
    }

    /// Returns the key of the group's copy, if that should be read instead.
    pub fn note_get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let copy = self.copy_of(key);
        *self = match *self {
            Self::FirstRound { group, rank, peers }
                if grouped(key).is_some_and(|(its_group, _)| its_group == group) =>
            {
                Self::FirstRound { group, rank, peers: peers.saturating_add(1) }
            }
            Self::SecondRound { group, peers_left: peers_left @ 2.. } if copy.is_some() => {
                Self::SecondRound { group, peers_left: peers_left - 1 }
            }
            _ => Self::None,
        };
        copy
    }

    /// Every key of a client's starts with a slash, so none can be a copy's.
    pub fn copy_of(&self, key: &[u8]) -> Option<Vec<u8>> {
        let Self::SecondRound { group, .. } = self else { return None };
        Some(format!("gloo/{group}/{}", bare(key)?).into_bytes())
    }
}

/// `/GROUP/RANK`
fn grouped(key: &[u8]) -> Option<(u32, u32)> {
    let (group, rank) = key.split_at(key.iter().rposition(|&byte| byte == b'/')?);
    bare(group).zip(bare(rank))
}

/// `/RANK`, in the one way that a program would print the number.
fn bare(key: &[u8]) -> Option<u32> {
    match key.strip_prefix(b"/")? {
        digits @ (b"0" | [b'1'..=b'9', ..]) => str::from_utf8(digits).ok()?.parse().ok(),
        _ => None,
    }
}
