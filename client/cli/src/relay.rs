//! The hidden `relay` command, and how a launcher gets hold of its node's relay.

use std::io::{self, BufRead};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use clap::Args;
use muster_relay::driver::{self, DialError, Hold, Link, Porch};
use muster_wire::relay::CLIENTS_MAX;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::api::{self, Api, Job, PATIENCE_OF_A_LAUNCH, Target};
use crate::failure::{Failure, Kind};
use crate::terminal;
use crate::variables::Variables;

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

/// The Python package calls this too, and may be of another release.
#[derive(Args)]
pub struct Invocation {
    name: String,
    id: String,
    /// Be the relay to this host, with the launchers' listener as standard input. Otherwise hold
    /// the relay: print its address, then read local ranks from standard input, one to a line, until
    /// a line is not one
    #[arg(long, value_name = "HOST", requires = "port")]
    serve: Option<String>,
    #[arg(long)]
    port: Option<u16>,
    #[arg(long)]
    tls: bool,
}

pub fn run(invocation: Invocation, api: &Api, variables: &Variables) -> Result<ExitCode, Failure> {
    let Invocation { name, id, serve: host, port, tls } = invocation;
    let job = Job { name, id, tenant: api.tenant().into(), tls, ..Job::default() };
    match host.zip(port) {
        Some((host, port)) => serve(api, &Job { host, port, ..job })?,
        None => hold_until_input_ends(api, &job, variables)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Starts or joins the relay of this attempt of the job.
pub fn hold(api: &Api, job: &Job, variables: &Variables) -> Result<Hold, Failure> {
    check_protocol(&job.protocol)?;
    let ranks_want_tls = PYTORCH_TLS.iter().any(|name| variables.get(name).is_some());
    let tls = api.address().https || job.tls || ranks_want_tls;
    let patience = api.patience(PATIENCE_OF_A_LAUNCH);
    let start = |listener: UnixListener| {
        let mut relay = Command::new(std::env::current_exe()?);
        relay.args(["relay", "--serve", &job.host, "--port", &job.port.to_string()]);
        relay.args(tls.then_some("--tls")).args([&job.name, &job.id]);
        for (name, value) in api.variables() {
            relay.env(name, value.unwrap_or_default());
        }
        relay.env("MUSTER_TENANT", &job.tenant);
        relay.env("MUSTER_RETRY_FOR", humantime::format_duration(patience).to_string());
        // It may outlive us, so it keeps nothing that our parent could be waiting on or killing.
        relay.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
        relay.current_dir("/").process_group(0).spawn().map(drop)
    };
    let patience = patience.saturating_mul(2).saturating_add(LAST_ATTEMPTS);
    Hold::take(&job.id, patience, start, |line| terminal::tell(line))
        .map_err(|error| other(format!("cannot use a relay for job {}: {error}", job.name)))
}

pub fn check_protocol(protocol: &str) -> Result<(), Failure> {
    if protocol == "auto" || protocol.starts_with("pytorch") {
        return Ok(());
    }
    Err(Kind::Usage
        .because(format!("a relay serves only PyTorch's protocol, and this job's is {protocol}")))
}

fn hold_until_input_ends(api: &Api, job: &Job, variables: &Variables) -> Result<(), Failure> {
    let (sender, ranks) = mpsc::sync_channel(CLIENTS_MAX);
    let is_holding = Arc::new(AtomicBool::new(false));
    let has_work_to_flush = is_holding.clone();
    // From the start, so that a parent that gives up or dies need not sit out our retries.
    let read_ranks = move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        lines.map_while(|line| line.parse().ok()).for_each(|rank| _ = sender.send(rank));
        if !has_work_to_flush.load(SeqCst) {
            process::exit(0);
        }
    };
    thread::Builder::new().spawn(read_ranks).map_err(other)?;

    let job = api.retry(PATIENCE_OF_A_LAUNCH, || api.show(Target::Attempt(job)))?.value;
    let hold = hold(api, &job, variables)?;
    is_holding.store(true, SeqCst);
    outlive_warnings()?;
    terminal::print(&format!("{}\n", hold.address)).map_err(other)?;
    ranks.into_iter().for_each(|rank| hold.expect(rank));
    Ok(())
}

/// A scheduler warns every process of a job, whose ranks then need their store to save their work.
/// So once there may be ranks, we end only when they do.
fn outlive_warnings() -> Result<(), Failure> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM] {
        signal_hook::flag::register(signal, Arc::default()).map_err(other)?;
    }
    Ok(())
}

fn serve(api: &Api, job: &Job) -> Result<(), Failure> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned().map_err(other)?);
    // A server that resets the link takes its last words with it.
    let lost =
        format!("the relay has lost its link to {} (see `muster why {}`)", job.address(), job.name);
    let mut porch = Porch::new(listener).map_err(other)?;
    let mut dial_and_serve = || {
        let link = porch.while_wanted(|| dial(api, job)).map_err(other)??;
        outlive_warnings()?;
        driver::serve(&mut porch, link, &lost).map_err(other)
    };
    dial_and_serve().inspect_err(|failure| porch.turn_away(&failure.message))
}

fn dial(api: &Api, job: &Job) -> Result<Link, Failure> {
    let authorities = job.tls.then(|| api::authorities(api.ca())).transpose()?;
    let credential = api.retry(PATIENCE_OF_A_LAUNCH, || api.credential(job))?;
    api.retry(PATIENCE_OF_A_LAUNCH, || {
        Link::dial(&job.host, job.port, &credential, authorities.as_deref()).map_err(|error| {
            let (kind, advice) = match error {
                DialError::Passing(_) => (Kind::Unavailable, ""),
                DialError::Tls(rustls::Error::InvalidCertificate(_)) => (
                    Kind::Other,
                    "; the server's certificate must name that host, and --ca or MUSTER_CA its \
                     authority",
                ),
                DialError::Tls(_) => (Kind::Other, "; `muster why` may have the server's side"),
                DialError::Greeting(_) => (Kind::Other, ""),
            };
            kind.because(format!("cannot link to {}: {error}{advice}", job.address()))
        })
    })
}

fn other(error: impl ToString) -> Failure {
    Kind::Other.because(error.to_string())
}
