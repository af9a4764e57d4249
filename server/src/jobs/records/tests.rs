//! What is shown stays short at any size.

use super::census::{Census, HostView, Run, State};
use super::{RosterQuery, attendance, roster};

fn host(index: u32, state: State) -> HostView {
    HostView {
        name: format!("node{index}"),
        noted: attendance::Host::default(),
        state,
        status: None,
        runs: vec![Run { range: [index * 8, index * 8 + 7], state, status: None }],
        is_awaited: false,
        late_millis: 0,
    }
}

fn census(hosts: impl Iterator<Item = HostView>, ranks: u64) -> Census {
    Census { hosts: hosts.collect(), ranks, longest_wait_millis: 0, failovers: 0 }
}

fn runs(grid: &muster_api::Grid) -> Vec<(&str, u64)> {
    grid.runs.iter().map(|(state, cells)| (&**state, *cells)).collect()
}

#[test]
fn a_million_ranks_make_a_short_roster_that_leads_with_the_failed_host() {
    let state = |index| if index == 70_000 { State::Failed } else { State::Connected };
    let census = census((0..1 << 17).map(|index| host(index, state(index))), 1 << 20);
    let roster = roster::of(&census, &RosterQuery { limit: 64, ..Default::default() });
    assert_eq!((&*roster.hosts[0].host, roster.hosts_omitted), ("node70000", (1 << 17) - 64));
    assert_eq!(roster.ranks_by_state["failed"], 8);
    assert_eq!(roster.rank_grid.per_cell, 1024);
    assert_eq!(runs(&roster.rank_grid), [("connected", 546), ("failed", 1), ("connected", 477)]);
    assert_eq!(runs(&roster.host_grid), runs(&roster.rank_grid));
    assert!(serde_json::to_vec(&roster).unwrap().len() < 16 << 10);

    let query = RosterQuery { rank: Some(99), limit: 64, ..Default::default() };
    let hosts = roster::of(&census, &query).hosts;
    assert_eq!(Vec::from_iter(hosts.iter().map(|it| &*it.host)), ["node12"]);
}

#[test]
fn ranks_that_no_relay_named_are_unreported_however_many_they_are() {
    let twice = [1, 1].map(|index| host(index, State::Connected));
    let roster = roster::of(&census(twice.into_iter(), 1 << 32), &RosterQuery::default());
    let counts = ["connected", "unreported"].map(|state| roster.ranks_by_state[state]);
    assert_eq!(counts, [8, (1 << 32) - 8]);
    assert_eq!(runs(&roster.rank_grid), [("unreported", 1024)]);
}
