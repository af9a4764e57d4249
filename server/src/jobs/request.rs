//! What a caller asks for when it creates or holds a job.

use std::ops::RangeInclusive;
use std::time::Duration;

use muster_api::LaunchRequest;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::JobError;
use super::launchers::printable;
use super::records::Owner;
use crate::settings::JobOptions;

pub const NAME_BYTES_MAX: usize = 128;
pub(super) const HOLD_SECONDS: RangeInclusive<u64> = 1..=3600;
/// The options that [`JobRequest::options_replacing`] takes from the attempt before.
const INHERITED: [&str; 4] = ["networks", "tls", "relay_only", "spread"];

/// Names go into paths, labels, logs and terminals, so they are kept to what is plain in all four.
pub fn check_name(what: &str, name: &str) -> Result<(), JobError> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && name.len() <= NAME_BYTES_MAX && name.chars().all(is_plain) {
        return Ok(());
    }
    Err(JobError::Invalid(format!(
        "a {what}'s name is 1 to {NAME_BYTES_MAX} letters, digits, dots, dashes and underscores, \
         and starts with a letter or digit"
    )))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HoldRequest {
    pub id: String,
    #[serde(default = "HoldRequest::default_seconds")]
    pub ttl_seconds: u64,
    #[serde(default)]
    pub rank: Option<u32>,
}

impl HoldRequest {
    fn default_seconds() -> u64 {
        60
    }

    pub fn parse(fields: Value) -> Result<Self, JobError> {
        let hold: Self = serde_json::from_value(fields)
            .map_err(|error| JobError::Invalid(format!("hold: {error}")))?;
        check_name("hold", &hold.id)?;
        if !HOLD_SECONDS.contains(&hold.ttl_seconds) {
            let (least, most) = HOLD_SECONDS.into_inner();
            return Err(JobError::Invalid(format!("ttl_seconds must be from {least} to {most}")));
        }
        Ok(hold)
    }

    /// For a hold's own route, where the path gives the id and no rank is taken.
    pub fn parse_renewal(id: &str, mut fields: Map<String, Value>) -> Result<Self, JobError> {
        if let Some(other) = fields.keys().find(|field| *field != "ttl_seconds") {
            let other = other.escape_default();
            return Err(JobError::Invalid(format!("{other}: this path takes only ttl_seconds")));
        }
        fields.insert("id".into(), id.into());
        Self::parse(fields.into())
    }

    pub fn ttl(&self) -> Duration {
        Duration::from_secs(self.ttl_seconds)
    }
}

#[derive(Clone, Debug, Default)]
pub struct JobRequest {
    pub options: JobOptions,
    /// The options that were spelled out. Only those can contradict a job that exists.
    given: Vec<String>,
    pub hold: Option<HoldRequest>,
    pub launch: Option<LaunchRequest>,
    pub owner: Owner,
}

impl JobRequest {
    pub fn parse(mut fields: Map<String, Value>) -> Result<Self, JobError> {
        fields.retain(|_, value| !value.is_null());
        let hold = fields.remove("hold").map(HoldRequest::parse).transpose()?;
        let launch = fields.remove("launch").map(serde_json::from_value).transpose();
        let launch = launch.map_err(|error| JobError::Invalid(format!("launch: {error}")))?;
        if let Some(LaunchRequest { round_of: Some(id), .. }) = &launch {
            check_name("launch", id)?;
        }
        let mut text = |name| match fields.remove(name) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(printable(text.as_bytes()))),
            Some(_) => Err(JobError::Invalid(format!("{name}: expected text"))),
        };
        let owner = Owner { user: text("user")?, scheduler_id: text("scheduler_id")? };
        // One at a time first, so that the message can name the field.
        for (name, value) in &fields {
            let alone = Map::from_iter([(name.clone(), value.clone())]);
            serde_json::from_value::<JobOptions>(alone.into()).map_err(|error| {
                JobError::Invalid(format!("{}: {error}", name.escape_default()))
            })?;
        }
        let given = fields.keys().cloned().collect();
        let options = serde_json::from_value(fields.into())
            .map_err(|error| JobError::Invalid(error.to_string()))?;
        Ok(Self { options, given, hold, launch, owner })
    }

    /// The options for an attempt that replaces another. Had the request joined that attempt, its
    /// limits would have applied, and the caller cannot tell which of the two will happen.
    pub fn options_replacing(&self, old: &JobOptions) -> JobOptions {
        let is_given = |option: &str| self.given.iter().any(|given| given == option);
        let source = |option| if is_given(option) { &self.options } else { old };
        JobOptions {
            networks: source("networks").networks.clone(),
            tls: source("tls").tls,
            relay_only: source("relay_only").relay_only,
            spread: source("spread").spread,
            ..self.options.clone()
        }
    }

    /// For a pool, which knows better than one server's history what came before: `predecessor`, or
    /// nothing. The result inherits no more.
    pub fn succeeding(&self, predecessor: Option<&muster_api::Job>) -> Result<Self, JobError> {
        let mut options = self.options.clone();
        if let Some(job) = predecessor.map(|job| serde_json::json!(job)) {
            let limits = Map::from_iter(INHERITED.map(|it| (it.into(), job[it].clone())));
            let old = serde_json::from_value(limits.into()).map_err(|error| {
                JobError::Unavailable(format!("the last attempt's limits cannot be read: {error}"))
            })?;
            options = self.options_replacing(&old);
        }
        let given = self.given.iter().cloned().chain(INHERITED.map(String::from)).collect();
        Ok(Self { options, given, ..self.clone() })
    }

    /// Fails if the request asks for something that a job with these options is not.
    pub fn agrees_with(&self, name: &str, existing: &JobOptions) -> Result<(), JobError> {
        let existing =
            JobOptions { ranks: existing.ranks.or(self.options.ranks), ..existing.clone() };
        let [has, asked] = [&existing, &self.options].map(|options| serde_json::json!(options));
        match self.given.iter().find(|option| has[option] != asked[option]) {
            None => Ok(()),
            Some(option) => Err(JobError::Conflict(format!(
                "the job {name} exists with {option} = {}, not {}; end it or use another name",
                has[option], asked[option]
            ))),
        }
    }
}
