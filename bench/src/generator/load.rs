//! What a storm consists of: its jobs, and who dials what and when.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use muster_api::JobRequest;
use muster_cli::JobApi;

use super::Kill;
use super::node::LAUNCH_PHASES;
use crate::script::Script;

/// The jobs of one storm. All play the same scenario.
pub struct Load {
    pub jobs: Vec<LiveJob>,
    /// Which ranks of each job are played here.
    pub ranks: Range<u32>,
    /// If given, so many ranks share a simulated relay and its connection.
    pub ranks_per_node: Option<u32>,
    /// Whether those relays open sessions.
    pub has_sessions: bool,
    pub arrive_over: Duration,
    /// Empty to leave the choice to the kernel.
    pub sources: Vec<IpAddr>,
    pub kill: Option<Arc<Kill>>,
    pub phases_ended: AtomicU64,
}

pub struct LiveJob {
    pub store: Store,
    pub script: Script,
}

/// How a job's ranks or nodes find their store.
#[derive(Clone)]
pub enum Store {
    At(SocketAddr),
    /// Each rank dials its node's relay process.
    BehindRelays {
        addresses: Vec<SocketAddr>,
        ranks_per_node: u32,
    },
    /// Each node asks the job API.
    ToLease {
        api: Arc<JobApi>,
        name: String,
        request: JobRequest,
    },
}

/// One connection: whose it is, and when and from where it is made.
#[derive(Clone, Copy)]
pub struct Dialer {
    pub job: usize,
    /// A node's first rank, and how many it has.
    pub rank: u32,
    pub ranks: u32,
    pub arrival: Duration,
    pub source: Option<IpAddr>,
}

impl Load {
    /// All the `ranks` of one job at once, each on a connection of its own.
    pub fn direct(address: SocketAddr, script: Script, ranks: u32) -> Self {
        Self {
            jobs: vec![LiveJob { store: Store::At(address), script }],
            ranks: 0..ranks,
            ranks_per_node: None,
            has_sessions: false,
            arrive_over: Duration::ZERO,
            sources: Vec::new(),
            kill: None,
            phases_ended: AtomicU64::new(0),
        }
    }

    pub(super) fn is_launch(&self) -> bool {
        matches!(self.jobs[0].store, Store::ToLease { .. })
    }

    /// The ranks' by their numbers in the script, and then the nodes' own.
    pub(super) fn phases(&self) -> Vec<&'static str> {
        let of_nodes = if self.is_launch() { &LAUNCH_PHASES[..] } else { &[] };
        [&self.jobs[0].script.phases, of_nodes].concat()
    }

    pub(super) fn first_launch_phase(&self) -> Option<u8> {
        self.is_launch().then_some(self.jobs[0].script.phases.len() as u8)
    }

    pub(super) fn is_last_before_ready(&self, phase: u8) -> bool {
        u32::from(phase) + 1 == self.jobs[0].script.phases_to_ready
    }

    pub(super) fn address(&self, dialer: Dialer) -> Result<SocketAddr> {
        match &self.jobs[dialer.job].store {
            Store::At(address) => Ok(*address),
            Store::BehindRelays { addresses, ranks_per_node } => {
                Ok(addresses[((dialer.rank - self.ranks.start) / ranks_per_node) as usize])
            }
            Store::ToLease { name, .. } => bail!("{name} has no address until it is leased"),
        }
    }

    pub(super) fn rank_count(&self) -> usize {
        self.jobs.len() * self.ranks.len()
    }

    pub(super) fn dialer_count(&self) -> usize {
        self.jobs.len() * self.ranks.len().div_ceil(self.ranks_per_node.unwrap_or(1) as usize)
    }

    /// From one rank of a node to the next. Each node's are spread over the whole time, since ranks
    /// that came together would share their batches, and flatter the relay.
    fn arrival_gap(&self) -> Duration {
        self.arrive_over / self.ranks_per_node.unwrap_or(1).min(self.ranks.len() as u32)
    }

    /// Of a node's rank, counted from its first.
    pub(super) fn arrival(&self, dialer: Dialer, local: u32) -> Duration {
        dialer.arrival + self.arrival_gap() * local
    }

    /// Jobs alternate, so that they all start at once.
    pub(super) fn dialer(&self, index: usize) -> Dialer {
        let (jobs, per_dialer) = (self.jobs.len(), self.ranks_per_node.unwrap_or(1));
        let rank = self.ranks.start + (index / jobs) as u32 * per_dialer;
        Dialer {
            job: index % jobs,
            rank,
            ranks: per_dialer.min(self.ranks.end - rank),
            arrival: self.arrival_gap().mul_f64(index as f64 / self.dialer_count() as f64),
            source: index.checked_rem(self.sources.len()).map(|index| self.sources[index]),
        }
    }

    pub(super) fn blame(&self, dialer: Dialer) -> String {
        let job =
            if self.jobs.len() > 1 { format!(" of job {}", dialer.job) } else { String::new() };
        let node = if self.ranks_per_node.is_some() { "the node of " } else { "" };
        format!("{node}rank {}{job} failed", dialer.rank)
    }

    /// From 0 to 1, which is when all are ready.
    pub(super) fn progress(&self) -> f64 {
        let total = self.rank_count() as f64 * f64::from(self.jobs[0].script.phases_to_ready);
        (self.phases_ended.load(Relaxed) as f64 / total).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Scenario;
    use crate::script::Job;

    #[test]
    fn arrivals_are_even_and_no_node_has_its_ranks_together() {
        let arrivals = |ranks_per_node| {
            let job = Job { ranks: 4, seed: 0, is_whole: true, check_ins: None, ticks: 0 };
            let (address, script) = (([127, 0, 0, 1], 0).into(), Scenario::Boot.script(job));
            let arrive_over = Duration::from_secs(4);
            let load = &Load { ranks_per_node, arrive_over, ..Load::direct(address, script, 4) };
            let of_dialer =
                |dialer: Dialer| (0..dialer.ranks).map(move |it| load.arrival(dialer, it));
            let dialers = (0..load.dialer_count()).map(|index| load.dialer(index));
            Vec::from_iter(dialers.flat_map(of_dialer).map(|at| at.as_secs()))
        };
        assert_eq!(arrivals(None), [0, 1, 2, 3]);
        assert_eq!(arrivals(Some(2)), [0, 2, 1, 3]);
        assert_eq!(arrivals(Some(64)), [0, 1, 2, 3]);
    }
}
