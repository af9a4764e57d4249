//! What a pool of servers needs to know of one server's jobs.

use super::lease::{EndReason, Kind};
use super::opening::JOB_WEIGHT;
use super::roll::Place;
use super::{Host, Registry, Summary, Target};
use crate::store::Resource;

/// What a job adds to its server's load. Its ranks count before they have connected.
pub fn weight(ranks: Option<u32>, connections: u64) -> u64 {
    JOB_WEIGHT as u64 + connections.max(ranks.map_or(0, u64::from))
}

impl<H: Host> Registry<H> {
    pub fn load(&self) -> u64 {
        let roll = self.roll.lock();
        let weights = roll.live.values().map(|lease| {
            let connections = lease.job.account.used(Resource::Connections);
            match lease.kind {
                Kind::Leased => weight(lease.job.ranks(), connections),
                Kind::Standing => connections,
            }
        });
        weights.sum()
    }

    /// Each leased job, with its id.
    pub fn leased(&self) -> Vec<(Place, String)> {
        let roll = self.roll.lock();
        let leased = roll.live.iter().filter(|(_, lease)| lease.kind == Kind::Leased);
        leased.map(|(place, lease)| (place.clone(), lease.job.id_text())).collect()
    }

    pub fn at(&self, place: &Place) -> Option<Summary> {
        self.roll.lock().live.get(place).map(|lease| lease.summary())
    }

    /// The attempts that `target` could mean: the live ones, and each tenant's last to end.
    pub fn attempts(&self, target: Target<'_>) -> Vec<Summary> {
        let roll = self.roll.lock();
        let live = roll.matching(target).into_iter().map(|place| roll.live[place].summary());
        live.chain(roll.matching_ended(target).into_iter().map(|it| it.summary.clone())).collect()
    }

    /// The name's last attempt here, if it ended to make way for another.
    pub fn replaced_at(&self, (name, tenant): &Place) -> Option<Summary> {
        self.roll.lock().history.replaced(tenant, name).cloned()
    }

    /// For an attempt whose name the pool has given to one on another server.
    pub fn end_as_lost_if_unused(&self, place: &Place, id: &str) {
        self.sit(|sitting| {
            let lease = sitting.roll.live.get(place).filter(|lease| lease.job.id_text() == id);
            if lease.is_some_and(|lease| !lease.is_in_use(sitting.now)) {
                self.strike_off(sitting, place, EndReason::Lost);
            }
        });
    }
}
