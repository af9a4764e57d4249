//! Every setting. Released names never change. `docs/reference/configuration.md` has each.
//!
//! A field with `#[arg(long)]` is at once a flag, a variable and a key in the file. Its doc comment
//! is its `--help`, under the last `help_heading` above it. A reload reports a changed field as
//! needing a restart, so one that a reload applies is marked `#[serde(skip)]`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use clap::{Arg, ArgAction, Args, Command, FromArgMatches, ValueEnum};
use muster_wire::Limits;
use serde::{Serialize, Serializer};
use tracing::Level;

use super::job_options::JobOptions;
use super::memory;
use super::tenants::{DEFAULT_TENANT, TenantSettings};
use super::token::Token;
use super::url::Url;
use super::values::{self, DURATION_MAX, SIZE_MAX, choice, count, duration, path, size};

/// Past any host's core count, so a larger number is a slip and would only exhaust threads.
const REACTORS_MAX: usize = 1024;
/// Keeps the lengths and counts within one request in 32 bits, with room to add to them.
const REQUEST_LIMIT_MAX: usize = 1 << 31;
/// Zero is left out, since it reads as "never" and would mean "at once".
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=DURATION_MAX;
/// The kernel counts the idle time and the probes' spacing in whole seconds, up to 32,767.
const KEEPALIVES: RangeInclusive<Duration> = Duration::from_secs(4)..=Duration::from_hours(9);
/// etcd grants no shorter lease at its default timing.
const LEASES: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_hours(1);

static MEMORY_DEFAULT: LazyLock<String> =
    LazyLock::new(|| values::show_size(memory::default_budget()));

#[derive(Clone, Debug, Args, Serialize)]
pub struct Settings {
    /// Serve a standing job here, with keys of its own. Repeat it for more jobs
    // Never empty. The file's `[[standing]]` tables are added after the `listen` addresses.
    #[arg(help_heading = "Addresses", id = "listen", long = "listen", value_name = "ADDR:PORT")]
    #[arg(default_value = "127.0.0.1:29500")]
    #[arg(value_parser = |text: &str| values::address(text).map(StandingJob::at))]
    #[serde(rename = "listen")]
    pub standing: Vec<StandingJob>,
    /// Serve /metrics, /healthz, /readyz and the job API here
    #[arg(long, value_name = "ADDR:PORT", value_parser = values::address)]
    #[arg(default_value = "127.0.0.1:29501")]
    pub admin: SocketAddr,
    /// The address of leased jobs' ports [default: the first standing job's]
    #[arg(long, value_name = "ADDR", value_parser = values::ip)]
    pub job_address: Option<IpAddr>,
    /// Ports for leased jobs
    #[arg(long, value_name = "LO-HI", default_value = "20000-27999", value_parser = values::ports)]
    pub job_ports: RangeInclusive<u16>,
    /// The host that leased jobs are told to dial
    #[arg(long, value_name = "HOST", value_parser = values::host)]
    pub advertise: Option<String>,

    /// Threads that serve ranks; one for each usable core unless given
    #[arg(help_heading = "Reactors", long, value_name = "N", default_value_t = usable_cores())]
    #[arg(value_parser = count(1..=REACTORS_MAX))]
    pub reactors: usize,
    /// The I/O driver. Where io_uring is blocked, auto uses epoll and uring fails
    #[arg(long, value_name = "auto|uring|epoll", default_value = "auto")]
    #[arg(value_parser = choice::<IoChoice>)]
    pub io: IoChoice,
    /// Check that the host can take this many ranks at once. Not a limit
    #[arg(long, value_name = "N", default_value = "1024", value_parser = count(1..=u32::MAX))]
    pub expect_ranks: u32,
    /// Spread a job over all reactors once it has more ranks or connections than this
    #[arg(long, value_name = "N", default_value = "256", value_parser = count(0..=usize::MAX))]
    pub spread_after: usize,

