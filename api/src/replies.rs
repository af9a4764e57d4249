//! The bodies of replies, other than a job.

use serde::{Deserialize, Serialize};

use crate::{Job, Options};

#[derive(Serialize, Deserialize)]
pub struct JobList<O = Options> {
    pub jobs: Vec<Job<O>>,
    /// Only from a pool: a sentence for each part of it that the list lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gaps: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Drain<O = Options> {
    pub draining: bool,
    /// Those that stopping the server would break.
    pub jobs: Vec<Job<O>>,
}

#[derive(Serialize, Deserialize)]
pub struct ErrorReply {
    pub error: ErrorDetail,
}

#[derive(Serialize, Deserialize)]
pub struct ErrorDetail {
    #[serde(default)]
    pub code: String,
    pub message: String,
}

impl ErrorDetail {
    /// The code of a request that was shed, and that may be sent again after [`OVERLOAD_PAUSE`].
    pub const OVERLOADED: &str = "overloaded";
}

/// Long enough to spread the nodes of a large launch out.
pub const OVERLOAD_PAUSE: std::time::Duration = std::time::Duration::from_secs(2);

impl ErrorReply {
    /// `None` if `body` is not an error of ours.
    pub fn message_in(body: &[u8]) -> Option<String> {
        serde_json::from_slice(body).ok().map(|reply: Self| reply.error.message)
    }
}

/// The part of a diagnosis that clients act on. `docs/reference/api.md` has the whole.
#[derive(Deserialize)]
pub struct Diagnosis {
    pub job: Job,
    pub stuck: bool,
    /// An earlier release's diagnosis has none.
    pub headline: Option<String>,
    pub lines: Vec<Line>,
    #[serde(default)]
    pub exits: Vec<Exit>,
}

#[derive(Deserialize)]
pub struct Exit {
    pub host: String,
    pub status: Option<i32>,
}

#[derive(Deserialize)]
pub struct Line {
    pub basis: String,
    pub text: String,
}

/// `docs/reference/api.md` describes the fields.
#[derive(Serialize, Deserialize)]
pub struct Upgraded {
    pub from: Process,
    pub to: Process,
    pub jobs: usize,
    pub connections: usize,
    pub pause_seconds: f64,
    pub dropped: Vec<Dropped>,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Process {
    pub version: String,
    pub pid: u32,
}

/// A job's TLS connections.
#[derive(Serialize, Deserialize)]
pub struct Dropped {
    pub tenant: String,
    pub job: String,
    pub connections: usize,
}
