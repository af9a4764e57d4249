//! A job's attendance into a snapshot and back.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use muster_api::Failure;

use super::attendance::{Attendance, Host, Leaving, Owner};
use crate::journal::HostTimes;
use crate::snapshot as saved;

impl Attendance {
    pub fn save(&self) -> saved::Attendance {
        let mut hosts = Vec::new();
        self.for_each_host(|name, host| {
            let HostTimes { came, first_rank, last_rank, left } = host.times;
            let leavings = host.leavings.iter().map(|it| (it.rank, it.status, it.was_cut_off));
            hosts.push(saved::AttendingHost {
                name: name.into(),
                times: [came, first_rank, last_rank, left],
                ranks: host.ranks_joined,
                connections: host.connections,
                leavings: leavings.collect(),
            });
        });
        let notes = self.notes.lock();
        let Owner { user, scheduler_id } = notes.owner.clone();
        saved::Attendance {
            user,
            scheduler_id,
            hosts,
            has_started: self.has_started.load(Relaxed),
            longest_wait_millis: self.longest_wait_millis.load(Relaxed),
            failovers: self.failovers.load(Relaxed),
            first_unclean: notes.first_unclean.clone().map(|it| (it.host, it.rank, it.status)),
            has_failed: notes.has_failed,
            has_succeeded: notes.has_succeeded,
            has_error: notes.has_error,
        }
    }

    /// For a new job.
    pub fn restore(&self, from: saved::Attendance) {
        for saved::AttendingHost { name, times, ranks, connections, leavings } in from.hosts {
            let ([came, first_rank, last_rank, left], mut host) = (times, Host::default());
            host.times = HostTimes { came, first_rank, last_rank, left };
            (host.ranks_joined, host.connections) = (ranks, connections);
            let leaving = |(rank, status, was_cut_off)| Leaving { rank, status, was_cut_off };
            host.leavings = leavings.into_iter().map(leaving).collect();
            self.insert(&name, host);
        }
        self.has_started.store(from.has_started, Relaxed);
        self.longest_wait_millis.store(from.longest_wait_millis, Relaxed);
        self.failovers.store(from.failovers, Relaxed);
        let mut notes = self.notes.lock();
        notes.owner = Owner { user: from.user, scheduler_id: from.scheduler_id };
        notes.first_unclean =
            from.first_unclean.map(|(host, rank, status)| Failure { host, rank, status });
        (notes.has_failed, notes.has_succeeded) = (from.has_failed, from.has_succeeded);
        notes.has_error = from.has_error;
    }

    /// For a restored job, before anything is noted.
    pub fn set_age(&self, age: Duration, now: Instant) {
        *self.origin.lock() = (now, age);
    }
}
