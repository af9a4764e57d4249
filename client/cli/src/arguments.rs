//! The command line. `docs/reference/cli.md` is its manual.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueHint};
use muster_api::JobRequest;

const EXAMPLES: &str = "\
Examples:
  muster run -- torchrun --nproc-per-node 8 train.py
  muster --server muster.example.com:29501 job list
  muster why train-7

The token comes from MUSTER_TOKEN or from a file, never from the command line. Without a flag or a
variable, the server, token file, authority and tenant are read from ~/.config/muster/client.toml,
and then from /etc/muster/client.toml.

Exit status:
  0 done            3 no such job      6 quota used up
  1 other failure   4 token refused    7 server unreachable or full
  2 bad usage       5 conflict         8 `drain` timed out
  `run` has its own: see `muster run --help`";

const RUN_EXAMPLES: &str = "\
Examples:
  muster run -- torchrun --nproc-per-node 8 train.py
  muster run --job train-7 -- torchrun --nnodes 4 --node-rank 0 --nproc-per-node 8 train.py
  muster run -- accelerate launch train.py
  RANK=2 muster run --job train-7 --ranks 4 -- python train.py
  srun muster run -- python train.py

Exit status:
  The command's own; or 125 if muster could not lease the job, 126 if the command cannot be
  run, and 127 if it was not found.";

const JOB_EXAMPLES: &str = "\
Examples:
  muster job create train-7 --ranks 64 --network 10.1.0.0/16
  muster job show train-7 --json | jq .port
  muster job list --ended
  muster job list --state stuck --user ada
  muster job roster train-7 --rank 12
  muster job timeline train-7
  muster job end train-7";

const WHY_EXAMPLES: &str = "\
Examples:
  muster why train-7
  muster why 4815162                     the launch of that Slurm job
  muster why 29500                       the standing job on that port
  muster why train-7 --json | jq .stuck";

const HOSTS_EXAMPLES: &str = "\
Examples:
  muster hosts
  muster hosts --host rack7 --json | jq '.hosts[].faults'";

const STATUS_EXAMPLES: &str = "\
Examples:
  muster status
  muster status --json | jq '.servers[] | select(.state != \"serving\")'";

const BOOTSTRAP_ID_EXAMPLES: &str = "\
Examples:
  muster bootstrap-id train-7
  muster bootstrap-id train-7 --output id.bin

Mint one id for each communicator, and give it to all its ranks. Rank 0 of rocSHMEM and MSCCL++
cannot use one as it is: see docs/protocols/bootstrap.md.";

const DRAIN_EXAMPLES: &str = "\
Examples:
  muster drain && systemctl stop musterd
  muster drain --timeout 10m             exits 8 if jobs remain; the server goes on draining
  muster drain --undo";

const UPGRADE_EXAMPLES: &str = "\
Examples:
  install musterd /usr/local/bin/ && muster upgrade
  muster upgrade --json | jq .pause_seconds";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(muster completions bash)
  muster completions fish > ~/.config/fish/completions/muster.fish";

const PROLOG_NOTES: &str = "\
It never contacts the server, and prints nothing if MUSTER_AUTO is 0. Slurm should run it through
deploy/slurm/task-prolog, which cannot fail a task: see docs/operating/slurm.md.";

const PROTOCOLS: [&str; 10] = [
    "auto",
    "pytorch",
    "pytorch-2.1",
    "pytorch-2.0",
    "pytorch-1.13",
    "paddle",
    "paddle-legacy",
    "torch-npu",
    "xgboost",
    "bootstrap",
];

/// Launch, list and diagnose jobs on a Muster server
#[derive(Parser)]
#[command(name = "muster", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub server: ServerFlags,
}

