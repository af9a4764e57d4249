//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, CommandFactory, Parser, value_parser};
use ipnet::IpNet;
use muster_cli::ServerFlags;
use muster_wire::relay::CLIENTS_MAX;

use crate::driver::IoChoice;
use crate::host::Cpus;
use crate::report::Case;
use crate::scenario::Scenario;
use crate::server::{Kind, Spec};
use crate::slice::Slice;

/// Longer than any run, and short enough to add to any clock.
const DURATION_MAX: Duration = Duration::from_hours(24);
/// Of all jobs together. Far above any job, and far below what overflows a count.
const RANKS_MAX: i64 = 1 << 24;
const THREADS_MAX: i64 = 1024;
/// Its thread goes ahead of the storm's, so it must have little to do.
const QUIET_RANKS_MAX: i64 = 64;
/// One for each GPU of a usual node.
const USUAL_RANKS_PER_NODE: u32 = 8;

/// Brings up many ranks against rendezvous stores, directly or through relays, checks every reply,
/// and reports how long they took and what they cost the server.
#[derive(Debug, Parser)]
#[command(name = "bench", version, arg_required_else_help = true)]
pub struct Arguments {
    /// How many ranks a job has; a list runs each size [default: the scenario's usual size]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=RANKS_MAX))]
    pub ranks: Vec<u32>,

    /// What each rank does; a list runs each
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "boot")]
    pub scenario: Vec<Scenario>,

    /// Put so many ranks behind each relay, with one connection a relay; a `stock` server still gets
    /// one a rank [default: none, or 8 with launch, --kill-server or --relay-processes]
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..=CLIENTS_MAX as i64))]
    pub ranks_per_node: Option<u32>,

    /// Run each node's relay as a real process, which its ranks dial; =MUSTER names another build
    #[arg(long, value_name = "MUSTER", num_args = 0..=1, require_equals = true, conflicts_with = "source")]
    pub relay_processes: Option<Option<PathBuf>>,

    /// Kill the server in mid-storm, start it again, and report the pause
    #[arg(long, conflicts_with_all = ["target", "quiet_job", "relay_processes", "sweep", "pool"])]
    pub kill_server: bool,

    /// How many such jobs start at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=RANKS_MAX))]
    pub jobs: u32,

    /// Spread the ranks' arrivals evenly over this time
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    pub arrive_over: Duration,

    /// How long nccl and torchrun go on polling once they are ready
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub hold: Duration,

    /// Beside the storm, boot a job of N ranks again and again, and time it
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=QUIET_RANKS_MAX))]
    pub quiet_job: Option<u32>,

    /// A server to start anew for each run; repeat to compare [default: muster]
    ///
    /// muster[,io=DRIVER][,reactors=N][,journal=false][,path=MUSTERD][,name=NAME] or
    /// stock[,python=PATH][,name=NAME]. Ratios are to the first
    #[arg(long, value_name = "SPEC", value_parser = Spec::parse_server, help_heading = "Servers")]
    server: Vec<Spec>,

    /// A running server: Muster's admin address as http[s]://HOST:PORT, or the HOST:PORT of a store,
    /// Muster's or PyTorch's own; repeat to compare
    ///
    /// After a store, add ,admin=HOST:PORT to lease jobs from Muster too. Add ,name=NAME to name it
    #[arg(long, value_name = "ADDRESS", value_parser = Spec::parse_target, help_heading = "Servers")]
    target: Vec<Spec>,

    /// How many runs to make against each server, interleaved
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..), help_heading = "Servers")]
    pub runs: u32,

    /// Pin the servers that bench starts to these cores, as in 0-3,8
    #[arg(long, value_name = "CORES", help_heading = "Servers")]
    pub server_cpus: Option<Cpus>,

    /// Run everything in a new network namespace, with long listen queues
    #[arg(long, conflicts_with = "target", help_heading = "Servers")]
    pub isolate: bool,

    #[command(flatten)]
    pub access: Access,

    /// The I/O driver of the ranks, and of a Muster server that names none
    #[arg(long, value_name = "DRIVER", default_value = "auto", help_heading = "Generator")]
    pub io: IoChoice,

    /// How many threads play the ranks [default: one a core; half, if shared with the server]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=THREADS_MAX), help_heading = "Generator")]
    pub threads: Option<u16>,

    /// Pin bench to these cores
    #[arg(long, value_name = "CORES", help_heading = "Generator")]
    pub load_cpus: Option<Cpus>,

    /// Connect from these addresses of this host, in turn
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', help_heading = "Generator")]
    pub source: Vec<IpAddr>,

    /// Play only the Ith of N equal parts of the ranks; other hosts play the rest
    #[arg(long, value_name = "I/N", requires_all = ["target", "meet"], conflicts_with = "server", help_heading = "Generator")]
    pub slice: Option<Slice>,

    /// A name that all slices give, and that no earlier run on the target had
    #[arg(long, value_name = "NAME", requires = "slice", help_heading = "Generator")]
    pub meet: Option<String>,

    /// Fail if a run is not over by then, as in 30s or 5m
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_positive, help_heading = "Generator")]
    pub timeout: Duration,

    /// Find how many ranks are ready within this time, doubling them up to --ranks
    #[arg(long, value_name = "DURATION", value_parser = parse_positive, conflicts_with = "slice", help_heading = "Report")]
    pub sweep: Option<Duration>,

    /// Say what cores and memory a pool of N jobs of this size needs
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), conflicts_with = "sweep", help_heading = "Report")]
    pub pool: Option<u32>,

    /// How soon those jobs must be ready, if all start at once
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_positive, requires = "pool", help_heading = "Report")]
    pub pool_within: Duration,

    /// Run nothing: report from these JSON reports, which are one whole or all its slices
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["ranks", "scenario", "server", "target", "sweep", "runs", "jobs", "kill_server", "relay_processes"], help_heading = "Report")]
    pub merge: Vec<PathBuf>,

    /// Print the report as one line of JSON
    #[arg(long, help_heading = "Report")]
    pub json: bool,

    /// Also write the report as one self-contained page with plots
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    pub html: Option<PathBuf>,
}

