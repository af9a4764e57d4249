//! What a job needs of the sessions that outlast their connections. The relay's dialect provides it.

use std::time::{Duration, Instant};

use super::launchers::ASKS_MAX;
use super::{Job, NodeRanks, Refusal};
use crate::accounts::Resource;
use crate::journal::{Entry, Recovery};
use crate::snapshot::{RelaySession, Unfit};
use crate::store::{Loader, Saver, Wakes};

/// What a link is charged at most before it has resumed, with TLS.
const LINK_BYTES: u64 = 64 << 10;

/// After a failover, how long an idle relay may take to notice that its old leader is silent.
const FOLLOWING_TIME: Duration = Duration::from_secs(40);

pub trait Sessions {
    /// Readdresses their wake-ups to their connections, and drops those of one that has none.
    fn route(&self, wakes: &mut Wakes);

    /// How many have a link.
    fn linked(&self) -> usize;

    /// How many have none.
    fn broken(&self) -> usize;

    /// Each node that has named a rank, with a session or without.
    fn for_each_node(&self, visit: &mut dyn FnMut(NodeRanks));

    /// Ends those whose relays have been away too long.
    fn end_overdue(&self, job: &Job, now: Instant) -> Wakes;

    fn save(&self, saver: &mut Saver) -> Result<Vec<RelaySession>, Unfit>;

    fn restore(&self, from: Vec<RelaySession>, job: &Job, loader: &mut Loader)
    -> Result<(), Unfit>;

    /// Call once a checkpoint has been restored.
    fn begin_replay(&self, job: &Job, now: Instant);

    /// For an entry about a session or a barrier.
    fn replay(&self, entry: Entry<'_>, job: &Job, now: Instant) -> Result<(), Refusal>;

    fn finish_replay(&self, job: &Job);
}

impl Job {
    pub fn sessions(&self) -> &dyn Sessions {
        self.states.iter().find_map(|state| state.sessions()).expect("every job has the relay's")
    }

    /// How many of a claim's asks count as the old launchers' silence. Too few to decide it, while
    /// their relays may have yet to follow the job here.
    pub fn asks_that_count(&self, asks: u32, now: Instant) -> u32 {
        match self.journal.status().last_recovery {
            Some((Recovery::Failover, at)) if now < at + FOLLOWING_TIME => asks.min(ASKS_MAX - 1),
            _ => asks,
        }
    }

    /// For a job that has just been recovered: its relays had links, so no quota refuses them one.
    pub(super) fn allow_for_links(&self) {
        self.needs_with_links().into_iter().for_each(|(resource, amount)| {
            self.account.set_allowance(resource, amount);
        });
    }

    /// Takes that back as the relays return.
    pub(super) fn lower_allowances(&self) {
        if self.account.allowance(Resource::Bytes) > 0 {
            for (resource, amount) in self.needs_with_links() {
                self.account.set_allowance(resource, amount.min(self.account.allowance(resource)));
            }
        }
    }

    fn needs_with_links(&self) -> [(Resource, u64); 2] {
        let broken = self.sessions().broken() as u64;
        [(Resource::Bytes, LINK_BYTES), (Resource::Connections, 1)].map(|(resource, each)| {
            (resource, if broken == 0 { 0 } else { self.account.used(resource) + broken * each })
        })
    }
}
