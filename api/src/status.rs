//! The servers, and the tenants' use of them.

use serde::{Deserialize, Serialize};

/// `docs/reference/api.md` describes the fields.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub servers: Vec<ServerStatus>,
    pub tenants: Vec<TenantStatus>,
    /// A sentence for each part of a pool that could not be asked.
    pub gaps: Vec<String>,
}

/// The counts are of the jobs that the caller may see.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerStatus {
    /// Only in a pool.
    pub url: Option<String>,
    /// `serving`, `draining`, `unhealthy` or `unreachable`.
    pub state: String,
    pub version: Option<String>,
    pub jobs: u64,
    pub stuck: u64,
    pub connections: u64,
    pub bytes: u64,
    /// These two are for the operator.
    pub memory_max: Option<u64>,
    pub free_ports: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TenantStatus {
    pub name: String,
    pub jobs: Usage,
    pub connections: Usage,
    pub keys: Usage,
    pub bytes: Usage,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// On all servers.
    pub used: u64,
    /// What the quota is held against: all of it for jobs, and otherwise the most on one server.
    pub counted: u64,
    pub quota: Option<u64>,
}
