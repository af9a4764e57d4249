//! A client of the job API in `docs/reference/api.md`. A call that is shed is sent again;
//! callers add other retries.

mod address;
mod credentials;
mod failover;
mod http;
mod retry;
mod settings;
mod tls;

use std::ffi::OsString;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use muster_api::{JobList, UpgradeRequest};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::http::Method;

pub use address::Address;
pub use credentials::authorities;
pub use muster_api::{Diagnosis, Drain, Job, JobRequest, LaunchRequest, Upgraded, bracketed};
pub use retry::{SILENT_FOR, retry};
pub use settings::Settings;

use crate::arguments::{self, ServerFlags};
use crate::failure::{Failure, Kind};
use crate::terminal;
use crate::variables::Variables;
use credentials::Token;
use failover::Failover;
use http::{Http, Tokens};

/// Outlasts a restart of the server, or the arrival of every other launcher.
pub const PATIENCE_OF_A_LAUNCH: Duration = Duration::from_secs(60);

/// Outlasts a reboot of the server's host.
const RESUME_FOR: Duration = Duration::from_mins(10);

/// The whole of one exchange, including its wait in the server's backlog.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

const LAUNCH_TOKEN: &str = "MUSTER_LAUNCH_TOKEN";

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');

#[derive(Clone)]
pub struct Api {
    http: Http,
    failover: Arc<Failover>,
    ca: Option<PathBuf>,
    tenant: Option<String>,
    retry_for: Option<Duration>,
    resume_for: Duration,
    timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// Whichever job has this name now.
    Named(&'a str),
    /// This job, and not a successor of the same name.
    Attempt(&'a Job),
    /// The same, by its name and id.
    Id(&'a str, &'a str),
}

/// Of a query. Those with no value are left out.
pub type Parameters<'a> = [(&'a str, Option<String>)];

pub struct Answer<T> {
    pub value: T,
    /// Including the fields that this release does not know.
    pub json: Value,
}

impl Api {
    pub fn new(flags: &ServerFlags, variables: &Variables) -> Result<Self, Failure> {
        Self::with_settings(flags, variables, Settings::load(variables)?)
    }

    pub fn with_settings(
        flags: &ServerFlags,
        variables: &Variables,
        settings: Settings,
    ) -> Result<Self, Failure> {
        let server = flags.server.clone().or(variables.text("MUSTER_SERVER")).or(settings.server);
        let ca = flags.ca.clone().or(variables.get("MUSTER_CA").map(Into::into)).or(settings.ca);
        let address = Address::parse(server.as_deref().unwrap_or("127.0.0.1"), ca.is_some())?;
        let launch_token = variables.text(LAUNCH_TOKEN);
        let token =
            Token::find(flags.token_file.as_deref(), variables, settings.token_file.as_deref());
        // A launch can outlast its token's file.
        let token = if launch_token.is_some() && flags.token_file.is_none() {
            token.unwrap_or_default()
        } else {
            token?
        };
        let duration_in = |name| {
            let parse = |text: String| {
                let invalid = |error| Kind::Usage.because(format!("{name} is {text:?}: {error}"));
                arguments::duration(&text).map_err(invalid)
            };
            variables.text(name).map(parse).transpose()
        };
        let retry_for = match flags.retry_for {
            None => duration_in("MUSTER_RETRY_FOR")?,
            flag => flag,
        };
        let http =
            Http::new(address, Tokens { own: token, of_launch: launch_token }, ca.as_deref())?;
        Ok(Self {
            failover: Failover::among(http.each()).into(),
            http,
            ca: ca.map(|path| std::path::absolute(&path).unwrap_or(path)),
            tenant: flags.tenant.clone().or(variables.text("MUSTER_TENANT")).or(settings.tenant),
            retry_for,
            resume_for: duration_in("MUSTER_RESUME_FOR")?.unwrap_or(RESUME_FOR),
            timeout: REQUEST_TIMEOUT,
        })
    }

    pub fn address(&self) -> &Address {
        &self.http.address
    }

    pub fn ca(&self) -> Option<&Path> {
        self.ca.as_deref()
    }

    /// Equal for callers that reach the same jobs.
    pub fn identity(&self) -> impl Hash + use<> {
        let secret = self.http.token().map(|token| token.secret);
        (self.address().to_string(), secret, self.tenant.clone())
    }

    /// What another process needs to reach the server as we do, from any directory. `None` unsets.
    pub fn variables(&self) -> [(&'static str, Option<OsString>); 6] {
        let (secret, file) = match self.http.token() {
            Some(Token { file: Some(file), .. }) => (None, Some(file.into())),
            token => (token.map(|token| token.secret.into()), None),
        };
        // Beside an authority, an address with no scheme would mean HTTPS.
        let address = self.address();
        let server = if self.ca.is_some() { address.url("") } else { address.to_string() };
        [
            ("MUSTER_SERVER", Some(server.into())),
            ("MUSTER_TOKEN", secret),
            ("MUSTER_TOKEN_FILE", file),
            (LAUNCH_TOKEN, self.http.tokens().of_launch.clone().map(Into::into)),
            ("MUSTER_CA", self.ca.clone().map(Into::into)),
            ("MUSTER_TENANT", self.tenant.clone().map(Into::into)),
        ]
    }

    /// From now on, calls about the job and its rounds go on working if our token is retired.
    pub fn adopt_launch_token(&self, token: Option<String>) {
        self.http.tokens().of_launch = token;
    }

    /// The same, which also asks at those of `urls` that have our scheme.
    pub fn and_servers(&self, urls: &[String]) -> Self {
        let others = urls.iter().filter_map(|url| Address::parse(url, false).ok());
        let mut servers = self.http.each();
        for address in others.filter(|it| it.https == self.address().https) {
            if servers.iter().all(|it| it.address.url("") != address.url("")) {
                servers.push(self.http.at(address));
            }
        }
        Self { failover: Failover::among(servers).into(), ..self.clone() }
    }

    /// The same, which gives each server `timeout` and tries nothing again.
    pub fn impatient(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(self.timeout), retry_for: Some(Duration::ZERO), ..self.clone() }
    }