// What these leave out is found as `muster` finds it.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Job API")]
pub struct Access {
    /// A file that holds your token [env: MUSTER_TOKEN_FILE]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// The authority that signed the target's certificate, in PEM [env: MUSTER_CA]
    #[arg(long, value_name = "FILE", requires = "target")]
    ca: Option<PathBuf>,

    /// For the operator: act as this tenant of the target [env: MUSTER_TENANT]
    #[arg(long, value_name = "NAME", requires = "target")]
    tenant: Option<String>,

    /// The networks that leased jobs admit, as in 10.1.0.0/16 [default: this host, where the server
    /// must be told]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    pub network: Vec<IpNet>,
}

impl Access {
    pub fn flags(&self, admin: &str) -> ServerFlags {
        let Self { token_file, ca, tenant, .. } = self.clone();
        ServerFlags { server: Some(admin.into()), token_file, ca, tenant, retry_for: None }
    }
}

impl Arguments {
    /// Exits with a message if they are bad.
    pub fn read() -> Self {
        let mut arguments = Self::parse();
        if arguments.kill_server || arguments.needs_launchers() {
            arguments.ranks_per_node.get_or_insert(USUAL_RANKS_PER_NODE);
        }
        if let Err(error) = arguments.check() {
            Self::command().error(clap::error::ErrorKind::ValueValidation, error).exit();
        }
        arguments
    }

    pub fn servers(&self) -> Vec<Spec> {
        let mut servers = [&self.server[..], &self.target].concat();
        if servers.is_empty() {
            servers.push(Spec::parse_server("muster").expect("it is valid"));
        }
        servers
    }

    pub fn cases(&self) -> Vec<Case> {
        let cases_of = |&scenario: &Scenario| {
            let usual = self.ranks.is_empty().then_some(scenario.usual_ranks());
            let sizes = self.ranks.iter().copied().chain(usual);
            sizes.map(move |ranks| Case { scenario, ranks, jobs: self.jobs })
        };
        self.scenario.iter().flat_map(cases_of).collect()
    }

    pub fn simulates_nodes(&self) -> bool {
        self.ranks_per_node.is_some() && self.relay_processes.is_none()
    }

    fn needs_launchers(&self) -> bool {
        self.scenario.contains(&Scenario::Launch) || self.relay_processes.is_some()
    }

    fn check_relays(&self) -> Result<()> {
        let needs_epoll = "--ranks-per-node plays the ranks on epoll; give the server's driver as --server muster,io=uring";
        ensure!(!self.simulates_nodes() || self.io != IoChoice::Uring, needs_epoll);
        if self.scenario.contains(&Scenario::Launch) {
            let too_late = "--relay-processes measures from when the relays are up, so use it with boot, not launch";
            ensure!(self.relay_processes.is_none(), too_late);
            ensure!(self.source.is_empty(), "launch dials as a relay does, which has no --source");
        }
        for spec in self.servers() {
            let (name, kind) = (&spec.name, &spec.kind);
            ensure!(
                !self.needs_launchers() || !matches!(kind, Kind::Running { admin: None, .. }),
                "launchers need the job API, so give {name} by its admin address, as http://HOST:PORT"
            );
            let can_come_back = matches!(kind, Kind::Muster(_)) && spec.journal() != Some(false);
            ensure!(
                !self.kill_server || can_come_back,
                "--kill-server needs a journal, and {name} has none"
            );
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let cases = self.cases();
        for (index, case) in cases.iter().enumerate() {
            let total = i64::from(case.ranks) * i64::from(case.jobs);
            ensure!(total <= RANKS_MAX, "{case} is more than {RANKS_MAX} ranks in all");
            let slices = self.slice.map_or(1, |slice| slice.count);
            ensure!(slices <= case.ranks, "{case} cannot be cut into {slices} slices");
            ensure!(!cases[..index].contains(case), "{case} is asked for twice");
        }
        let names = Vec::from_iter(self.servers().into_iter().map(|spec| spec.name));
        for (index, name) in names.iter().enumerate() {
            ensure!(
                !names[..index].contains(name),
                "two servers are called {name}; add ,name=NAME"
            );
        }
        self.check_relays()?;
        ensure!(self.arrive_over < self.timeout, "--timeout must be longer than --arrive-over");
        if let Some(within) = self.sweep {
            ensure!(self.ranks.len() <= 1, "--sweep takes one --ranks, the size that you want");
            ensure!(within < self.timeout, "--timeout must be longer than --sweep");
        }
        Ok(())
    }
}

fn parse_network(text: &str) -> Result<IpNet> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.ok().context("write it as 10.1.0.0/16, or as one address")
}

fn parse_duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= DURATION_MAX, "at most {}", humantime::format_duration(DURATION_MAX));
    Ok(duration)
}

fn parse_positive(text: &str) -> Result<Duration> {
    let duration = parse_duration(text)?;
    ensure!(!duration.is_zero(), "must be above 0");
    Ok(duration)
}
