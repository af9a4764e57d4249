//! What the ranks do. A scenario is one [`Script`] in a file of its own.

pub mod boot;

use anyhow::Result;
use clap::ValueEnum;
use muster_client::{AsyncClient, Options, Runtime};
use serde::Serialize;

use crate::timings::Stopwatch;

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// A job starts: ranks check in, publish an address, fetch two keys and meet at a barrier
    Boot,
}

/// One run of a scenario, shared by its ranks so that they can check each other's replies.
pub trait Script: 'static {
    /// The phases that every rank goes through, in order, by their names in the report.
    const PHASES: &[&str];

    fn ranks(&self) -> u32;

    /// Plays one rank until it is ready, and returns its connection. A wrong reply is an error.
    async fn play<R: Runtime>(&self, rank: Rank<'_>) -> Result<AsyncClient<R>>;
}

/// What the generator gives each rank.
pub struct Rank<'a> {
    pub number: u32,
    pub server: &'a str,
    pub options: &'a Options,
    pub stopwatch: Stopwatch<'a>,
}
