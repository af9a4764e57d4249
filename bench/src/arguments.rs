//! The command line.

use std::fmt;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::scenario::Scenario;

/// Longer than any run, and short enough to add to any clock.
const TIMEOUT_MAX: Duration = Duration::from_hours(24);

/// Brings up many ranks against a rendezvous store, each on a TCP connection of its own, checks
/// every reply, and reports how long they took.
#[derive(Debug, Parser)]
#[command(name = "bench", version)]
pub struct Arguments {
    /// How many ranks to bring up
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub ranks: u32,

    /// What each rank does
    #[arg(long, value_name = "NAME", value_enum, default_value_t = Scenario::Boot)]
    pub scenario: Scenario,

    /// The store to drive, Muster or PyTorch's own; without it, bench starts a server
    #[arg(long, value_name = "HOST:PORT")]
    pub target: Option<String>,

    /// The I/O driver, for the ranks and for bench's own server
    #[arg(long, value_name = "DRIVER", value_enum, default_value_t = IoChoice::Auto)]
    pub io: IoChoice,

    /// Fail if the ranks are not all ready by then, as in 30s or 5m
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_timeout)]
    pub timeout: Duration,

    /// Print the report as one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum IoChoice {
    /// io_uring where the host allows it, and epoll elsewhere
    Auto,
    /// io_uring, or fail
    Uring,
    /// epoll
    Epoll,
}

/// What an [`IoChoice`] came to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    Uring,
    Epoll,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Uring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

/// How `value` is written on the command line.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}

fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    let longest = humantime::format_duration(TIMEOUT_MAX);
    anyhow::ensure!(
        !timeout.is_zero() && timeout <= TIMEOUT_MAX,
        "must be above 0, up to {longest}"
    );
    Ok(timeout)
}
