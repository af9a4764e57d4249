//! Tenants, jobs, and what a job keeps besides keys and sockets.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{
    Incidents, Launchers, Moment, Protocols, RelaySession, Sockets, Store, WallTime, options,
};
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
pub struct LiveJob {
    pub job: Job,
    pub is_standing: bool,
    pub created_at: WallTime,
    pub holds: Holds,
    #[serde(default)]
    pub launched_as: Option<String>,
    pub store: Store,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sessions: Vec<RelaySession>,
    /// Present if the job is journaled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub journal: Option<Journal>,
    /// A checkpoint has none.
    #[serde(default)]
    pub sockets: Option<Sockets>,
}

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub position: u64,
    pub recoveries: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub name: String,
    #[serde(default)]
    pub launch_id: Option<String>,
    pub tenant: String,
    pub address: SocketAddr,
    /// As the job API spells them, which is fixed too. An option may be what keeps strangers out,
    /// so here alone a name that the reader does not know is an error.
    #[serde(serialize_with = "options::write")]
    pub options: JobOptions,
    #[serde(default)]
    pub is_closed: bool,
    pub home: usize,
    pub credential: String,
    #[serde(default)]
    pub launch_secret: Option<String>,
    pub requests: u64,
    #[serde(rename = "presence")]
    pub occupancy: Occupancy,
    #[serde(default)]
    pub launchers: Launchers,
    pub incidents: Incidents,
    #[serde(default)]
    pub attendance: super::Attendance,
    #[serde(flatten)]
    pub protocols: Protocols,
}

#[derive(Serialize, Deserialize)]
pub struct Occupancy {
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
    pub live: Vec<Hold>,
    pub ranks: Vec<TakenRank>,
    /// Only in format 1: the holds that launchers took and have not dropped.
    #[serde(default)]
    pub launchers: Vec<String>,
    pub last: Option<LastHold>,
}

#[derive(Serialize, Deserialize)]
pub struct Hold {
    pub id: String,
    pub lapses: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct TakenRank {
    pub rank: u32,
    pub hold: String,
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
    /// Whose share it counts against. Format 1 does not say.
    #[serde(default)]
    pub job: String,
    pub until: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct EndedJob {
    pub name: String,
    #[serde(default)]
    pub launch_id: Option<String>,
    pub tenant: String,
    pub id: String,
    pub is_standing: bool,
    pub host: String,
    pub port: u16,
    #[serde(serialize_with = "options::write", deserialize_with = "options::read_known")]
    pub options: JobOptions,
    #[serde(default)]
    pub is_closed: bool,
    pub created_at: WallTime,
    pub ended_at: Option<WallTime>,
    pub end_reason: Option<String>,
    pub connections: u64,
    pub clients_seen: u64,
    pub waiters: u64,
    pub keys: u64,
    pub bytes: u64,
    pub holds: usize,
    #[serde(default)]
    pub recoveries: u32,
    /// As the job API gives it.
    pub diagnosis: serde_json::Value,
    #[serde(default)]
    pub record: super::EndedRecord,
}
