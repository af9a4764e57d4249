//! Tenants, jobs, and what a job keeps besides keys and sockets.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Bytes, Moment, Sockets, Store};
use crate::settings::JobOptions;

/// The quota holds only if the new settings do not name the tenant.
#[derive(Serialize, Deserialize)]
pub struct Tenant {
    pub name: String,
    pub jobs_max: Option<u64>,
    pub connections_max: Option<u64>,
    pub keys_max: Option<u64>,
    pub bytes_max: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub job: Job,
    pub is_standing: bool,
    pub created_at: SystemTime,
    pub holds: Holds,
    pub store: Store,
    pub sockets: Sockets,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub name: String,
    pub tenant: String,
    pub address: SocketAddr,
    /// As the job API spells them, which is fixed too.
    pub options: JobOptions,
    pub home: usize,
    pub credential: String,
    pub requests: u64,
    pub presence: Presence,
    pub communicators: Vec<Communicator>,
    pub last_check_in: Option<Moment>,
    pub tracker: Tracker,
    pub nodes: Vec<Node>,
    pub incidents: Incidents,
}

#[derive(Serialize, Deserialize)]
pub struct Presence {
    pub clients: usize,
    pub clients_ever: u64,
    pub peak: usize,
    pub resets: bool,
    pub reset_armed: bool,
    pub vacated: Moment,
    pub used: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Holds {
    /// Each hold's name, and when it lapses.
    pub live: Vec<(String, Moment)>,
    pub ranks: Vec<(u32, String)>,
    pub last: Option<LastHold>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LastHold {
    Dropped,
    Lapsed(Moment),
}

#[derive(Serialize, Deserialize)]
pub struct RestingPort {
    pub port: u16,
    pub tenant: String,
    pub until: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct EndedJob {
    pub name: String,
    pub tenant: String,
    pub id: String,
    pub is_standing: bool,
    pub host: String,
    pub port: u16,
    pub options: JobOptions,
    pub created_at: SystemTime,
    pub ended_at: Option<SystemTime>,
    pub end_reason: Option<String>,
    pub connections: u64,
    pub clients_seen: u64,
    pub waiters: u64,
    pub keys: u64,
    pub bytes: u64,
    pub holds: usize,
    /// As the job API gives it.
    pub diagnosis: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
pub struct Communicator {
    pub magic: u64,
    pub ranks: i32,
    pub contact_bytes: usize,
    pub members: Vec<CheckedIn>,
    pub first_check_in: Moment,
    pub last_check_in: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct CheckedIn {
    pub rank: u32,
    pub dial_back: Option<SocketAddr>,
    pub contact: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct Tracker {
    pub tickets_issued: u64,
    /// A ticket, its worker, and when that came.
    pub waiting: Vec<(u64, Worker, Moment)>,
    /// A ticket, and its successor's rank and address.
    pub answers: Vec<(u64, u32, SocketAddr)>,
    pub run: Option<Run>,
}

#[derive(Serialize, Deserialize)]
pub struct Worker {
    pub host: IpAddr,
    pub task_id: Bytes,
    pub listener: SocketAddr,
    pub error_listener: SocketAddr,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub members: Vec<Option<Worker>>,
    pub remaining: usize,
    pub last_heard: Moment,
    pub is_current: bool,
    pub has_failed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    /// Present while its relay is linked.
    pub place: Option<usize>,
    pub host: String,
    pub seats: Vec<Seat>,
}

#[derive(Serialize, Deserialize)]
pub struct Seat {
    pub rank: u32,
    pub connections: u32,
    pub left: Option<Moment>,
    pub was_cut_off: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Incidents {
    pub partings: Log<(IpAddr, Parting), ()>,
    pub given_up: Log<Bytes, GivenUp>,
    pub failed_dials: Log<IpAddr, ()>,
    pub worker_errors: Log<(IpAddr, i64), String>,
    pub dropped: Log<String, String>,
    /// By host, and reason as the metrics label it.
    pub refusals: Log<(IpAddr, String), String>,
}

#[derive(Serialize, Deserialize)]
pub struct Log<Subject, Detail> {
    pub incidents: Vec<Incident<Subject, Detail>>,
    pub unlisted: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Incident<Subject, Detail> {
    pub subject: Subject,
    pub detail: Detail,
    pub count: u64,
    pub first: Moment,
    pub last: Moment,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Parting {
    Closed,
    Reset,
    Unreachable,
}

#[derive(Serialize, Deserialize)]
pub struct GivenUp {
    pub waited: Duration,
    pub timed_out: bool,
    pub is_barrier: bool,
}
