//! Runs a scenario's ranks, each as a task with a connection of its own.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use muster_client::{Options, Runtime, Tokio, Uring};
use tokio::task::{JoinSet, LocalSet};

use crate::arguments::{Driver, IoChoice};
use crate::scenario::boot::Boot;
use crate::scenario::{Rank, Scenario, Script};
use crate::timings::{PhaseSummary, Timings};

/// tokio-uring submits when this many operations are queued, or when it has nothing else to do.
const SUBMISSION_ENTRIES: u32 = 256;

pub enum Generator {
    Uring(tokio_uring::Runtime),
    Epoll(tokio::runtime::Runtime),
}

/// What a run measured.
pub struct Storm {
    pub ready_after: Duration,
    pub connect_retries: u64,
    pub phases: Vec<PhaseSummary>,
}

impl Generator {
    pub fn new(io: IoChoice, ranks: u32) -> Result<Self> {
        if io != IoChoice::Epoll {
            match uring_runtime(ranks) {
                Ok(runtime) => return Ok(Self::Uring(runtime)),
                Err(refusal) if io == IoChoice::Auto => {
                    eprintln!("bench: io_uring is refused ({refusal}); the ranks use epoll");
                }
                Err(refusal) => return Err(refusal).context("io_uring is refused; try --io epoll"),
            }
        }
        Ok(Self::Epoll(tokio::runtime::Builder::new_current_thread().enable_all().build()?))
    }

    pub fn driver(&self) -> Driver {
        match self {
            Self::Uring(_) => Driver::Uring,
            Self::Epoll(_) => Driver::Epoll,
        }
    }

    /// Fails as soon as one rank does.
    pub fn run(
        &self,
        scenario: Scenario,
        ranks: u32,
        server: SocketAddr,
        timeout: Duration,
    ) -> Result<Storm> {
        let script = match scenario {
            Scenario::Boot => Boot::new(ranks),
        };
        match self {
            Self::Uring(runtime) => runtime.block_on(storm::<Uring, _>(script, server, timeout)),
            Self::Epoll(runtime) => {
                LocalSet::new().block_on(runtime, storm::<Tokio, _>(script, server, timeout))
            }
        }
    }
}

fn uring_runtime(ranks: u32) -> std::io::Result<tokio_uring::Runtime> {
    let mut ring = tokio_uring::uring_builder();
    // A barrier completes an operation of every rank at once.
    ring.setup_cqsize(ranks.max(2 * SUBMISSION_ENTRIES)).setup_clamp();
    tokio_uring::Runtime::new(
        tokio_uring::builder().entries(SUBMISSION_ENTRIES).uring_builder(&ring),
    )
}

async fn storm<R: Runtime, S: Script>(
    script: S,
    server: SocketAddr,
    timeout: Duration,
) -> Result<Storm> {
    let ranks = script.ranks();
    let sockets_opened = Arc::new(AtomicU64::new(0));
    let options = client_options(sockets_opened.clone());
    let timings = Timings::new(S::PHASES, ranks);
    let shared = Rc::new((script, server.to_string(), options, timings));

    let start = Instant::now();
    let mut tasks = JoinSet::new();
    for number in 0..ranks {
        let shared = shared.clone();
        tasks.spawn_local(async move {
            let (script, server, options, timings) = &*shared;
            let rank = Rank { number, server, options, stopwatch: timings.stopwatch(start) };
            script.play::<R>(rank).await.with_context(|| format!("rank {number} failed"))
        });
    }

    // As in a real job, a rank that is ready keeps its connection.
    let mut connections = Vec::new();
    let all_ready = async {
        while let Some(ended) = tasks.join_next().await {
            connections.push(ended??);
        }
        anyhow::Ok(start.elapsed())
    };
    let (.., timings) = &*shared;
    let ready_after = tokio::time::timeout(timeout, all_ready).await.map_err(|_| {
        anyhow!("timed out with {}; --timeout allows more time", timings.describe_unfinished())
    })??;
    let connect_retries = sockets_opened.load(Relaxed) - u64::from(ranks);
    Ok(Storm { ready_after, connect_retries, phases: timings.summarise() })
}

fn client_options(sockets_opened: Arc<AtomicU64>) -> Options {
    Options::new()
        // No run may see the keys of an earlier one.
        .prefix(&format!("bench-{:016x}", fastrand::u64(..)))
        // The run's own time-out covers all three.
        .connect_timeout(Duration::MAX)
        .wait_timeout(Duration::MAX)
        .reply_timeout(Duration::MAX)
        .socket_setup(move |socket, _| {
            sockets_opened.fetch_add(1, Relaxed);
            crate::socket::prepare(socket)
        })
}
