//! A job as the API shows it, and as a pool records it in etcd.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Timestamp;

/// `docs/reference/api.md` describes the fields. A server has its own jobs' options in a stricter
/// `O`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job<O = Options> {
    pub name: String,
    pub launch_id: Option<String>,
    pub tenant: String,
    pub id: String,
    pub kind: String,
    pub state: String,
    /// Inside a server it is the address that is bound, until a reply puts in the one to dial.
    pub host: String,
    pub port: u16,
    #[serde(flatten)]
    pub options: O,
    #[serde(default)]
    pub closed: bool,
    pub created_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub end_reason: Option<String>,
    pub connections: u64,
    pub clients_seen: u64,
    pub waiters: u64,
    pub keys: u64,
    pub bytes: u64,
    pub holds: usize,
    /// What would bring it back if its server died: `journal`, `standby` or [`UNPROTECTED`].
    #[serde(default = "unprotected")]
    pub protection: String,
    #[serde(default)]
    pub recoveries: u32,
    #[serde(default)]
    pub stuck: bool,
    pub user: Option<String>,
    pub scheduler_id: Option<String>,
    /// [`SUCCEEDED`] or [`FAILED`], if it has ended and its launchers have said.
    pub outcome: Option<String>,
    pub first_failure: Option<Failure>,
    /// Only in the answer to a launcher.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<LinkTerms>,
    /// What the reader has no field for, so that a job that is passed on loses nothing.
    #[serde(flatten)]
    pub other_fields: Map<String, Value>,
}

pub const UNPROTECTED: &str = "none";
pub const SUCCEEDED: &str = "succeeded";
pub const FAILED: &str = "failed";

/// A launcher that did not leave with status 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub host: String,
    /// Its rank or node rank.
    pub rank: Option<u32>,
    /// The command's status, or minus its signal. `None` if the launcher was killed or cut off.
    pub status: Option<i32>,
}

/// A report, with the job that it is about.
#[derive(Serialize, Deserialize)]
pub struct AboutJob<T, O = Options> {
    pub job: Job<O>,
    #[serde(flatten)]
    pub report: T,
}

fn unprotected() -> String {
    UNPROTECTED.into()
}

/// Those of a job's options that readers act on. The rest are in [`Job::other_fields`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub ranks: Option<u32>,
    pub spread: bool,
    pub networks: Vec<String>,
    pub tls: bool,
    pub relay_only: bool,
    pub protocol: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkTerms {
    pub credential: String,
    /// Reaches this job and its rounds, for as long as the job lives.
    #[serde(default)]
    pub launch_token: Option<String>,
    pub offers_tls: bool,
    /// In a pool, the servers' admin URLs, where a relay can ask where its job has moved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<String>,
}

impl<O> Job<O> {
    pub fn full_name(&self) -> String {
        full_name(&self.name, self.launch_id.as_deref())
    }

    pub fn has_full_name(&self, full_name: &str) -> bool {
        split_full_name(full_name) == (&*self.name, self.launch_id.as_deref())
    }

    pub fn is_live(&self) -> bool {
        self.state == "running"
    }

    /// The counts stay as they were at the end.
    pub fn ended(self, reason: &str, at: SystemTime) -> Self {
        let (ended_at, end_reason) = (Some(Timestamp(at)), Some(reason.into()));
        let (state, protection) = ("ended".into(), unprotected());
        Self { state, ended_at, end_reason, protection, stuck: false, ..self }
    }

    /// As `HOST:PORT`.
    pub fn address(&self) -> String {
        format!("{}:{}", bracketed(&self.host), self.port)
    }
}

/// Reads `NAME` or `NAME@LAUNCH_ID`. Launches may share a name, so only the whole tells jobs apart.
pub fn split_full_name(full_name: &str) -> (&str, Option<&str>) {
    full_name.split_once('@').map_or((full_name, None), |(name, id)| (name, Some(id)))
}

/// Reads the name of a round of torchrun: its agents' job's name, perhaps cut short, the start of
/// that job's id, and the round's number.
pub fn split_round(name: &str) -> Option<(&str, &str, u64)> {
    let (rest, number) = name.rsplit_once(".round-")?;
    let (name, id) = rest.rsplit_once('.').filter(|(_, id)| !id.is_empty())?;
    Some((name, id, number.parse().ok()?))
}

pub fn full_name(name: &str, launch_id: Option<&str>) -> String {
    launch_id.map_or(name.into(), |id| format!("{name}@{id}"))
}

/// A host as it is written before `:PORT`.
pub fn bracketed(host: &str) -> String {
    if host.contains(':') { format!("[{host}]") } else { host.into() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn documented() -> Value {
        let page = include_str!("../../docs/reference/api.md");
        let example = page.split_once("## A job\n\n```json").unwrap().1;
        serde_json::from_str(example.split_once("```").unwrap().0).unwrap()
    }

    #[test]
    fn a_later_releases_job_is_passed_on_unchanged() {
        let mut job = documented();
        (job["protocol"], job["state"]) = ("new".into(), "paused".into());
        job["copies"] = json!([{ "host": "b" }]);
        let read = Job::<Options>::deserialize(&job).unwrap();
        assert_eq!(json!(read).to_string(), job.to_string());
        assert!(!read.other_fields.contains_key("protocol"), "it would be written twice");
    }

    #[test]
    fn an_earlier_releases_job_is_understood() {
        let mut job = documented();
        job.as_object_mut().unwrap().retain(|field, _| field != "launch_id" && field != "closed");
        let read = Job::<Options>::deserialize(&job).unwrap();
        assert_eq!((read.full_name(), read.closed), ("train-7".into(), false));
    }
}
