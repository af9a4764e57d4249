//! What a diagnosis makes of the waits that relays report.

use std::time::{Duration, SystemTime};

use muster_relay::ClientId;
use muster_wire::pytorch::Encoder;
use muster_wire::relay::{
    AwaitedRound, Report, STALL_NAME_BYTES_MAX, STALLED_RANKS_MAX, STALLS_MAX, StalledAgent,
    StalledPoll, StalledWait, Stalls,
};

use super::{Node, World, request};
use crate::accounts::Resource;
use crate::jobs::{Diagnosis, longest_wait};

const BARRIER: &str = "/store_based_barrier_key:1";
const LOOK: Duration = Duration::from_secs(2);

fn headline(world: &World) -> String {
    Diagnosis::of(&world.job, Duration::MAX, world.now, SystemTime::UNIX_EPOCH).headline
}

impl Node {
    /// Some time later, as the driver does. Returns whether it found anything.
    fn look(&mut self, world: &mut World) -> bool {
        self.flush(world);
        world.advance(LOOK);
        let stalls = self.relay.look_for_stalls(world.now);
        let is_any = !stalls.is_empty();
        self.tell(world, stalls);
        is_any
    }

    fn tell(&mut self, world: &mut World, stalls: Stalls) {
        self.relay.report_stalls(stalls);
        self.flush(world);
    }

    fn repeat(&mut self, world: &mut World, id: ClientId, times: usize, request: &Encoder) {
        for _ in 0..times {
            self.send(id, request);
            self.flush(world);
        }
    }
}

fn agent(node: Option<u32>, seconds: u32) -> Stalls {
    let round = AwaitedRound { torchrun: "agents".into(), nodes: 3, node };
    Stalls { agents: vec![StalledAgent { round, seconds }], ..Stalls::default() }
}

#[test]
fn only_a_wait_that_lasts_is_reported() {
    let world = &mut World::new();
    let mut node = Node::open(world, "node\x1b1");
    let [waiter, writer] = node.join_all();
    for key in ["a", "b", "c"] {
        node.send(waiter, request().wait(&[key]));
        assert!(!node.look(world));
        node.send(writer, request().set(key, ""));
        node.flush(world);
    }
    node.send(waiter, request().wait(&["d\n"]));
    assert_eq!([node.look(world), node.look(world)], [false, true]);
    assert_eq!(headline(world), r"Rank 0 on node\x1b1 has waited 4.0s for d\n.");

    // Before the relay has said that it is over.
    node.send(writer, request().set("d\n", ""));
    node.flush(world);
    assert!(headline(world).starts_with("Healthy: 2 clients connected"));
}

#[test]
fn a_fast_poll_is_shown_and_only_pytorchs_barrier_is_a_wait() {
    for (poll, times, is_shown, is_a_wait) in [
        (request().check(&["/exception_dump"]), 10, false, false),
        (request().add("/stop", 0), 10, false, false),
        (request().add("/steps", 1), 100, false, false),
        (request().add("/done", 0).set("/progress", ""), 100, false, false),
        (request().check(&["/ready"]), 100, true, false),
        (request().add(BARRIER, 0), 10, true, true),
    ] {
        let world = &mut World::new();
        let mut node = Node::open(world, "node");
        let id = node.join(0);
        for _ in 0..3 {
            node.repeat(world, id, times, poll);
            node.look(world);
        }
        assert_eq!(longest_wait(&world.job, world.now), is_a_wait.then_some(2 * LOOK));
        assert_eq!(headline(world).contains("has polled"), is_shown);
        assert_eq!(headline(world).contains("a hang only if"), is_shown && !is_a_wait);
        assert!(!node.look(world));
        assert_eq!(longest_wait(&world.job, world.now), None);
    }
}

#[test]
fn a_barrier_that_is_polled_with_no_relay_is_a_wait_too() {
    let world = &mut World::new();
    let client = world.connect();
    world.send(client, request().validate().add(BARRIER, 1).bytes());
    for _ in 0..3 {
        (0..100).for_each(|_| world.send(client, request().add(BARRIER, 0).bytes()));
        world.advance(LOOK);
    }
    assert_eq!(longest_wait(&world.job, world.now), Some(3 * LOOK));
    let expected = format!("Clients have polled 6.0s at barrier {BARRIER}, whose count is 1.");
    assert_eq!(headline(world), expected);
    world.advance(2 * LOOK);
    assert_eq!(longest_wait(&world.job, world.now), None);
}

#[test]
fn a_round_has_the_nodes_that_say_so_for_as_long_as_they_are_linked() {
    let world = &mut World::new();
    let mut nodes = ["a", "b"].map(|host| Node::open(world, host));
    nodes[0].tell(world, agent(Some(0), 70));
    nodes[1].tell(world, agent(Some(0), 5));
    assert_eq!(
        headline(world),
        "torchrun has 2 of 3 nodes, on a and b, after 1m 10s; node rank 0 is given more than \
         once; node ranks 1-2 are missing."
    );
    world.close(nodes[0].link);
    assert_eq!(longest_wait(&world.job, world.now), Some(Duration::from_secs(5)));
    world.close(nodes[1].link);
    assert_eq!((longest_wait(&world.job, world.now), world.used(Resource::Bytes)), (None, 0));
}