    #[command(flatten)]
    #[serde(flatten)]
    pub limits: RequestLimits,
    /// What all jobs together may hold; half of the host's or cgroup's memory unless given
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| size(text, 1..=SIZE_MAX))]
    #[arg(default_value = MEMORY_DEFAULT.as_str())]
    #[serde(skip)]
    pub memory_max: u64,

    /// Drop a standing job's keys after this long with no connection
    #[arg(help_heading = "Jobs")]
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration(TIMEOUTS))]
    pub standing_idle: Duration,
    /// Drop a standing job's keys when a new launch follows a finished one
    #[arg(long, default_value = "true")]
    pub standing_reset: bool,
    /// End a leased job after this long with no client, launcher or hold
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration(TIMEOUTS))]
    pub job_idle: Duration,
    /// Keep an ended job's port unused for this long, since its clients may still retry
    #[arg(long, value_name = "TIME", default_value = "10m")]
    #[arg(value_parser = duration(Duration::ZERO..=DURATION_MAX))]
    pub port_rest: Duration,
    /// Close the connections of a host that has answered nothing for this long
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = duration(KEEPALIVES))]
    pub keepalive: Duration,
    /// Report a job as stuck after it has waited this long
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = duration(TIMEOUTS))]
    pub stuck_after: Duration,
    /// Remember this many of each tenant's ended jobs, for up to a day
    #[arg(long, value_name = "N", default_value = "4096", value_parser = count(256..=65_536_usize))]
    pub history_max: usize,
    /// Allow `muster upgrade` in a container or unit that outlives this process
    #[arg(long, default_value = "false")]
    pub safe_to_exit: bool,
    /// Where a lone server keeps its jobs' journals [default: systemd's or the user's state folder]
    #[arg(long, value_name = "DIR", value_parser = path)]
    pub state_dir: Option<PathBuf>,

    /// Allow an admin address beyond loopback with no tokens
    #[arg(help_heading = "Security", long, default_value = "false")]
    pub allow_open_admin: bool,
    #[command(flatten)]
    #[serde(skip)]
    pub tls: Option<TlsFiles>,
    /// Serve HTTPS on the admin address. Needs --tls-cert
    #[arg(long, default_value = "false")]
    pub admin_tls: bool,

    #[command(flatten)]
    #[serde(flatten)]
    pub pool: PoolSettings,

    /// The form of the lines on standard error
    #[arg(help_heading = "Logs", long, value_name = "text|json", default_value = "text")]
    #[arg(value_parser = choice::<LogFormat>)]
    pub log_format: LogFormat,
    /// The least severe lines to write: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[serde(serialize_with = "level_name")]
    pub log_level: Level,

    /// Its holder sees every tenant.
    #[arg(skip)]
    #[serde(skip)]
    pub operator_token: Option<Token>,
    /// Its holder reads every tenant's metrics, and nothing else.
    #[arg(skip)]
    #[serde(skip)]
    pub metrics_token: Option<Token>,
    /// Sorted by name.
    #[arg(skip)]
    #[serde(skip)]
    pub tenants: Vec<TenantSettings>,
}

/// The codecs' [`Limits`], which cannot be flags themselves since `wire` does not depend on clap.
#[derive(Clone, Copy, Debug, Args, Serialize)]
pub struct RequestLimits {
    /// The longest key
    #[arg(help_heading = "Limits")]
    #[arg(long, value_name = "SIZE", default_value = "64KiB", value_parser = request_size)]
    pub key_bytes_max: usize,
    /// The largest value
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = request_size)]
    pub value_bytes_max: usize,
    /// The most keys in one request
    #[arg(long, value_name = "N", default_value = "1048576")]
    #[arg(value_parser = count(1..=REQUEST_LIMIT_MAX))]
    pub request_keys_max: usize,
    /// The largest request
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = request_size)]
    pub request_bytes_max: usize,
}

/// Loading the settings opens neither file.
#[derive(Clone, Debug, PartialEq, Eq, Args)]
pub struct TlsFiles {
    /// The server's certificate chain, in PEM. Needs --tls-key
    #[arg(id = "tls_cert", long = "tls-cert", value_name = "FILE", value_parser = path)]
    #[arg(required = false)]
    pub cert: PathBuf,
    /// That certificate's private key, in PEM
    #[arg(id = "tls_key", long = "tls-key", value_name = "FILE", value_parser = path)]
    #[arg(required = false)]
    pub key: PathBuf,
}

/// With no `etcd` the server stands alone, and the rest has no effect.
#[derive(Clone, Debug, Args, Serialize)]
pub struct PoolSettings {
    /// Act as one service with the other servers on this etcd. Repeat it for each member
    #[arg(help_heading = "Pool", long, value_name = "URL")]
    pub etcd: Vec<Url>,
    /// Where the pool's keys are in etcd. Another prefix is another pool
    #[arg(id = "etcd_prefix", long = "etcd-prefix", value_name = "PREFIX")]
    #[arg(default_value = "/muster", value_parser = values::key_prefix)]
    #[serde(rename = "etcd_prefix")]
    pub prefix: String,
    /// A client certificate for etcd, in PEM. Needs --etcd-key
    #[arg(long, value_name = "FILE", value_parser = path)]
    #[serde(skip)]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM
    #[arg(long, value_name = "FILE", value_parser = path)]
    #[serde(skip)]
    pub etcd_key: Option<PathBuf>,
    /// The authorities of etcd and of the other servers, in PEM; the system's unless given
    #[arg(id = "pool_ca", long = "pool-ca", value_name = "FILE", value_parser = path)]
    #[serde(skip)]
    pub ca: Option<PathBuf>,
    /// Where the pool's other servers reach this one's admin address
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_and_port)]
    pub advertise_admin: Option<(String, u16)>,
    /// A server's lease, after which the others check whether it is dead
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration(LEASES))]
    pub lost_after: Duration,
}

