//! What a journal says has happened. `docs/internals/formats.md` gives the format.
//!
//! These types are the format: a variant goes by its place, so new ones go last, under a new
//! [`FORMAT`](super::FORMAT).

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Entry<'a> {
    Set {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        #[serde(with = "serde_bytes")]
        value: &'a [u8],
    },
    Append {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        #[serde(with = "serde_bytes")]
        tail: &'a [u8],
    },
    /// The subtraction for a barrier's cancelled arrival is the one that `wakes` nobody.
    Count {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        total: i64,
        wakes: bool,
    },
    Delete {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
    },
    Push {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        #[serde(with = "serde_bytes")]
        item: &'a [u8],
    },
    Pop {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
    },
    /// `wait` is the session's link id and its id for the wait, if the arrival is a session's.
    Arrive {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        world_size: i64,
        wait: Option<(usize, u32)>,
    },
    /// The store was replaced with an empty one.
    Reset,
    /// The job came back from this journal.
    Recovered,
    Session {
        link_id: usize,
        #[serde(borrow)]
        change: SessionChange<'a>,
    },
    // A checkpoint may have these already.
    HoldTaken {
        id: &'a str,
        ttl_seconds: u64,
        rank: Option<u32>,
    },
    HoldDropped {
        id: &'a str,
    },
    Ranks(u32),
    HostTimes {
        host: &'a str,
        times: HostTimes,
    },
    LongestWait {
        millis: u64,
    },
}

/// In milliseconds since the job was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostTimes {
    /// Its first launcher.
    pub came: Option<u64>,
    pub first_rank: Option<u64>,
    pub last_rank: Option<u64>,
    /// Its last launcher to leave.
    pub left: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum SessionChange<'a> {
    Opened {
        id: u64,
        host: &'a str,
        peer: IpAddr,
        has_credential: bool,
    },
    Closed,
    /// A record of the link that changed the session or its launchers, and no key.
    Applied(#[serde(with = "serde_bytes")] &'a [u8]),
    /// So many clients of the wait were released or withdrawn.
    WaitsEnded {
        id: u32,
        clients: u32,
    },
    Ticket {
        ticket: u32,
        #[serde(with = "serde_bytes")]
        queue: &'a [u8],
    },
    /// Where it now stands, with the frames that it has sent since it last said so.
    Progress {
        applied: u64,
        seen: u64,
        #[serde(with = "serde_bytes")]
        frames: &'a [u8],
        is_using_ticket: bool,
    },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_that_the_stored_journal_lacks_keep_their_bytes() {
        let times =
            HostTimes { came: Some(1), first_rank: Some(2), last_rank: Some(3), left: None };
        for (entry, bytes) in [
            (
                Entry::HoldTaken { id: "h", ttl_seconds: 60, rank: Some(3) },
                &b"\x0a\x01h\x3c\x01\x03"[..],
            ),
            (Entry::HoldDropped { id: "h" }, b"\x0b\x01h"),
            (Entry::Ranks(300), b"\x0c\xac\x02"),
            (Entry::HostTimes { host: "h", times }, b"\x0d\x01h\x01\x01\x01\x02\x01\x03\x00"),
            (Entry::LongestWait { millis: 300 }, b"\x0e\xac\x02"),
        ] {
            assert_eq!(postcard::to_stdvec(&entry).unwrap(), bytes);
        }
    }
}
