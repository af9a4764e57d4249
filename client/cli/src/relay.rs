//! The relay's process: how a launcher starts it, and how it leases its job and dials it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use muster_relay::driver::{
    self, Attempt, DialError, JoinError, Link, Linked, PendingLaunchers, Trust,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::api::{self, Api, Job, JobRequest, PATIENCE_OF_A_LAUNCH, Target};
use crate::failure::{Failure, Kind};
use crate::variables::Variables;
use crate::way_back::WayBack;
use crate::{owner, terminal};

/// Any of these makes PyTorch insist on TLS, which the link then provides in its place.
pub const PYTORCH_TLS: [&str; 6] = [
    "TORCH_TCPSTORE_TLS_CERT",
    "TORCH_TCPSTORE_TLS_KEY",
    "TORCH_TCPSTORE_TLS_CA",
    "TORCH_TCPSTORE_TLS_PSK",
    "TORCH_TCPSTORE_TLS_PSK_FILE",
    "TORCH_TCPSTORE_TLS_REQUIRE",
];

/// What a relay's last attempts can add to its retries.
const LAST_ATTEMPTS: Duration = Duration::from_secs(90);

/// The job that a relay is to lease or join.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WantedJob {
    pub name: String,
    pub launch_id: Option<String>,
    /// Only this one will do.
    pub attempt: Option<String>,
    pub request: JobRequest,
    pub tls: RanksTls,
    pub is_direct: bool,
}

/// What the ranks' own variables ask for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RanksTls {
    is_wanted: bool,
    authority: Option<PathBuf>,
}

impl RanksTls {
    pub fn of(variables: &Variables) -> Self {
        let authority = variables.text("TORCH_TCPSTORE_TLS_CA");
        Self {
            is_wanted: PYTORCH_TLS.iter().any(|name| variables.get(name).is_some()),
            authority: authority.and_then(|path| std::path::absolute(path).ok()),
        }
    }
}

impl WantedJob {
    pub fn full_name(&self) -> String {
        self.launch_id.as_ref().map_or(self.name.clone(), |id| format!("{}@{id}", self.name))
    }

    /// From what a relay tells a launcher that has dialled its `MASTER_PORT`.
    pub fn with_identity(&self, identity: &str) -> Option<Self> {
        let (name, launch_id, attempt) = serde_json::from_str(identity).ok()?;
        Some(Self { name, launch_id, attempt: Some(attempt), ..self.clone() })
    }
}

/// Starts this node's relay for the job, or finds the one that another launcher has.
pub fn find(api: &Api, wanted: &WantedJob) -> Result<Linked, JoinError> {
    let patience = api.patience(PATIENCE_OF_A_LAUNCH);
    let start = |listener: UnixListener| {
        let mut relay = Command::new(std::env::current_exe()?);
        relay.args(["relay", "--serve", &json!(wanted).to_string()]);
        for (name, value) in api.variables() {
            relay.env(name, value.unwrap_or_default());
        }
        relay.env("MUSTER_RETRY_FOR", humantime::format_duration(patience).to_string());
        // It may outlive us, so it keeps nothing that our parent could be waiting on or killing.
        relay.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
        relay.current_dir("/").process_group(0).spawn().map(drop)
    };
    // A launcher that asks for other options gets a relay of its own, and so the server's verdict.
    let launch = (api.identity(), wanted.full_name(), json!(wanted.request).to_string());
    Linked::find(launch, patience.saturating_add(LAST_ATTEMPTS), start, |line| terminal::tell(line))
}

/// A scheduler warns every process of a job, whose ranks then need their store to save their work.
/// So once there may be ranks, we end only when they do.
pub fn outlive_warnings() -> Result<(), Failure> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM] {
        signal_hook::flag::register(signal, Arc::default()).map_err(Failure::other)?;
    }
    Ok(())
}

