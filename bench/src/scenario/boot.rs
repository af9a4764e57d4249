//! The boot storm: what a job's ranks ask of the store between launch and their first collective.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use anyhow::{Result, ensure};
use muster_client::{AsyncClient, Runtime};

use super::{Rank, Script};

/// The size of an NCCL unique id, and about that of a gloo address.
const VALUE_BYTES: usize = 128;

pub struct Boot {
    ranks: u32,
    /// Makes this run's values differ from any other's.
    seed: u64,
    /// The replies so far from each counter. None may come twice.
    check_ins: RefCell<HashSet<i64>>,
    arrivals: RefCell<HashSet<i64>>,
    /// Whether the last rank to arrive has begun to open the barrier.
    is_opened: Cell<bool>,
}

impl Boot {
    pub fn new(ranks: u32) -> Self {
        Self {
            ranks,
            seed: fastrand::u64(..),
            check_ins: RefCell::default(),
            arrivals: RefCell::default(),
            is_opened: Cell::new(false),
        }
    }

    fn value(&self, index: u32) -> [u8; VALUE_BYTES] {
        let mut value = [0; VALUE_BYTES];
        fastrand::Rng::with_seed(self.seed ^ u64::from(index)).fill(&mut value);
        value
    }

    /// PyTorch's own barrier: count, and the last to arrive sets a key that all wait for.
    async fn barrier<R: Runtime>(&self, store: &mut AsyncClient<R>) -> Result<()> {
        let world_size = i64::from(self.ranks);
        let arrival = store.add("arrived", 1).await?;
        let is_new = self.arrivals.borrow_mut().insert(arrival);
        ensure!(is_new && (1..=world_size).contains(&arrival), "the barrier miscounted: {arrival}");
        if arrival == world_size {
            self.is_opened.set(true);
            store.set("all_arrived", "1").await?;
        }
        store.wait(&["all_arrived"]).await?;
        ensure!(self.is_opened.get(), "the barrier opened early");
        Ok(())
    }
}

impl Script for Boot {
    const PHASES: &[&str] = &["connect", "check_in", "get_id", "get_neighbor", "barrier"];

    fn ranks(&self) -> u32 {
        self.ranks
    }

    async fn play<R: Runtime>(&self, rank: Rank<'_>) -> Result<AsyncClient<R>> {
        let Rank { number, server, options, mut stopwatch } = rank;
        let mut store = AsyncClient::connect(server, options).await?;
        stopwatch.lap("connect");

        // This counter is outside the run's prefix, so it need not start at 0.
        let count = store.check_in().await?;
        let is_new = self.check_ins.borrow_mut().insert(count);
        ensure!(is_new && count > 0, "the check-in miscounted: {count}");
        stopwatch.lap("check_in");

        // A SET has no reply to time, so its cost shows in the phase that follows it.
        store.set(format!("address/{number}"), self.value(number)).await?;
        let id = self.value(self.ranks);
        if number == 0 {
            store.set("id", id).await?;
        }
        ensure!(store.get("id").await? == id, "the shared id came back wrong");
        stopwatch.lap("get_id");

        let neighbor = (number + 1) % self.ranks;
        let address = store.get(format!("address/{neighbor}")).await?;
        ensure!(address == self.value(neighbor), "the address of rank {neighbor} came back wrong");
        stopwatch.lap("get_neighbor");

        self.barrier(&mut store).await?;
        stopwatch.lap("barrier");
        Ok(store)
    }
}
