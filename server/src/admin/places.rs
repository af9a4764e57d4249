//! The admin address's few connections. When all are taken and another client is waiting, the one
//! that has kept us waiting longest loses its place, so slow clients cannot lock others out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::host::{DESCRIPTORS_FOR_THE_POOL, DESCRIPTORS_RESERVED};

/// These come out of the reserved descriptors. Further clients wait in the listen backlog.
const PLACES_MAX: usize = DESCRIPTORS_RESERVED as usize * 3 / 4;
/// Requests that wait for the rest of a pool, having left their places to others.
const ASIDE_MAX: usize = DESCRIPTORS_FOR_THE_POOL as usize * 4 / 5;
/// Many round trips, so that a launch's own crowd evicts nobody. It also sets how fast a backlog of
/// slow clients clears: `PLACES_MAX` of them in each such time.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Places {
    occupants: Mutex<Slab<Occupant>>,
    /// How many of them have stepped aside. It changes under their lock.
    aside: AtomicUsize,
    vacated: Notify,
}

struct Occupant {
    /// `None` while the delay is ours.
    idle_since: Option<Instant>,
    is_aside: bool,
    evicted: Arc<Notify>,
}

/// Given up on drop.
pub struct Place {
    places: Arc<Places>,
    index: usize,
    evicted: Arc<Notify>,
}

impl Places {
    pub async fn take(self: &Arc<Self>) -> Place {
        loop {
            match self.try_take() {
                Ok(place) => return place,
                Err(pause) => drop(timeout(pause, self.vacated.notified()).await),
            }
        }
    }

    /// Failing that, it evicts the idlest if its grace is over, and says when to try again.
    fn try_take(self: &Arc<Self>) -> Result<Place, Duration> {
        let (mut occupants, now) = (self.occupants.lock(), Instant::now());
        if occupants.len() - self.aside.load(Relaxed) < PLACES_MAX {
            let evicted = Arc::new(Notify::new());
            let index = occupants.insert(Occupant {
                idle_since: Some(now),
                is_aside: false,
                evicted: evicted.clone(),
            });
            return Ok(Place { places: self.clone(), index, evicted });
        }
        let idle = occupants.iter().filter(|(_, it)| !it.is_aside);
        let idle = idle.filter_map(|(_, it)| Some((it.idle_since?, &it.evicted)));
        match idle.min_by_key(|(since, _)| *since) {
            Some((since, _)) if now < since + GRACE => return Err(since + GRACE - now),
            Some((_, evicted)) => evicted.notify_one(),
            None => {}
        }
        Err(GRACE)
    }
}

impl Place {
    pub async fn evicted(&self) {
        self.evicted.notified().await;
    }

    /// Keeps the place safe during `work`, and starts the client's grace afresh after it.
    pub async fn keep_during<T>(&self, work: impl Future<Output = T>) -> T {
        self.places.occupants.lock()[self.index].idle_since = None;
        let outcome = work.await;
        self.note_progress();
        outcome
    }

    /// Lets another client in, until [`Place::step_back`]. Returns false if too many have.
    pub fn step_aside(&self) -> bool {
        let mut occupants = self.places.occupants.lock();
        let is_aside = &mut occupants[self.index].is_aside;
        if !*is_aside && self.places.aside.load(Relaxed) < ASIDE_MAX {
            *is_aside = true;
            self.places.aside.fetch_add(1, Relaxed);
            self.places.vacated.notify_one();
        }
        *is_aside
    }

    pub fn step_back(&self) {
        let mut occupants = self.places.occupants.lock();
        let was_aside = std::mem::take(&mut occupants[self.index].is_aside);
        self.places.aside.fetch_sub(was_aside.into(), Relaxed);
    }

    pub fn note_progress(&self) {
        self.places.occupants.lock()[self.index].idle_since = Some(Instant::now());
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.step_back();
        self.places.occupants.lock().remove(self.index);
        self.places.vacated.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_wait_for_the_pool_leave_their_places_up_to_a_limit() {
        let places = Arc::new(Places::default());
        let take = |_| places.try_take().unwrap();
        let mut aside: Vec<_> =
            (0..ASIDE_MAX).map(take).inspect(|it| assert!(it.step_aside())).collect();
        let mut seated: Vec<_> = (0..PLACES_MAX).map(take).collect();
        assert!(places.try_take().is_err() && !seated[0].step_aside());

        aside[0].step_back();
        seated.pop();
        assert!(places.try_take().is_err());
        aside.pop();
        assert!(seated[0].step_aside() && places.try_take().is_ok());
    }
}
