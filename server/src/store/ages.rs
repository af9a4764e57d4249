//! When each of a store's waits began, so that finding the oldest takes no walk.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// How many waits began at each time.
#[derive(Debug, Default)]
pub(super) struct Ages(Mutex<BTreeMap<Instant, u32>>);

/// One wait's place there, until it is dropped.
#[derive(Debug)]
pub(super) struct Age {
    ages: Arc<Ages>,
    since: Instant,
}

impl Ages {
    pub fn add(self: &Arc<Self>, since: Instant) -> Age {
        *self.0.lock().entry(since).or_default() += 1;
        Age { ages: self.clone(), since }
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.0.lock().keys().next().copied()
    }
}

impl Drop for Age {
    fn drop(&mut self) {
        if let Entry::Occupied(mut waits) = self.ages.0.lock().entry(self.since) {
            *waits.get_mut() -= 1;
            if *waits.get() == 0 {
                waits.remove();
            }
        }
    }
}
