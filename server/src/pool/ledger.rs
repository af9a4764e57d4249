//! Keeping etcd's claims true to this server's jobs.
//!
//! A server creates a job only after claiming its name, and holds the name's turn from before the
//! one until after the other. So if it says, in that turn, that it has no such job, any claim that
//! was read earlier is void, and a transaction on that claim's revision may take the name. That is
//! why no name is ever given twice, and why a claim that is left behind does no harm.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinSet;

use super::etcd::{Condition, Found, Revision, Step};
use super::records::Claim;
use super::{Member, Outage};
use crate::jobs::Place;

/// Names share this many locks.
const TURNS: usize = 256;
/// At once, in the background. It leaves half of the connections to etcd for requests.
const SETTLING_MAX: usize = 8;
const SETTLING_INTERVAL: Duration = Duration::from_millis(500);
/// Finds what no failure has pointed to, such as a write that arrived long after its time-out.
const AUDIT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Ledger {
    turns: Vec<Arc<tokio::sync::Mutex<()>>>,
    hasher: ahash::RandomState,
    /// The claims that etcd is believed to have in this server's name, with their attempts' ids.
    recorded: Mutex<HashMap<Place, Option<String>>>,
    is_in_doubt: AtomicBool,
}

/// The right to create the job of this name here, and to change its claim.
pub struct Turn {
    place: Place,
    _guard: OwnedMutexGuard<()>,
}

pub enum Claimed {
    /// The tenant has this many jobs in the pool, counting this one.
    Among(u64),
    TooLate,
}

#[derive(PartialEq, Eq)]
pub enum Settled {
    Agreed,
    /// The name is another server's, so the job here has been ended.
    Superseded,
}

impl Default for Ledger {
    fn default() -> Self {
        let (hasher, recorded, is_in_doubt) = Default::default();
        Self { turns: (0..TURNS).map(|_| Arc::default()).collect(), hasher, recorded, is_in_doubt }
    }
}

impl Ledger {
    /// Has every claim read again soon.
    pub fn doubt(&self) {
        self.is_in_doubt.store(true, Relaxed);
    }
}

impl Member {
    pub async fn turn(&self, place: &Place) -> Turn {
        let lock = &self.ledger.turns[self.ledger.hasher.hash_one(place) as usize % TURNS];
        Turn { place: place.clone(), _guard: lock.clone().lock_owned().await }
    }

    pub async fn claim_on(&self, place: &Place) -> Result<(Option<Claim>, Revision), Outage> {
        let [found] = self.etcd()?.apply([Step::Get(&self.keys.job(place))]).await?;
        read_claim(&found)
    }

    /// Takes the name if its record still has `revision`. Follow it with [`Member::settle`].
    pub async fn claim(
        &self,
        Turn { place, .. }: &Turn,
        revision: Revision,
    ) -> Result<Claimed, Outage> {
        let (key, alive) = (self.keys.job(place), self.keys.alive(&self.me.id));
        let (claim, tenants) =
            (Claim { server: self.me.clone(), attempt: None }, self.keys.jobs_of(&place.1));
        let conditions = [Condition::Unchanged(&key, revision), Condition::Exists(&alive)];
        // Counted after the write, so that of any number at once, just those that fit see room.
        let steps = [Step::put(&key, &claim, 0), Step::Count(&tenants)];
        // Whatever the answer, the claim may have been written.
        self.ledger.recorded.lock().insert(place.clone(), None);
        let found = self.etcd()?.transact(&conditions, &steps).await?;
        Ok(found.map_or(Claimed::TooLate, |found| Claimed::Among(found[1].count)))
    }

