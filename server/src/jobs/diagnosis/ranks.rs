//! Inferring which ranks are missing. Clients never say their rank, but they number their keys.

use serde::Serialize;

use super::family::Family;
use super::groups::{Group, may_name_a_member};
use super::ranges::Ranges;
use crate::store::{Key, Store};

#[derive(Clone, Debug, Serialize)]
pub struct Missing {
    /// The family of keys that this was read from.
    pub keys: String,
    /// The subgroup whose keys they are. `ranks` are then its members' numbers.
    pub group: Option<String>,
    #[serde(skip)]
    pub of: Option<Group>,
    pub written: usize,
    pub ranks: Ranges,
    pub count: u64,
    /// Above every number seen, and missing only if the family is the whole job's, not a group's.
    pub perhaps: Ranges,
}

pub struct Job<'a> {
    pub store: &'a Store,
    pub ranks: Option<u32>,
    pub connections: u64,
}

/// One finding for each family that a `lead` is in and that has been partly written. `wanted` is
/// every key that is or was awaited.
pub fn missing(job: &Job<'_>, leads: &[&Key], wanted: &[&Key]) -> Vec<Missing> {
    // For each lead, each family that it could be in, and the members that have been written.
    let mut candidates: Vec<Vec<_>> = leads
        .iter()
        .filter(|key| may_name_a_member(key))
        .map(|key| {
            // In a group's keys, only the last number is a member's.
            let count = if Group::of(key).is_some() { 1 } else { usize::MAX };
            Family::candidates(key).take(count).map(|it| (it, Vec::new())).collect()
        })
        .collect();
    if candidates.iter().any(|families| !families.is_empty()) {
        job.store.visit(|view| {
            for (family, written) in candidates.iter_mut().flatten().filter(|_| view.has_value()) {
                written.extend(family.member(view.name()));
            }
        });
    }

    // A family of which nothing is written may be numbered by anything, so it says nothing.
    let likeliest =
        candidates.into_iter().filter_map(|it| it.into_iter().find(|it| !it.1.is_empty()));
    let mut families: Vec<_> = likeliest.collect();
    families.sort_by_key(|(family, _)| *family);
    families.dedup_by_key(|(family, _)| *family);
    let findings =
        families.into_iter().map(|(family, written)| finding(job, family, written, wanted));
    findings.filter(|finding| finding.count > 0).collect()
}

fn finding(job: &Job<'_>, family: Family<'_>, mut written: Vec<u32>, wanted: &[&Key]) -> Missing {
    written.sort_unstable();
    written.dedup();
    let awaited = wanted.iter().filter_map(|key| family.member(key));
    let seen = awaited.chain(written.last().copied()).max().map_or(0, |highest| highest + 1);
    let of = family.group();
    let group = if let Some(Group::Sub(name)) = &of { Some(name.clone()) } else { None };
    let world = job.ranks.filter(|_| group.is_none()).unwrap_or(0).max(seen);
    // With every rank connected, the job is past its first meeting and this may be a subgroup.
    let sure_up_to = if job.connections < u64::from(world) { world } else { seen };
    let ranks = Ranges::gaps(&written, 0, sure_up_to);
    Missing {
        keys: family.show(),
        group,
        of,
        written: written.len(),
        count: ranks.count(),
        ranks,
        perhaps: Ranges::gaps(&written, sure_up_to, world),
    }
}