    /// The same, which retries for as long as the user said, or else for `default`.
    pub fn with_patience(&self, default: Duration) -> Self {
        Self { retry_for: Some(self.patience(default)), ..self.clone() }
    }

    /// How long a relay tries to get its link back.
    pub fn resume_for(&self) -> Duration {
        self.resume_for
    }

    /// As long as the user said, or else `default`.
    pub fn patience(&self, default: Duration) -> Duration {
        self.retry_for.unwrap_or(default)
    }

    /// Retries for as long as the user said, or else for `patience`.
    pub fn retry<T>(
        &self,
        patience: Duration,
        attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        retry::retry(self.patience(patience), terminal::tell, attempt)
    }

    /// Retries for `patience`, or less if the user said so.
    pub fn retry_at_most<T>(
        &self,
        patience: Duration,
        attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        retry::retry(self.patience(patience).min(patience), terminal::tell, attempt)
    }

    /// For a person who is waiting: retries only if told to.
    pub fn ask<T>(&self, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        self.retry(Duration::ZERO, attempt)
    }

    pub fn create(&self, job: Target, request: &JobRequest) -> Result<Answer<Job>, Failure> {
        self.call(Method::PUT, &self.path(job, ""), Some(json!(request)))
    }

    pub fn list(&self, ended: bool) -> Result<Answer<JobList>, Failure> {
        self.select(&[("ended", ended.then(|| "true".into()))])
    }

    pub fn select(&self, parameters: &Parameters) -> Result<Answer<JobList>, Failure> {
        self.overview("/v1/jobs", parameters)
    }

    /// For a path that is about all of the caller's jobs.
    pub fn overview<T: DeserializeOwned>(
        &self,
        path: &str,
        parameters: &Parameters,
    ) -> Result<Answer<T>, Failure> {
        let path = with_query(path.into(), &[("tenant", self.tenant.as_deref())]);
        self.call(Method::GET, &with_query(path, parameters), None)
    }

    /// `route` is what follows the job's name.
    pub fn report<T: DeserializeOwned>(
        &self,
        job: Target,
        route: &str,
        parameters: &Parameters,
    ) -> Result<Answer<T>, Failure> {
        self.call(Method::GET, &with_query(self.path(job, route), parameters), None)
    }

    pub fn show(&self, job: Target) -> Result<Answer<Job>, Failure> {
        self.call(Method::GET, &self.path(job, ""), None)
    }

    pub fn end(&self, job: Target) -> Result<Answer<Job>, Failure> {
        self.call(Method::DELETE, &self.path(job, ""), None)
    }

    pub fn why(&self, job: Target) -> Result<Answer<Diagnosis>, Failure> {
        self.call(Method::GET, &self.path(job, "/why"), None)
    }

    /// Has the server see now, and not at its next sweep, whether the job is over. It does that
    /// whenever a hold is dropped, and a pool then frees the job's share of the quota too.
    pub fn end_if_over(&self, job: &Job) -> Result<Answer<Job>, Failure> {
        self.call(Method::DELETE, &self.path(Target::Attempt(job), "/holds/launchers"), None)
    }

    pub fn set_draining(&self, draining: bool) -> Result<Answer<Drain>, Failure> {
        match draining {
            true => self.call(Method::PUT, "/v1/drain", Some(json!({}))),
            false => self.call(Method::DELETE, "/v1/drain", None),
        }
    }

    pub fn drain(&self) -> Result<Answer<Drain>, Failure> {
        self.call(Method::GET, "/v1/drain", None)
    }

    pub fn upgrade(&self, force: bool) -> Result<Answer<Upgraded>, Failure> {
        self.call(Method::POST, "/v1/upgrade", Some(json!(UpgradeRequest { force })))
    }

    fn path(&self, job: Target, suffix: &str) -> String {
        let (name, id, tenant) = match job {
            Target::Named(name) => (name, None, self.tenant.as_deref()),
            Target::Id(name, id) => (name, Some(id), self.tenant.as_deref()),
            Target::Attempt(job) => (&*job.name, Some(&*job.id), Some(&*job.tenant)),
        };
        let path = format!("/v1/jobs/{}{suffix}", utf8_percent_encode(name, RESERVED));
        with_query(path, &[("id", id), ("tenant", tenant)])
    }

    fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Answer<T>, Failure> {
        let send = |server: &Http| server.send(method.clone(), path, body.clone(), self.timeout);
        let attempt = || match path {
            "/v1/drain" | "/v1/upgrade" => self.failover.only(send),
            _ => self.failover.any(send),
        };
        let json = retry::past_overload(self.patience(PATIENCE_OF_A_LAUNCH), attempt)?;
        let value = T::deserialize(&json).map_err(|error| self.http.not_muster(error))?;
        Ok(Answer { value, json })
    }
}

fn with_query(mut path: String, parameters: &[(&str, Option<impl AsRef<str>>)]) -> String {
    for (key, value) in parameters {
        if let Some(value) = value {
            let separator = if path.contains('?') { '&' } else { '?' };
            path += &format!("{separator}{key}={}", utf8_percent_encode(value.as_ref(), RESERVED));
        }
    }
    path
}
