//! `bench`: brings up many ranks against a store, checks every reply, and reports how long it took.
//!
//! A `scenario` is written as a `script`, which does no I/O; the `generator` plays it over real
//! connections. A `trial` is one such storm against one `server`, with a `bystander` beside it. A
//! `comparison` interleaves the trials of several servers, and `report` presents the results.
//! Relays are simulated inside the `generator`, or are the real processes of `relays`.

mod arguments;
mod built_in;
mod bystander;
mod comparison;
mod driver;
mod generator;
mod host;
mod invocation;
mod latency;
mod meter;
mod relays;
mod report;
mod scenario;
mod script;
mod server;
mod slice;
mod sweep;
mod sys;
mod trial;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::arguments::Arguments;
pub use crate::host::Cpus;
use crate::invocation::Invocation;
use crate::report::Report;
pub use crate::report::merge;
pub use crate::server::Spec;
pub use crate::slice::Slice;

pub fn main() -> ExitCode {
    built_in::run_if_asked().unwrap_or_else(|| match run(Arguments::read()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    })
}

fn run(arguments: Arguments) -> Result<()> {
    let (as_json, page) = (arguments.json, arguments.html.clone());
    let unwritable = |page: &Path| format!("cannot write {}", page.display());
    if let Some(page) = &page {
        // Better to learn of a bad path now than after the runs.
        File::options().create(true).append(true).open(page).with_context(|| unwritable(page))?;
    }
    let (pool_jobs, pool_within) = (arguments.pool, arguments.pool_within);
    let mut report = match &arguments.merge[..] {
        [] => measure(&Invocation::new(arguments)?)?,
        paths => report::merge(paths)?,
    };
    if let Some(jobs) = pool_jobs {
        report.size_pools(jobs, pool_within.as_secs_f64());
    }
    let text = if as_json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    let printed = std::io::stdout().write_all(text.as_bytes()).context("cannot write the report");
    if let Some(page) = &page {
        fs::write(page, report.page()).with_context(|| unwritable(page))?;
    }
    printed
}

fn measure(invocation: &Invocation) -> Result<Report> {
    let cases = invocation.arguments.cases();
    let (mut results, mut sweeps) = (Vec::new(), Vec::new());
    if let Some(within) = invocation.arguments.sweep {
        for case in cases {
            let (outcomes, answers) = sweep::sweep(invocation, case, within)?;
            results.extend(outcomes);
            sweeps.extend(answers);
        }
    } else {
        invocation.limits.make_room(
            cases.iter().map(|&case| invocation.connections_here(case)).max().unwrap_or(0),
        )?;
        for case in cases {
            results.extend(
                comparison::compare(invocation, case, &invocation.servers)
                    .map_err(|(_, error)| error)?,
            );
        }
    }
    Ok(Report::new(invocation.describe(), results, sweeps))
}