/// A job that exists for as long as the server runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StandingJob {
    pub listen: SocketAddr,
    /// No part of the key `listen`, so a reload compares them separately.
    #[serde(skip)]
    pub options: JobOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
pub enum IoChoice {
    /// io_uring where the host allows it, and epoll elsewhere.
    Auto,
    Uring,
    Epoll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
pub enum LogFormat {
    Text,
    Json,
}

/// Reads [`Settings`] from `--flag=value` arguments. Each flag's id is the setting's key.
pub(super) static PARSER: LazyLock<Command> = LazyLock::new(|| {
    // A switch takes a value too, so that one source can turn off what another turned on.
    let with_value = |flag: Arg| match flag.get_action() {
        ArgAction::SetTrue => flag
            .action(ArgAction::Set)
            .value_name("true|false")
            .value_parser(values::switch)
            .num_args(0..=1)
            .default_missing_value("true"),
        _ => flag,
    };
    Settings::augment_args(Command::new("musterd").no_binary_name(true)).mut_args(with_value)
});

pub(super) fn keys() -> impl Iterator<Item = &'static str> {
    PARSER.get_arguments().map(|flag| flag.get_id().as_str())
}

impl Default for Settings {
    fn default() -> Self {
        static DEFAULTS: LazyLock<Settings> = LazyLock::new(|| {
            let no_flags = PARSER.clone().get_matches_from::<_, &str>([]);
            Settings::from_arg_matches(&no_flags)
                .expect("each setting is optional or has a default")
        });
        DEFAULTS.clone()
    }
}

impl Settings {
    /// The defaults, but on loopback ports of the kernel's choosing.
    pub fn ephemeral() -> Self {
        let any_port = (Ipv4Addr::LOCALHOST, 0).into();
        Self { standing: vec![StandingJob::at(any_port)], admin: any_port, ..Self::default() }
    }

    /// The keys that differ in `new` and that a reload leaves as they are.
    pub fn restart_needed_for(&self, new: &Settings) -> Vec<&'static str> {
        let [before, after] = [self, new].map(|settings| serde_json::json!(settings));
        let mut keys: Vec<_> = keys().filter(|key| before[key] != after[key]).collect();
        if self.standing != new.standing && !keys.contains(&"listen") {
            keys.push("standing");
        }
        // A standing job decides whether it wants certificates as it opens.
        if self.standing_jobs_have_an_authority() != new.standing_jobs_have_an_authority() {
            keys.push("tenants.default.client_ca (for standing jobs)");
        }
        keys
    }

    fn standing_jobs_have_an_authority(&self) -> bool {
        self.tenants.iter().any(|it| it.name == DEFAULT_TENANT && it.client_ca.is_some())
    }

    /// The address that leased jobs' ports are bound to.
    pub fn leases_on(&self) -> IpAddr {
        let first_standing = self.standing.first().map(|job| job.listen.ip());
        self.job_address.or(first_standing).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub fn advertised_admin(&self) -> Option<Url> {
        let (host, port) = self.pool.advertise_admin.clone()?;
        Some(Url { is_tls: self.admin_tls, host, port })
    }

    pub fn has_tokens(&self) -> bool {
        self.operator_token.is_some() || !self.tenants.is_empty()
    }
}

impl StandingJob {
    pub(super) fn at(listen: SocketAddr) -> Self {
        Self { listen, options: JobOptions::default() }
    }
}

impl From<RequestLimits> for Limits {
    fn from(limits: RequestLimits) -> Self {
        let RequestLimits { key_bytes_max, value_bytes_max, request_keys_max, request_bytes_max } =
            limits;
        Self { key_bytes_max, value_bytes_max, request_keys_max, request_bytes_max }
    }
}

/// Honours both the affinity mask and the cgroup's CPU quota.
fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(REACTORS_MAX)
}

fn request_size(text: &str) -> Result<usize, String> {
    size(text, 1..=REQUEST_LIMIT_MAX as u64).map(|bytes| bytes as usize)
}

fn level_name<S: Serializer>(level: &Level, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(level)
}
