//! Everything under one key name. One shard lock covers it all, so that checking for a key and
//! parking on it are a single step.

use std::collections::VecDeque;

use super::value::Value;
use super::waiter::{Satisfied, WaitList};

#[derive(Debug)]
pub(super) struct Entry {
    pub value: Option<Value>,
    /// Rises with every write to the value.
    pub version: u64,
    /// Boxed because a settled key has none of it.
    pub traffic: Option<Box<Traffic>>,
}

#[derive(Debug, Default)]
pub(super) struct Traffic {
    pub queue: VecDeque<Value>,
    pub waiters: WaitList,
    pub barrier: Option<Box<Barrier>>,
}

/// A barrier with arrivals parked on it. They are kept apart from the key's other waiters, so that
/// a plain write cannot release them.
#[derive(Debug)]
pub(super) struct Barrier {
    pub arrivals: WaitList,
    /// As the latest arrival gave it.
    pub world_size: i64,
    /// The key's version after the first of these arrivals. An older one has been released.
    pub first_version: u64,
    /// The version at which the counter was last replaced. It no longer holds older arrivals.
    pub replaced_version: u64,
}

impl Entry {
    pub fn new(version: u64) -> Self {
        Self { value: None, version, traffic: None }
    }

    pub fn queue_len(&self) -> usize {
        self.traffic.as_ref().map_or(0, |traffic| traffic.queue.len())
    }

    /// What CHECK and WAIT ask.
    pub fn is_present(&self) -> bool {
        self.value.is_some() || self.queue_len() > 0
    }

    pub fn traffic(&mut self) -> &mut Traffic {
        self.traffic.get_or_insert_default()
    }

    pub fn barrier(&mut self) -> Option<&mut Barrier> {
        self.traffic.as_mut()?.barrier.as_deref_mut()
    }

    pub fn take_waiters(&mut self) -> Satisfied {
        self.traffic.as_mut().map(|traffic| traffic.waiters.take()).unwrap_or_default()
    }

    /// Call after a write that did not build on the number that was there.
    pub fn note_replaced(&mut self) {
        let version = self.version;
        if let Some(barrier) = self.barrier() {
            barrier.replaced_version = version;
        }
    }

    /// Frees what has emptied.
    #[inline]
    pub fn tidy(&mut self) {
        let Some(traffic) = &mut self.traffic else { return };
        traffic.barrier.take_if(|barrier| barrier.arrivals.is_empty());
        if traffic.queue.is_empty() && traffic.waiters.is_empty() && traffic.barrier.is_none() {
            self.traffic = None;
        }
    }

    pub fn is_vacant(&self) -> bool {
        self.value.is_none() && self.traffic.is_none()
    }
}
