//! Tenants, jobs, their lifetimes and their diagnosis. Sockets and the clock are reached only
//! through [`Runtime`].

mod access;
mod creation;
mod diagnosis;
mod drain;
mod error;
mod eviction;
mod handover;
mod history;
mod holds;
mod incidents;
mod job;
mod journals;
mod launch_token;
mod launchers;
mod live_job;
mod pooled;
mod ports;
mod protocol_state;
mod records;
mod recovery;
mod refusal;
mod registry;
mod relaunch;
mod request;
mod sessions;
mod stalls;
mod table;
mod tenants;
#[cfg(test)]
mod tests;

pub use diagnosis::{
    Diagnosis, Findings, Gathering, Placement, Ranges, RankStatus, RelayedRanks, ago, counted,
    longest_wait,
};
pub use error::JobError;
pub use history::StoredDiagnosis;
pub use incidents::{Disconnect, GivenUp};
pub use job::{Job, JobId, JobSpec};
pub use launch_token::LaunchToken;
pub use live_job::{EndReason, Kind, Summary};
pub use muster_api::{Timestamp, full_name, split_full_name};
pub use pooled::weight;
pub use protocol_state::{ProtocolState, ProtocolStates};
pub use records::{
    Actor, Attendance, HOSTS_LISTED, HOSTS_LISTED_MAX, NodeRanks, RosterQuery, SharedHost,
    rank_hosts,
};
pub use recovery::RecoveryCounts;
pub use refusal::{Reason, Refusal};
pub use registry::{Registry, Runtime};
pub use request::{HoldRequest, JobRequest};
pub use sessions::Sessions;
pub use stalls::{NodeStalls, Polling, Stall};
pub use table::{JobKey, Target};
pub use tenants::{Caller, Tenant, Tenants};
