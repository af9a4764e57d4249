//! The bodies of requests. A server refuses a field that it does not know.

use serde::{Deserialize, Serialize};

use crate::Job;

/// What was not asked for is left out, so that it contradicts no existing job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobRequest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relay_only: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paddle_quick_ack: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xgboost_sort_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xgboost_stop_on_error: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<LaunchRequest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler_id: Option<String>,
}

/// Marks the caller as a launcher.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LaunchRequest {
    /// The id of the job whose torchrun agents this job is a round of.
    pub round_of: Option<String>,
    /// Its ranks go through relays, so the job is worth a journal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub relayed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpgradeRequest {
    #[serde(default)]
    pub force: bool,
}

/// What a torchrun round takes from its agents' job.
impl From<&Job> for JobRequest {
    fn from(Job { options, .. }: &Job) -> Self {
        Self {
            spread: Some(options.spread),
            networks: options.networks.clone(),
            tls: Some(options.tls),
            relay_only: Some(options.relay_only),
            protocol: Some(options.protocol.clone()),
            ..Self::default()
        }
    }
}
