//! What a relay and the server say about the launch. It is rare, so it is JSON.

use std::net::IpAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Stalls;
use crate::DecodeError;

/// Addresses in one [`Report::Hosts`], so that it fits in a record.
pub const HOSTS_IN_REPORT_MAX: usize = 1024;

/// Exits that a job keeps for its diagnosis. The first are usually the cause of the rest.
pub const EXITS_MAX: usize = 256;

/// From a relay. A launcher goes by a number of the relay's choice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// Who runs the node's launchers.
    User(String),
    /// Addresses from which the launch's processes may connect.
    Hosts(Vec<IpAddr>),
    /// Answered by [`Notice::Verdict`]. `asks` counts the earlier asks that were left pending.
    Claim {
        launcher: u32,
        claim: Claim,
        asks: u32,
    },
    /// Answered by [`Notice::Released`].
    Release {
        launcher: u32,
        exit: Exit,
    },
    /// From rank 0's node: `MASTER_ADDR` and `MASTER_PORT`.
    Master(Master),
    /// Answered by [`Notice::Master`], once there is one.
    AskMaster,
    /// The answer to [`Notice::Probe`].
    Alive(u64),
    /// Answered by [`Notice::Admission`].
    Admit(IpAddr),
    Stalls(Stalls),
}

/// From the server, at any time between other frames.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Verdict {
        launcher: u32,
        verdict: Verdict,
    },
    Released {
        launcher: u32,
        is_last: bool,
        was_reached: bool,
    },
    Master(Master),
    /// Do the node's launchers live?
    Probe(u64),
    Admission {
        host: IpAddr,
        is_admitted: bool,
    },
    /// The headline of the job's diagnosis, for the user.
    Stuck(String),
}

/// Which part of its launch a launcher is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// Its rank or node rank.
    pub rank: Option<u32>,
    /// How many launchers the launch has.
    pub launchers: Option<u32>,
    /// It is torchrun's agent. Agents replace each other, so from now on a rank may come again.
    pub is_agent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The command's status, or minus its signal. `None` if the launcher was killed.
    pub status: Option<i32>,
    /// Whether anything that it started may have used the store.
    pub may_have_connected: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Master {
    pub host: String,
    pub port: u16,
    /// For a node on which `host` does not resolve.
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// With what an earlier rank 0 of this attempt has published.
    Granted(Option<Master>),
    /// The server is asking whether the job's other launchers live. Claim again shortly.
    Pending,
    /// A launch that lives has had the rank.
    Taken { has_succeeded: bool },
    /// The attempt belongs to a launch that has gone. Ask the job API for a new one.
    Over,
}

pub(super) fn to_json(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("these types have no map with unusual keys")
}

pub fn from_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, DecodeError> {
    serde_json::from_slice(text).or(Err(DecodeError::Malformed("a launch message is garbled")))
}
