//! `bench`: brings up many ranks against a store, checks every reply, and reports how long it took.

mod arguments;
mod generator;
mod host;
mod report;
mod scenario;
mod server;
mod socket;
mod timings;

use std::io::Write;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;

use crate::arguments::Arguments;
use crate::generator::Generator;
use crate::report::Report;
use crate::server::OwnServer;

fn main() -> ExitCode {
    server::serve_if_asked()
        .unwrap_or_else(|| run(&Arguments::parse()).map(|()| ExitCode::SUCCESS))
        .unwrap_or_else(|error| {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        })
}

fn run(arguments: &Arguments) -> Result<()> {
    let deadline = Instant::now() + arguments.timeout;
    let time_left = || deadline.saturating_duration_since(Instant::now());

    host::make_room(arguments.ranks)?;
    let generator = Generator::new(arguments.io, arguments.ranks)?;
    let (address, own_server) = match &arguments.target {
        Some(target) => {
            let address = locate(target, time_left());
            (address.with_context(|| format!("cannot reach the target {target}"))?, None)
        }
        None => {
            let server = OwnServer::start(arguments.io, arguments.ranks, time_left())?;
            (server.address, Some(server))
        }
    };

    let storm = generator.run(arguments.scenario, arguments.ranks, address, time_left())?;
    let report = Report {
        scenario: arguments.scenario,
        ranks: arguments.ranks,
        target: arguments.target.clone(),
        server_io: own_server.map(|server| server.driver),
        generator_io: generator.driver(),
        ready_seconds: storm.ready_after.as_secs_f64(),
        connect_retries: storm.connect_retries,
        phases: storm.phases,
    };
    let text = if arguments.json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}").context("cannot write the report")
}

/// The first of the target's addresses that listens. Finding it once keeps look-ups out of the
/// timings, and a mistyped target from being dialled by every rank until the time-out.
fn locate(target: &str, timeout: Duration) -> Result<SocketAddr> {
    let addresses = Vec::from_iter(target.to_socket_addrs()?);
    let mut failure = std::io::Error::other("the name has no address");
    for address in &addresses {
        match TcpStream::connect_timeout(address, timeout / addresses.len() as u32) {
            Ok(_) => return Ok(*address),
            Err(error) => failure = error,
        }
    }
    Err(failure.into())
}
