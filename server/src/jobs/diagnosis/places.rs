//! Ranks together with their hosts, and how a sentence names them.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::lines::counted;
use super::ranges::Ranges;
use super::{LISTED_MAX, RANGES_MAX, keep};

/// Hosts that a sentence names, before it only counts the rest.
const HOSTS_SHOWN_MAX: usize = 3;

/// The first few of some hosts, by name.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Hosts {
    pub hosts: Vec<String>,
    pub host_count: usize,
}

/// Some ranks, and the hosts of those among them whose host is known.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Placed {
    pub ranks: Ranges,
    pub count: u64,
    #[serde(flatten)]
    pub on: Hosts,
}

/// Where relays have said that each rank is.
#[derive(Default)]
pub struct Placements {
    pub hosts: Vec<String>,
    /// In order of rank.
    pub ranks: Vec<Placement>,
}

#[derive(Clone, Copy)]
pub struct Placement {
    pub rank: u32,
    /// An index into [`Placements::hosts`].
    pub host: u32,
    pub is_connected: bool,
}

impl Hosts {
    pub fn of<'a>(hosts: impl IntoIterator<Item = &'a str>) -> Self {
        let all = BTreeSet::from_iter(hosts);
        let hosts = all.iter().take(LISTED_MAX).map(|&host| host.into()).collect();
        Self { hosts, host_count: all.len() }
    }
}

impl Placed {
    pub fn new(mut ranks: Ranges, on: Hosts) -> Self {
        let count = ranks.count();
        keep(&mut ranks.0, RANGES_MAX);
        Self { ranks, count, on }
    }

    /// From ranks and their hosts, in any order.
    pub fn of<'a>(placed: impl IntoIterator<Item = (u32, &'a str)>) -> Self {
        let (ranks, hosts): (_, Vec<_>) = placed.into_iter().unzip();
        Self::new(Ranges::of_unsorted(ranks), Hosts::of(hosts))
    }

    /// The form of a verb that suits them.
    pub fn verb<'a>(&self, for_one: &'a str, for_several: &'a str) -> &'a str {
        if self.count == 1 { for_one } else { for_several }
    }
}

impl Placements {
    pub fn with_host(&self, placement: &Placement) -> (u32, &str) {
        (placement.rank, &self.hosts[placement.host as usize])
    }

    /// It names hosts only if it knows them for all of `ranks`.
    pub fn place(&self, ranks: Ranges) -> Placed {
        let known = self.ranks.iter().filter(|it| ranks.contains(it.rank));
        let known = Placed::of(known.map(|it| self.with_host(it)));
        if known.count == ranks.count() { known } else { Placed::new(ranks, Hosts::default()) }
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = Vec::from_iter(self.hosts.iter().take(HOSTS_SHOWN_MAX).cloned());
        let others = self.host_count - names.len();
        names.extend((others > 0).then(|| counted(others, "other host")));
        match names.split_last() {
            None => Ok(()),
            Some((only, [])) => write!(f, " on {only}"),
            Some((last, rest)) => write!(f, " on {} and {last}", rest.join(", ")),
        }
    }
}

impl fmt::Display for Placed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.verb("rank", "ranks"), self.ranks.counting(self.count), self.on)
    }
}