// `api` reads the variables rather than clap, so that an empty one counts as unset.
#[derive(Args, Default)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// The admin address, or a pool's with commas between; prefix https:// for TLS
    /// [env: MUSTER_SERVER] [default: 127.0.0.1:29501]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// A file that holds your token [env: MUSTER_TOKEN_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The authority that signed the server's certificate, in PEM [env: MUSTER_CA]
    #[arg(long, global = true, value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// For the operator: act as this tenant [env: MUSTER_TENANT]
    #[arg(long, global = true, value_name = "NAME", value_parser = name())]
    pub tenant: Option<String>,
    /// How long to keep trying a server that is away or full [env: MUSTER_RETRY_FOR]
    /// [default: 60s for `run` and `job create`, otherwise 0]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub retry_for: Option<Duration>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command as part of a job, with the server as its store
    #[command(after_help = RUN_EXAMPLES)]
    Run(RunArgs),
    /// Create, list, show and end jobs
    #[command(after_help = JOB_EXAMPLES)]
    Job {
        #[command(subcommand)]
        action: JobAction,
        #[command(flatten)]
        format: Format,
    },
    /// Say what a job is waiting for
    #[command(after_help = WHY_EXAMPLES)]
    Why {
        /// A live or recently ended job, by name or by its scheduler's id
        #[arg(value_parser = name())]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Rank the hosts that were late, lost or failed in recent jobs
    #[command(after_help = HOSTS_EXAMPLES)]
    Hosts {
        #[command(flatten)]
        filter: HostFilter,
        #[command(flatten)]
        format: Format,
    },
    /// Show the servers, and tenants' use against quota
    #[command(after_help = STATUS_EXAMPLES)]
    Status {
        #[command(flatten)]
        format: Format,
    },
    /// Mint an NCCL, rocSHMEM or MSCCL++ unique id whose root is a job's port
    #[command(after_help = BOOTSTRAP_ID_EXAMPLES)]
    BootstrapId(BootstrapIdArgs),
    /// For the operator: stop new jobs on a server, and wait for those that it has
    #[command(after_help = DRAIN_EXAMPLES)]
    Drain(DrainArgs),
    /// For the operator: move the server to the binary now on its disk, while jobs run
    #[command(after_help = UPGRADE_EXAMPLES)]
    Upgrade {
        /// Go ahead even if that drops TLS connections
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a shell's completion script
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
    /// For Slurm's TaskProlog: print the variables that put a task's PyTorch on Muster
    #[command(after_help = PROLOG_NOTES)]
    Prolog,
    /// Internal: how the Python package holds a job
    #[command(hide = true)]
    Hold(HoldArgs),
    /// Internal: a node's relay, with its launchers' listener as standard input
    #[command(hide = true)]
    Relay {
        #[arg(long, value_name = "JSON")]
        serve: String,
    },
}

#[derive(Subcommand)]
pub enum JobAction {
    /// Lease a port and a key space, or join the job that has this name
    Create {
        /// NAME or NAME@LAUNCH_ID, each 1 to 128 of A-Z a-z 0-9 . _ -
        #[arg(value_parser = name())]
        name: String,
        #[command(flatten)]
        options: JobOptions,
    },
    /// List live jobs
    List(ListFilter),
    /// Show a live job
    Show {
        /// The job's name, or a standing job's port
        #[arg(value_parser = name())]
        name: String,
    },
    /// Show which ranks are on which host, their states and their exit statuses
    Roster {
        /// A live or recently ended job, by name or by its scheduler's id
        #[arg(value_parser = name())]
        name: String,
        /// Only the host that has this rank
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        #[command(flatten)]
        filter: HostFilter,
    },
    /// Show how a job started, and which hosts were slow
    Timeline {
        /// A live or recently ended job, by name or by its scheduler's id
        #[arg(value_parser = name())]
        name: String,
    },
    /// Close a job's port and connections, and drop its keys
    End {
        /// A leased job
        #[arg(value_parser = name())]
        name: String,
    },
}

#[derive(Args, Default)]
pub struct ListFilter {
    /// Include recently ended jobs
    #[arg(long)]
    pub ended: bool,
    /// Only jobs in this state; `running` includes stuck ones
    #[arg(long, value_parser = ["running", "stuck", "ended", "failed", "succeeded"])]
    pub state: Option<String>,
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// Only jobs with this text in their name or their scheduler's id
    #[arg(long, value_name = "TEXT")]
    pub name: Option<String>,
    /// By name, or with the newest, the stuck or the largest first
    #[arg(long, value_name = "KEY")]
    #[arg(value_parser = ["name", "created", "stuck", "connections", "waiters", "bytes"])]
    pub sort: Option<String>,
    /// At most this many jobs
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

impl ListFilter {
    pub fn query(&self) -> [(&'static str, Option<String>); 6] {
        [
            ("ended", self.ended.then(|| "true".into())),
            ("state", self.state.clone()),
            ("user", self.user.clone()),
            ("name", self.name.clone()),
            ("sort", self.sort.clone()),
            ("limit", self.limit.map(|limit| limit.to_string())),
        ]
    }
}

#[derive(Args)]
pub struct HostFilter {
    /// Only hosts with this text in their name
    #[arg(long, value_name = "TEXT")]
    pub host: Option<String>,
    /// At most this many hosts, the worst first [default: 64]
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

impl HostFilter {
    pub fn query(&self) -> [(&'static str, Option<String>); 2] {
        [("host", self.host.clone()), ("limit", self.limit.map(|limit| limit.to_string()))]
    }
}

/// Which job a launcher joins, and how its ranks reach it.
#[derive(Args)]
pub struct JoinFlags {
    /// The job to create or join [env: MUSTER_JOB] [default: from the scheduler, or a fresh name]
    #[arg(long, value_name = "NAME", value_parser = name())]
    pub job: Option<String>,
    /// Launches with different ids never share keys [env: MUSTER_LAUNCH_ID] [default: the
    /// scheduler's]
    #[arg(long, value_name = "ID", value_parser = name())]
    pub launch_id: Option<String>,
    /// Refuse to run if the ranks cannot go through this node's relay, as they do by default
    #[arg(long)]
    pub relay: bool,
    /// Have the ranks dial the server, which is then MASTER_ADDR
    #[arg(long, conflicts_with_all = ["relay", "relay_only"])]
    pub no_relay: bool,
    #[command(flatten)]
    pub options: JobOptions,
}

#[derive(Args)]
#[command(group(ArgGroup::new("holder").required(true)))]
pub struct HoldArgs {
    #[command(flatten)]
    pub join_flags: JoinFlags,
    /// For `store()`
    #[arg(long, group = "holder")]
    pub store: bool,
    /// For torchrun's agent
    #[arg(long, group = "holder")]
    pub agent: bool,
    /// For the workers of one of its rounds
    #[arg(long, group = "holder")]
    pub round: bool,
    /// Under Slurm's prolog: for a process that is about to host or dial a stock store
    #[arg(long, group = "holder", requires_all = ["master_host", "master_port"])]
    pub in_place: bool,
    /// That process's rank. Without one it is torchrun's agent
    #[arg(long, requires = "in_place")]
    pub rank: Option<u32>,
    /// Join this attempt or fail
    #[arg(long, value_name = "ID")]
    pub attempt: Option<String>,
    /// The fewest agents that a round can have
    #[arg(long, default_value_t = 1)]
    pub nodes: u32,
    /// No other agent will come
    #[arg(long)]
    pub alone: bool,
    /// With --master-port: where stock PyTorch would meet
    #[arg(long)]
    pub master_host: Option<String>,
    #[arg(long)]
    pub master_port: Option<u16>,
    /// Stock PyTorch would listen there from this node
    #[arg(long)]
    pub hosts: bool,
    /// The same, unless another agent on this node already does
    #[arg(long)]
    pub may_host: bool,
    /// How long to wait for the node that listens there
    #[arg(long, value_parser = duration)]
    pub wait: Option<Duration>,
    #[arg(long)]
    pub no_relay_only: bool,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub join_flags: JoinFlags,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct BootstrapIdArgs {
    /// A live job
    #[arg(value_parser = name())]
    pub name: String,
    /// Print the id in base64, not hex
    #[arg(long, conflicts_with_all = ["output", "json"])]
    pub base64: bool,
    /// Write the raw 128 bytes to this file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print the id in both forms, with its address and magic
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DrainArgs {
    /// Stop waiting after this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Take new jobs again
    #[arg(long, conflicts_with = "timeout")]
    pub undo: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args, Default)]
pub struct JobOptions {
    /// How many ranks the job should have, so that `muster why` can name missing ones
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub ranks: Option<u32>,
    /// Admit this network or address too, or on a server with no tenants only these; may be
    /// repeated
    #[arg(long = "network", value_name = "CIDR")]
    pub networks: Vec<String>,
    /// Keep the job on one reactor at any size
    #[arg(long)]
    pub no_spread: bool,
    /// Accept only clients with one of the tenant's certificates
    #[arg(long, conflicts_with = "no_tls")]
    pub tls: bool,
    /// Accept clients without TLS, though the tenant has a certificate authority
    #[arg(long)]
    pub no_tls: bool,
    /// Accept only the job's own relays
    #[arg(long)]
    pub relay_only: bool,
    /// Serve only this protocol [default: auto]
    #[arg(long, value_name = "NAME", value_parser = PROTOCOLS)]
    pub protocol: Option<String>,
    /// Serve Paddle at its own server's pace, about 40 ms a request
    #[arg(long)]
    pub no_paddle_quick_ack: bool,
    /// What decides an XGBoost worker's rank [default: task]
    #[arg(long, value_name = "KEY", value_parser = ["task", "host"])]
    pub xgboost_sort_by: Option<String>,
    /// When an XGBoost worker reports an error, end the other workers' processes
    #[arg(long)]
    pub xgboost_stop_on_error: bool,
}

impl From<&JobOptions> for JobRequest {
    fn from(options: &JobOptions) -> Self {
        Self {
            ranks: options.ranks,
            spread: options.no_spread.then_some(false),
            networks: options.networks.clone(),
            tls: (options.tls || options.no_tls).then_some(options.tls),
            relay_only: options.relay_only.then_some(true),
            // The server answers with the one spelling, and answers are compared with requests.
            protocol: options.protocol.as_ref().map(|it| it.replace("pytorch-1.13", "pytorch-2.0")),
            paddle_quick_ack: options.no_paddle_quick_ack.then_some(false),
            xgboost_sort_by: options.xgboost_sort_by.clone(),
            xgboost_stop_on_error: options.xgboost_stop_on_error.then_some(true),
            ..Self::default()
        }
    }
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print the server's JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

fn name() -> NonEmptyStringValueParser {
    NonEmptyStringValueParser::new()
}

/// As in the server's settings, a bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}
