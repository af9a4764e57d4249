//! One thread of the generator, with a runtime of its own and a share of the ranks.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::{JoinSet, LocalSet};

use super::link::{Epoll, Link, Uring};
use super::task::{Crew, ensure_silent};
use super::timings::Timings;
use super::{Load, Seat, node};
use crate::driver::Driver;
use crate::host::ThreadTime;

/// tokio-uring submits when this many operations are queued, or when it has nothing else to do.
const SUBMISSION_ENTRIES: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Prepare,
    Play {
        start: Instant,
    },
    /// Check that every connection is silent, and close them all.
    Leave,
    GiveUp,
}

pub enum News {
    Prepared,
    /// Every rank is done, or the thread has given up. `busy` is the time that it ran or wanted to,
    /// until its ranks were ready.
    Played {
        timings: Timings,
        busy: Duration,
    },
    Left,
}

pub struct Worker {
    pub load: Arc<Load>,
    pub seats: Vec<Seat>,
    pub orders: watch::Receiver<Order>,
    pub news: mpsc::Sender<Result<News>>,
}

impl Worker {
    pub fn run(mut self, driver: Driver) {
        let outcome = match driver {
            Driver::Uring => uring_runtime(self.seats.len() as u32)
                .map(|runtime| runtime.block_on(self.work::<Uring>())),
            Driver::Epoll => (tokio::runtime::Builder::new_current_thread().enable_all().build())
                .map(|runtime| LocalSet::new().block_on(&runtime, self.work::<Epoll>())),
        };
        self.tell(
            outcome.context("cannot start a thread's runtime").flatten().map(|()| News::Left),
        );
    }

    async fn work<L: Link>(&mut self) -> Result<()> {
        self.tell(Ok(News::Prepared));
        let Order::Play { start } = self.order(|order| *order != Order::Prepare).await else {
            return Ok(());
        };
        let time_at_start = ThreadTime::now();
        let crew = Rc::new(Crew::new(
            self.load.clone(),
            self.seats.iter().map(|it| it.ranks).sum(),
            start,
        ));
        let mut tasks = JoinSet::new();
        for &seat in &self.seats {
            let crew = crew.clone();
            match self.load.ranks_per_node {
                Some(_) => {
                    tasks.spawn_local(async move { (seat, node::play::<L>(&crew, seat).await) })
                }
                None => tasks.spawn_local(async move { (seat, crew.play::<L>(seat).await) }),
            };
        }

        // As in a real job, a rank that is done keeps its connection.
        let mut links = Vec::with_capacity(self.seats.len());
        let load = self.load.clone();
        let all_done = async {
            while let Some(ended) = tasks.join_next().await {
                let (seat, link) = ended?;
                links.push((seat, link.with_context(|| load.blame(seat))?));
            }
            anyhow::Ok(())
        };
        tokio::select! {
            outcome = all_done => outcome?,
            _ = self.order(|order| *order == Order::GiveUp) => {}
        }
        let timings = crew.timings.replace(Timings::new(&[]));
        let busy = crew.time_at_ready.get().map(|time| time.busy_since(time_at_start));
        self.tell(Ok(News::Played { timings, busy: busy.unwrap_or_default() }));

        if self.order(|order| matches!(order, Order::Leave | Order::GiveUp)).await == Order::Leave {
            for (seat, link) in &links {
                ensure_silent(link).with_context(|| load.blame(*seat))?;
            }
        }
        Ok(())
    }

    async fn order(&mut self, is_wanted: impl FnMut(&Order) -> bool) -> Order {
        self.orders.wait_for(is_wanted).await.map_or(Order::GiveUp, |order| *order)
    }

    fn tell(&self, news: Result<News>) {
        // Nobody listens once another thread has failed.
        self.news.send(news).ok();
    }
}

pub fn uring_runtime(ranks: u32) -> std::io::Result<tokio_uring::Runtime> {
    let mut ring = tokio_uring::uring_builder();
    // A barrier completes an operation of every rank at once.
    ring.setup_cqsize(ranks.max(2 * SUBMISSION_ENTRIES)).setup_clamp();
    let start = |ring: &_| {
        tokio_uring::Runtime::new(
            tokio_uring::builder().entries(SUBMISSION_ENTRIES).uring_builder(ring),
        )
    };
    // Otherwise a server on this host pays for an interrupt with each reply. It needs Linux 5.19.
    start(ring.clone().setup_coop_taskrun()).or_else(|_| start(&ring))
}
