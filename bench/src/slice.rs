//! One host's part in a storm that several hosts make together.
//!
//! The hosts meet on the store itself, so they need no other link and no common clock.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use muster_client::{Client, Options};
use serde::{Deserialize, Serialize};

/// The `index`th of `count`, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub index: u32,
    pub count: u32,
}

impl Slice {
    pub const WHOLE: Self = Self { index: 1, count: 1 };

    pub fn ranks(self, job_ranks: u32) -> Range<u32> {
        let edge = |index| (u64::from(job_ranks) * u64::from(index) / u64::from(self.count)) as u32;
        edge(self.index - 1)..edge(self.index)
    }
}

impl FromStr for Slice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (index, count) = text.split_once('/').unwrap_or_default();
        let slice = index.parse().ok().zip(count.parse().ok());
        let slice = slice.filter(|(index, count)| (1..=*count).contains(index));
        let (index, count) = slice.context("write it as 2/4 for the second host of four")?;
        Ok(Self { index, count })
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// Where the slices of one run find each other.
pub struct Meeting {
    store: Client,
    slice: Slice,
    /// The same for all slices.
    pub seed: u64,
}

impl Meeting {
    /// `terms` is whatever the slices must agree on.
    pub fn join(
        server: SocketAddr,
        name: &str,
        slice: Slice,
        terms: &str,
        deadline: Instant,
    ) -> Result<Self> {
        let patience =
            deadline.saturating_duration_since(Instant::now()).max(Duration::from_secs(1));
        let options = Options::new().prefix(&format!("bench/{name}")).connect_timeout(patience);
        let options = options.wait_timeout(patience).reply_timeout(patience);
        let mut store = Client::connect(&server.to_string(), &options)?;
        ensure!(
            store.add(format!("slice/{}", slice.index), 1)? == 1,
            "slice {slice} has been here before; give each host its own slice, and a new --meet name"
        );
        let terms = format!("{terms}, {} slices", slice.count);
        let agreed = store.compare_set("terms", "", format!("{} {terms}", fastrand::u64(..)))?;
        let agreed = String::from_utf8_lossy(&agreed);
        let (seed, theirs) = agreed.split_once(' ').unwrap_or_default();
        ensure!(theirs == terms, "this slice would play {terms}, but another plays {theirs}");
        Ok(Self { seed: seed.parse()?, store, slice })
    }

    /// Returns when every slice has come to `point`.
    pub fn gather_at(&mut self, point: &str) -> Result<()> {
        let gate = format!("{point}/open");
        if self.store.add(point, 1)? == i64::from(self.slice.count) {
            self.store.set(&gate, "1")?;
        }
        self.store.wait(&[gate]).with_context(|| format!("not every slice came to the {point}"))
    }

    /// Returns whether every other slice has left already.
    pub fn leave(mut self) -> Result<bool> {
        Ok(self.store.add("left", 1)? == i64::from(self.slice.count))
    }
}