    /// Makes the name's record and this server agree. What fails is tried again in the background.
    pub async fn settle(&self, Turn { place, .. }: &Turn) -> Result<Settled, Outage> {
        // The record comes first: a process that has handed its jobs over must not act on a claim
        // that its successor has made since.
        let (claim, revision) = self.claim_on(place).await?;
        let (home, at) = (self.home.clone(), place.clone());
        let job = self.at_home(move |jobs| Some(home.upgrade()?.dialable(jobs.at(&at)?))).await?;
        let is_ours = claim.as_ref().map(|claim| claim.server.id == self.me.id);

        let key = self.keys.job(place);
        let (recorded, settled) = match (job, is_ours) {
            (None, Some(true)) => {
                self.amend(&key, revision, &[Step::Delete(&key)]).await?;
                (None, Settled::Agreed)
            }
            (None, _) => (None, Settled::Agreed),
            (Some(job), Some(false)) => {
                let at = place.clone();
                self.at_home(move |jobs| jobs.end_as_lost(&at, &job.id)).await?;
                (None, Settled::Superseded)
            }
            // With no record, the job was taken for lost and not replaced, or etcd has lost its data.
            (Some(job), Some(true) | None) => {
                let id = job.id.clone();
                if !claim.is_some_and(|claim| self.is_current(&claim, &id)) {
                    let claim = Claim { server: self.me.clone(), attempt: Some(job.into()) };
                    let lost = self.keys.lost(place, &id);
                    self.amend(&key, revision, &[Step::put(&key, &claim, 0), Step::Delete(&lost)])
                        .await?;
                }
                (Some(id), Settled::Agreed)
            }
        };
        match recorded {
            Some(id) => self.ledger.recorded.lock().insert(place.clone(), Some(id)),
            None => self.ledger.recorded.lock().remove(place),
        };
        Ok(settled)
    }

    /// An upgrade may have changed the server's URL.
    fn is_current(&self, claim: &Claim, id: &str) -> bool {
        claim.server == self.me && claim.id() == Some(id)
    }

    async fn amend(&self, key: &str, revision: Revision, steps: &[Step<'_>]) -> Result<(), Outage> {
        let alive = self.keys.alive(&self.me.id);
        let conditions = [Condition::Unchanged(key, revision), Condition::Exists(&alive)];
        match self.etcd()?.transact(&conditions, steps).await? {
            Some(_) => Ok(()),
            None => Err(Outage(format!("{key} changed in etcd, or this server's lease ran out"))),
        }
    }

    pub(super) async fn keep_books(self: &Arc<Self>) {
        let mut audited = Instant::now();
        loop {
            tokio::time::sleep(SETTLING_INTERVAL).await;
            if self.etcd().is_err() || self.lease.load(Relaxed) == 0 {
                continue;
            }
            if self.ledger.is_in_doubt.swap(false, Relaxed) || audited.elapsed() >= AUDIT_INTERVAL {
                audited = Instant::now();
                self.audit().await.unwrap_or_else(|_| self.ledger.doubt());
            }
            if let Err(error) = self.announce().await.and(self.settle_differences().await) {
                tracing::debug!(%error, "etcd's records are behind for now");
            }
        }
    }

    /// Replaces belief with what etcd has. A claim that is not found stays, to be settled, since
    /// a request may have made it after the scan went by.
    async fn audit(&self) -> Result<(), Outage> {
        let entries = self.etcd()?.scan(&self.keys.jobs).await?;
        let ours = entries.iter().filter_map(|entry| {
            let claim = entry.decode::<Claim>().ok().filter(|it| it.server.id == self.me.id)?;
            let id = claim.id().filter(|id| self.is_current(&claim, id)).map(String::from);
            Some((self.keys.place_of(&entry.key)?, id))
        });
        let ours: Vec<_> = ours.collect();
        let mut recorded = self.ledger.recorded.lock();
        recorded.values_mut().for_each(|id| *id = None);
        recorded.extend(ours);
        Ok(())
    }

    async fn settle_differences(self: &Arc<Self>) -> Result<(), Outage> {
        let leased = self.at_home(|jobs| jobs.leased()).await?;
        let mut recorded = self.ledger.recorded.lock().clone();
        let is_unrecorded =
            |(place, id)| (recorded.remove(&place) != Some(Some(id))).then_some(place);
        let unrecorded: Vec<_> = leased.into_iter().filter_map(is_unrecorded).collect();
        let mut places = unrecorded.into_iter().chain(recorded.into_keys());
        let (mut settling, mut outcome) = (JoinSet::new(), Ok(()));
        loop {
            for place in places.by_ref().take(SETTLING_MAX - settling.len()) {
                let member = self.clone();
                settling.spawn(async move { member.settle(&member.turn(&place).await).await });
            }
            match settling.join_next().await {
                Some(Ok(Err(outage))) => outcome = Err(outage),
                Some(_) => {}
                None => return outcome,
            }
        }
    }
}

pub(super) fn read_claim(found: &Found) -> Result<(Option<Claim>, Revision), Outage> {
    found.entries.first().map_or(Ok((None, 0)), |entry| Ok((Some(entry.decode()?), entry.revision)))
}