pub fn serve(
    wanted: &str,
    api: Result<Api, Failure>,
    variables: &Variables,
) -> Result<ExitCode, Failure> {
    let mut pending = take_listener().and_then(PendingLaunchers::new).map_err(Failure::other)?;
    let link_up = |notices: std::sync::mpsc::Sender<String>| {
        let (wanted, api) = (serde_json::from_str(wanted).map_err(Failure::other)?, api?);
        let tell = |line| drop(notices.send(line));
        let linked = api::retry(api.patience(PATIENCE_OF_A_LAUNCH), tell, || {
            dial(&api, &wanted, variables)
        })?;
        outlive_warnings().map(|()| linked)
    };
    match pending.while_wanted(link_up).map_err(Failure::other)? {
        Ok((link, attempt)) => driver::serve(pending, link, attempt).map_err(Failure::other)?,
        Err(failure) => pending.refuse_all(&failure.message, failure.kind as u8),
    }
    Ok(ExitCode::SUCCESS)
}

/// No copy may stay open, or the next launch could not have a relay of its own.
fn take_listener() -> io::Result<UnixListener> {
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(listener.into())
}

/// Asks for the job afresh each time, since it may have ended before the link was made.
pub fn dial(
    api: &Api,
    wanted: &WantedJob,
    variables: &Variables,
) -> Result<(Link, Attempt), Failure> {
    let full_name = wanted.full_name();
    let target = match &wanted.attempt {
        Some(id) => Target::Id(&wanted.name, id),
        None => Target::Named(&full_name),
    };
    let mut request = wanted.request.clone();
    request.launch.get_or_insert_default().relayed = !wanted.is_direct;
    let user = owner::user(variables);
    (request.user, request.scheduler_id) = (Some(user.clone()), owner::scheduler_id(variables));
    let api::Answer { value: job, mut json } = api.create(target, &request)?;
    let Some(terms) = job.link.clone() else {
        return Err(Kind::Other.because("the server is older than this command; upgrade it"));
    };
    let is_offered = api.address().https && terms.offers_tls && !wanted.is_direct;
    let trust = (job.options.tls || wanted.tls.is_wanted || is_offered).then(|| trust(api, wanted));
    let trust = trust.transpose()?;
    let link = Link::dial(&job.host, job.port, &terms.credential, trust.as_ref(), Duration::MAX);
    let link = link.map_err(|error| undialled(&job, error))?;
    json["link"]["credential"] = "".into();
    let identity = json!((&wanted.name, &wanted.launch_id, &job.id)).to_string();
    // A server that resets the link takes its last words with it.
    let (address, name) = (job.address(), job.full_name());
    let if_lost = format!("the relay has lost its link to {address} (see `muster why {name}`)");
    let way_back = Arc::new(WayBack::new(api, job, terms, trust));
    Ok((link, Attempt { job: json, full_name: name, identity, user, if_lost, way_back }))
}

fn trust(api: &Api, wanted: &WantedJob) -> Result<Trust, Failure> {
    Ok(match wanted.tls.authority.as_deref() {
        Some(ranks) => Trust { authorities: api::authorities(Some(ranks))?, other_names: None },
        None => Trust {
            authorities: api::authorities(api.ca())?,
            other_names: Some(api.address().hosts()),
        },
    })
}

fn undialled(job: &Job, error: DialError) -> Failure {
    let (kind, advice) = match error {
        DialError::Passing(_) => (
            Kind::Unavailable,
            "; a firewall may block the server's job_ports, or its `advertise` setting may name an \
             address that this node cannot reach",
        ),
        DialError::Tls(rustls::Error::InvalidCertificate(_)) => (
            Kind::Other,
            "; the server's certificate must name that host, and --ca or MUSTER_CA its authority",
        ),
        DialError::Tls(_) => (Kind::Other, "; `muster why` may have the server's side"),
        DialError::Greeting(_) => (Kind::Other, ""),
    };
    let (name, address) = (job.full_name(), job.address());
    kind.because(format!(
        "nobody has reached job {name}: cannot link to {address}: {error}{advice}"
    ))
}
