//! What a node says of its waits, once they have lasted a while.

use serde::{Deserialize, Serialize};

/// Entries in each list of [`Stalls`]. With the next two, it makes a report fit in a record.
pub const STALLS_MAX: usize = 16;
/// Ranks that are named for one wait or poll.
pub const STALLED_RANKS_MAX: usize = 64;
/// Of a polled key, or the name of a torchrun.
pub const STALL_NAME_BYTES_MAX: usize = 192;

/// Each report replaces the node's last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stalls {
    pub waits: Vec<StalledWait>,
    pub polls: Vec<StalledPoll>,
    pub agents: Vec<StalledAgent>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledWait {
    /// As in its PARK.
    pub id: u32,
    pub ranks: Vec<u32>,
}

/// Clients that ask about one key again and again, and for nothing else.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledPoll {
    pub key: Vec<u8>,
    pub clients: u32,
    pub ranks: Vec<u32>,
    pub seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledAgent {
    pub round: AwaitedRound,
    pub seconds: u32,
}

/// The round for which one of torchrun's agents needs more nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AwaitedRound {
    /// The same for the agents of one torchrun line. A job may have several.
    pub torchrun: String,
    /// The fewest with which it can start.
    pub nodes: u32,
    /// The agent's own number, if the launch's nodes are numbered from 0 up to `nodes`.
    pub node: Option<u32>,
}

impl Stalls {
    pub fn is_empty(&self) -> bool {
        self.waits.is_empty() && self.polls.is_empty() && self.agents.is_empty()
    }
}

/// Whether this is the counter of the barrier that ends `init_process_group` and `new_group`. Up to
/// PyTorch 2.0, ranks poll it.
pub fn is_barrier_counter(key: &[u8]) -> bool {
    const NAME: &[u8] = b"store_based_barrier_key:";
    key.len() <= STALL_NAME_BYTES_MAX && key.windows(NAME.len()).any(|it| it == NAME)
}

/// Whether this is what torchrun's agents wait for once their own workers have finished.
#[inline]
pub fn is_exit_barrier(key: &[u8]) -> bool {
    key.ends_with(b"/terminal_state/last_member")
}