#[test]
fn a_rank_that_two_nodes_have_connected_is_named() {
    let world = &mut World::with_spec(|spec| spec.options.ranks = Some(2));
    for host in ["a", "b"] {
        let mut node = Node::open(world, host);
        let id = node.join(0);
        node.send(id, request().wait(&["id"]));
        node.flush(world);
    }
    assert_eq!(
        headline(world),
        "Rank 0 was started more than once, on a and b; 2 clients have waited 0.0s for id."
    );
}

#[test]
fn a_rank_that_has_left_is_not_blamed_for_a_subgroup() {
    let world = &mut World::with_spec(|spec| spec.options.ranks = Some(3));
    let mut node = Node::open(world, "a");
    let [finished, member, _] = node.join_all();
    node.close(finished);
    let key = |member| format!("/default_pg/0//1//cpu//0/{member}");
    node.send(member, request().set(key(0), "").wait(&[key(1)]));
    assert_eq!([node.look(world), node.look(world)], [false, true]);
    assert_eq!(
        headline(world),
        "Member 1 of process group 1 has not joined it; rank 1 on a has waited 4.0s."
    );
}

#[test]
fn a_rank_that_wrote_its_key_and_left_is_not_blamed_for_anothers() {
    for (leaver, is_blamed) in [(2, false), (1, true)] {
        let world = &mut World::with_spec(|spec| spec.options.ranks = Some(3));
        let mut node = Node::open(world, "a");
        let ranks = node.join_all::<3>();
        node.send(ranks[2], request().set("result/2", ""));
        node.send(ranks[0], request().set("result/0", "").wait(&["result/1"]));
        node.close(ranks[leaver]);
        node.flush(world);
        assert_eq!(headline(world).contains("disconnected"), is_blamed, "{}", headline(world));
    }
}

#[test]
fn nodes_that_have_finished_and_wait_for_the_rest_are_not_stuck() {
    let world = &mut World::new();
    let (mut node, direct) = (Node::open(world, "a"), world.connect());
    let (agent, key) = (node.join(0), "/0/torchelastic/agent/terminal_state/last_member");
    node.send(agent, request().wait(&[key]));
    node.flush(world);
    world.send(direct, request().validate().wait(&[key]).bytes());
    world.advance(LOOK);
    assert_eq!(longest_wait(&world.job, world.now), None);
    assert_eq!(headline(world), "2 nodes finished and waited 2.0s so far for the rest.");
}

#[test]
fn a_second_init_with_another_size_is_no_disagreement() {
    let rival = "The world sizes disagree: rank 2 on a gave 4, but ranks 0-1 on a gave 3.";
    let plain = "1 client has waited 0.0s for id.";
    for (entries, expected) in
        [(&[(3, 0), (3, 1), (4, 2)][..], rival), (&[(3, 0), (3, 1), (3, 2), (2, 0)], plain)]
    {
        let world = &mut World::with_spec(|spec| spec.options.ranks = Some(3));
        let mut node = Node::open(world, "a");
        let [id, ..] = node.join_all::<3>();
        for (size, rank) in entries {
            node.send(id, request().set(format!("/muster/inits/{size}/entered/{rank}"), "1"));
        }
        node.send(id, request().wait(&["id"]));
        node.flush(world);
        assert_eq!(headline(world), expected);
    }
}

#[test]
fn the_largest_report_is_taken_and_a_larger_one_ends_the_link() {
    let ranks = vec![u32::MAX; STALLED_RANKS_MAX];
    let wait = StalledWait { id: u32::MAX, ranks: ranks.clone() };
    let key = vec![0xff; STALL_NAME_BYTES_MAX];
    let poll = StalledPoll { key, clients: u32::MAX, ranks, seconds: u32::MAX };
    let torchrun = "\0".repeat(STALL_NAME_BYTES_MAX);
    let round = AwaitedRound { torchrun, nodes: u32::MAX, node: Some(u32::MAX) };
    let mut stalls = Stalls {
        waits: vec![wait; STALLS_MAX],
        polls: vec![poll; STALLS_MAX],
        agents: vec![StalledAgent { round, seconds: u32::MAX }; STALLS_MAX],
    };
    let world = &mut World::new();
    let mut node = Node::open(world, "node");
    node.tell(world, stalls.clone());
    assert!(headline(world).starts_with("torchrun has 16 of 4294967295 nodes"));

    stalls.waits[0].ranks.push(0);
    let mut record = Vec::new();
    Report::Stalls(stalls).encode(&mut record);
    world.send(node.link, &record);
    assert!(!world.is_open(node.link));
}
