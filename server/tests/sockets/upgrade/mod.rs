//! Upgrading in place, always with the real binary on both sides unless the test is of a new one
//! that misbehaves.

mod dialects;
mod failures;
mod in_flight;
mod jobs;
mod refusals;
mod sample;
mod site;
mod supervision;

use std::net::SocketAddr;

use crate::harness::{Client, noise, request};

/// A stored value, a counter, and a wait that is parked throughout.
struct Witness {
    worker: Client,
    waiter: Client,
    count: i64,
}

impl Witness {
    fn join(address: SocketAddr) -> Self {
        let [mut worker, mut waiter] = [address; 2].map(Client::join);
        worker.send(request().set("kept", noise(1, 5000))).sync();
        waiter.send(request().wait(&["end"])).sync();
        Self { worker, waiter, count: 0 }
    }

    #[track_caller]
    fn is_served(&mut self) {
        self.count += 1;
        assert_eq!(self.worker.add("count", 1), self.count);
        self.waiter.sync();
    }

    #[track_caller]
    fn lost_nothing(mut self) {
        self.is_served();
        self.worker.send(request().set("end", ""));
        assert!(self.waiter.expect_release().get("kept") == noise(1, 5000));
    }
}
