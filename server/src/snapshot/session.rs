//! A connection's state in its protocol, between two requests.

use serde::{Deserialize, Serialize};

use super::{Bytes, KeyIndex, Moment, Wait};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Session {
    #[serde(rename = "doorstep")]
    Detecting {
        arrived: Option<Moment>,
        seen: Option<Glimpse>,
    },
    #[serde(rename = "pytorch")]
    PyTorch(PyTorch),
    #[serde(rename = "old_pytorch")]
    OldPyTorch(OldPyTorch),
    Paddle(Paddle),
    TorchNpu(TorchNpu),
    #[serde(rename = "xgboost")]
    XgBoost(XgBoost),
    Bootstrap(Bootstrap),
    Relay(Relay),
    Gone {},
}

/// First bytes that are ambiguous: how many there are, and since when.
#[derive(Serialize, Deserialize)]
pub struct Glimpse {
    pub bytes: usize,
    pub since: Moment,
}

/// A key of the wait that was cancelled last, and when that wait began.
#[derive(Serialize, Deserialize)]
pub struct Retry {
    pub key: KeyIndex,
    pub since: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct PyTorch {
    pub validated: bool,
    pub has_store: bool,
    pub parked: Option<Wait>,
    pub cancelled: Option<Retry>,
    pub woken_by: Option<KeyIndex>,
}

#[derive(Serialize, Deserialize)]
pub struct OldPyTorch {
    pub session: PyTorch,
    pub numbering: PyTorchNumbering,
    pub doubt: Option<Doubt>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PyTorchNumbering {
    Current,
    V2_1,
    V2_0,
}

#[derive(Serialize, Deserialize)]
pub struct Doubt {
    pub has_spoken: bool,
    pub value_due: Option<Moment>,
}

#[derive(Serialize, Deserialize)]
pub struct Paddle {
    pub generation: PaddleGeneration,
    pub has_store: bool,
    pub parked: Option<Wait>,
    pub held_until: Option<Moment>,
    pub guard: Option<PaddleGuard>,
    pub owes_acknowledgement: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PaddleGeneration {
    BeforeStartup,
    AfterStartup,
    Current,
    Legacy,
}

#[derive(Serialize, Deserialize)]
pub struct PaddleGuard {
    pub meeting: GlooMeeting,
    /// Each key's 64-bit FNV-1a hash, and the version that was fetched.
    pub fetched: Vec<(u64, u64)>,
    pub overflowed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GlooMeeting {
    None,
    FirstRound { group: u32, rank: u32, peers: u32 },
    SecondRound { group: u32, peers_left: u32 },
}

#[derive(Serialize, Deserialize)]
pub struct TorchNpu {
    /// Unknown before its first request.
    pub is_tagged: Option<bool>,
    pub has_spoken: bool,
    pub has_store: bool,
    pub parked: Vec<TaggedWait>,
}

#[derive(Serialize, Deserialize)]
pub struct TaggedWait {
    pub tag: u32,
    pub is_tagged: bool,
    pub wait: Wait,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum XgBoost {
    Greeting,
    Listening,
    Parked { ticket: u64, since: Moment },
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Bootstrap {}

#[derive(Default, Serialize, Deserialize)]
pub struct Relay {
    /// The id of its link among the job's nodes.
    pub node: Option<usize>,
    pub joined: usize,
    pub has_store: bool,
    pub groups: Vec<WaitGroup>,
    pub cancelled: Option<Retry>,
    #[serde(default, rename = "turns")]
    pub tickets: Vec<QueueTicket>,
    /// The queue of the ticket that the link's next record uses.
    #[serde(default, rename = "turn_in_use")]
    pub ticket_in_use: Option<KeyIndex>,
    /// The link carries the job's [`RelaySession`] with this `node`, which has all the rest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_session: bool,
    /// It has sent its hello and no record, so it may yet open or resume a session.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_new: bool,
}

/// What a job keeps for a relay that can resume, linked or not.
#[derive(Serialize, Deserialize)]
pub struct RelaySession {
    pub id: u64,
    pub state: Relay,
    /// Bytes of its records.
    pub applied: u64,
    /// How many frames the relay has confirmed, and those that came after them.
    pub seen: u64,
    pub frames: Bytes,
    /// How many bytes at the end of `frames` its link has yet to be given again.
    pub unrepeated: usize,
    pub detached: Option<Moment>,
}

/// A relayed client has been released for a queue's item, and has yet to act on that.
#[derive(Serialize, Deserialize)]
pub struct QueueTicket {
    pub ticket: u32,
    pub queue: KeyIndex,
}

#[derive(Serialize, Deserialize)]
pub struct WaitGroup {
    pub id: u32,
    /// Just one, or in format 1 one for each client, oldest first.
    pub waits: Vec<Wait>,
    pub has_several_keys: bool,
}
