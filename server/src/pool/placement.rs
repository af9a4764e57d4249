//! Choosing the server for a new job.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::etcd::{Revision, Step};
use super::ledger::read_claim;
use super::membership::Listed;
use super::{Claim, Member, Outage, Peer};
use crate::jobs::Place;

/// What etcd said at one moment.
pub struct Prospect {
    pub claim: Option<Claim>,
    pub revision: Revision,
    /// The tenant's jobs under other names.
    pub other_jobs: u64,
    servers: Vec<Listed>,
}

/// Counts towards the server's load until it is dropped, by when the server has announced the job.
pub struct Choice<'a> {
    pub server: Peer,
    member: &'a Member,
    place: &'a Place,
}

impl Member {
    pub async fn prospect(&self, place: &Place) -> Result<Prospect, Outage> {
        let (key, tenants) = (self.keys.job(place), self.keys.jobs_of(&place.1));
        let steps = [
            Step::Get(&key),
            Step::Count(&tenants),
            Step::List(&self.keys.servers),
            Step::List(&self.keys.alive),
        ];
        let [job, jobs, servers, alive] = self.etcd()?.apply(steps).await?;
        let (claim, revision) = read_claim(&job)?;
        let other_jobs = jobs.count.saturating_sub(claim.is_some().into());
        Ok(Prospect { claim, revision, other_jobs, servers: self.note_roster(servers, alive) })
    }

    /// Leaves out the servers in `passed`.
    pub fn choose<'a>(
        &'a self,
        prospect: &Prospect,
        place: &'a Place,
        weight: u64,
        passed: &[Peer],
    ) -> Option<Choice<'a>> {
        let mut placing = self.placing.lock();
        let mut pending = HashMap::new();
        for (_, (server, weight)) in placing.iter().filter(|(other, _)| *other != place) {
            *pending.entry(server.as_str()).or_default() += weight;
        }
        let servers = prospect.servers.iter().filter(|it| !passed.contains(&it.peer));
        let server = least_loaded(servers, &pending, place)?.clone();
        placing.insert(place.clone(), (server.id.clone(), weight));
        Some(Choice { server, member: self, place })
    }
}

impl Drop for Choice<'_> {
    fn drop(&mut self) {
        self.member.placing.lock().remove(self.place);
    }
}

/// A server that takes no jobs comes last, and has the last word on whether it takes this one. Ties
/// go by a hash, so that a job's nodes agree wherever they ask, while different jobs spread.
fn least_loaded<'a>(
    servers: impl Iterator<Item = &'a Listed>,
    pending: &HashMap<&str, u64>,
    place: &Place,
) -> Option<&'a Peer> {
    let ranked = servers.filter_map(|Listed { peer, presence, .. }| {
        let (presence, mut hasher) = (presence.as_ref()?, DefaultHasher::new());
        (place, &peer.id).hash(&mut hasher);
        let load = presence.load.saturating_add(pending.get(&*peer.id).copied().unwrap_or(0));
        Some(((!presence.takes_jobs, load, hasher.finish()), peer))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, peer)| peer)
}

#[cfg(test)]
mod tests {
    use super::super::records::Presence;
    use super::*;

    fn server(id: &str, presence: Option<(u64, bool)>) -> Listed {
        let peer = Peer { id: id.into(), url: "http://node:1".parse().unwrap() };
        let presence = presence.map(|(load, takes_jobs)| Presence { load, takes_jobs });
        Listed { peer, revision: 1, presence }
    }

    #[test]
    fn jobs_on_their_way_count_and_a_draining_server_comes_last() {
        let servers = [
            server("lapsed", None),
            server("draining", Some((0, false))),
            server("light", Some((10, true))),
            server("heavy", Some((20, true))),
        ];
        let choose = |count, pending: &[(&str, u64)]| {
            let pending = pending.iter().copied().collect();
            least_loaded(servers[..count].iter(), &pending, &Place::default()).map(|it| &*it.id)
        };
        assert_eq!(choose(4, &[]), Some("light"));
        assert_eq!(choose(4, &[("light", 16)]), Some("heavy"));
        assert_eq!(choose(2, &[]), Some("draining"));
        assert_eq!(choose(1, &[]), None);
    }
}
