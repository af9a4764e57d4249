use std::time::{Duration, SystemTime};

use muster_relay::LinkError;
use muster_wire::relay::{Control, Record};

use super::{Node, World, request};
use crate::accounts::Resource;
use crate::dialect::Effect;
use crate::jobs::{Diagnosis, Reason};

fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes()[..], bytes].concat()
}

fn mentions(batch: &[u8], key: &str) -> usize {
    batch.windows(key.len()).filter(|window| *window == key.as_bytes()).count()
}

fn why(world: &World) -> String {
    let diagnosis = Diagnosis::of(&world.job, Duration::MAX, world.now, SystemTime::UNIX_EPOCH);
    diagnosis.lines.iter().map(|line| format!("{:?}: {}\n", line.basis, line.text)).collect()
}

fn start() -> (World, Node) {
    let mut world = World::new();
    let node = Node::open(&mut world, "node1");
    (world, node)
}

#[test]
fn the_link_has_the_bytes_that_the_manual_gives() {
    let (mut world, mut node) = start();
    let [a, b] = node.join_all();
    [a, b].into_iter().for_each(|rank| node.send(rank, request().wait(&["k"])));
    node.flush(&mut world);
    node.send(a, request().set("k", "v"));
    node.seal();
    node.carry_up(&mut world, usize::MAX);
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let first = "84 00000000  84 01000000  80 00000000 02000000 06 0100000000000000 0100000000000000 6b  86";
    assert_eq!(hex(&node.batches[0]), first.replace(' ', ""));
    assert_eq!(hex(&world.replies(node.link)), "03 00000000 02000000  04".replace(' ', ""));
}

#[test]
fn a_handshake_is_answered_locally_and_a_later_ping_proves_the_writes_before_it() {
    let (mut world, mut node) = start();
    let rank = node.join(0);
    node.send(rank, request().ping(*b"open").set("k", "v").ping(*b"sync"));
    assert_eq!(node.replies(rank), b"open");
    node.flush(&mut world);
    assert_eq!((node.replies(rank), world.used(Resource::Keys)), (b"sync".into(), 1));
}

#[test]
fn identical_reads_and_waits_merge_within_a_batch_and_nothing_is_cached() {
    let (mut world, mut node) = start();
    let [writer, readers @ ..] = node.join_all::<9>();
    readers.iter().for_each(|&rank| node.send(rank, request().wait(&["shared"])));
    node.flush(&mut world);
    assert_eq!((mentions(&node.batches[0], "shared"), world.used(Resource::Waits)), (1, 8));

    for value in [b"one", b"two"] {
        for (index, &rank) in readers.iter().enumerate() {
            node.send(rank, request().get("shared"));
            if index == 3 {
                node.send(writer, request().set("shared", value));
            }
        }
        node.flush(&mut world);
        assert_eq!(mentions(node.batches.last().unwrap(), "shared"), 2);
        assert!(readers.iter().all(|&rank| node.replies(rank).ends_with(&blob(value))));
    }
}

#[test]
fn a_read_is_never_merged_past_its_own_ranks_next_write() {
    let (mut world, mut node) = start();
    let [pipeliner, late_writer, reader] = node.join_all();
    node.send(pipeliner, request().get("k").set("k", "first"));
    node.send(late_writer, request().get("k"));
    node.send(late_writer, request().set("k", "second"));
    node.send(reader, request().get("k"));
    node.flush(&mut world);
    let replies = [pipeliner, late_writer, reader].map(|rank| node.replies(rank));
    assert_eq!(replies, [blob(b""), blob(b"first"), blob(b"first")]);
}

#[test]
fn a_batch_fills_while_the_last_is_out_and_its_ack_waits_for_no_parked_request() {
    let (mut world, mut node) = start();
    let [first, rest @ ..] = node.join_all::<5>();
    node.send(first, request().wait(&["never"]));
    node.seal();
    for rank in rest {
        node.send(rank, request().add("n", 1));
        node.seal();
    }
    assert_eq!(node.batches.len(), 1);
    node.flush(&mut world);
    assert_eq!((node.batches.len(), node.replies(rest[3])), (2, 4_i64.to_le_bytes().into()));
}

#[test]
fn an_item_frees_one_rank_of_a_merged_wait_and_not_one_that_is_cancelling() {
    let (mut world, mut node) = start();
    let consumers = node.join_all::<3>();
    consumers.iter().for_each(|&rank| node.send(rank, request().wait(&["q"])));
    node.flush(&mut world);

    node.send(consumers[0], request().cancel_wait());
    let producer = world.connect();
    world.send(producer, request().validate().queue_push("q", "item").bytes());
    node.flush(&mut world);
    assert_eq!(consumers.map(|rank| node.replies(rank)), [vec![1], vec![0], vec![]]);
    assert_eq!(world.used(Resource::Waits), 1);
}

#[test]
fn a_merged_wait_costs_what_one_ranks_does() {
    let cost = |ranks: u32| {
        let (mut world, mut node) = start();
        let ranks = Vec::from_iter((0..ranks).map(|rank| node.join(rank)));
        node.flush(&mut world);
        let before = (world.used(Resource::Bytes), world.steps_spent);
        ranks.iter().for_each(|&rank| node.send(rank, request().wait(&["a", "b", "c"])));
        node.flush(&mut world);
        assert_eq!(world.used(Resource::Waits), ranks.len() as u64);
        (world.used(Resource::Bytes) - before.0, world.steps_spent - before.1)
    };
    assert_eq!(cost(64), cost(1));
}

#[test]
fn a_link_cannot_park_more_clients_than_a_relay_can_have() {
    let (mut world, mut node) = start();
    node.join(0);
    node.flush(&mut world);
    for (id, clients, is_open) in [(0, 4095, true), (1, 1, true), (2, 1, false)] {
        let mut record = Vec::new();
        muster_wire::relay::Record::encode_park(id, clients, &mut record);
        world.send(node.link, &[&record[..], request().wait(&["k"]).bytes()].concat());
        assert_eq!(world[node.link].refusal.is_none(), is_open);
    }
    assert_eq!(world.used(Resource::Waits), 0);
}

#[test]
fn adds_in_a_row_get_a_total_each_and_only_those_that_overflow_are_refused() {
    let (mut world, mut node) = start();
    let ranks = node.join_all::<4>();
    for (delta, fitting) in [(-3, 4), (i64::MAX / 2, 2)] {
        ranks.iter().for_each(|&rank| node.send(rank, request().add(delta.to_string(), delta)));
        node.flush(&mut world);
        for (place, rank) in (1..).zip(ranks) {
            let total = (place <= fitting).then(|| (delta * place).to_le_bytes().to_vec());
            assert_eq!(node.ranks.connected(rank).refusal.is_none(), total.is_some());
            assert_eq!(node.replies(rank), total.unwrap_or_default());
        }
    }
}

#[test]
fn only_a_link_with_a_session_follows_its_job_in_a_drain() {
    for has_session in [false, true] {
        let mut world = World::new();
        let credential = world.job.credential();
        let mut node = Node::open_with(&mut world, "node", credential.as_bytes()).unwrap();
        has_session.then(|| node.relay.open_session(7));
        node.join(0);
        node.flush(&mut world);
        assert_eq!(world.job.has_direct_clients(), !has_session);
    }
}

#[test]
fn each_barrier_counts_and_a_cancel_takes_only_its_own_arrival_back() {
    let (mut world, mut node) = start();
    let [a, b, c] = node.join_all();
    node.send(a, request().barrier("b", 3));
    node.send(b, request().barrier("b", 3).cancel_wait());
    node.flush(&mut world);
    node.send(c, request().barrier("b", 3));
    node.flush(&mut world);
    assert_eq!([a, b, c].map(|rank| node.replies(rank)), [vec![], vec![1], vec![]]);
    node.send(b, request().barrier("b", 3));
    node.flush(&mut world);
    assert_eq!([a, b, c].map(|rank| node.replies(rank)), [[0]; 3]);
}

#[test]
fn an_exit_drops_only_that_ranks_wait_and_keeps_what_it_wrote() {
    let (mut world, mut node) = start();
    let [stays, parked, hasty] = node.join_all();
    [stays, parked].into_iter().for_each(|rank| node.send(rank, request().wait(&["k"])));
    node.flush(&mut world);
    node.send(hasty, request().set("last words", "").wait(&["k"]));
    [parked, hasty].into_iter().for_each(|rank| node.close(rank));
    node.flush(&mut world);
    assert_eq!((world.used(Resource::Waits), world.used(Resource::Keys)), (1, 1));

    let heir = node.join(3);
    node.send(heir, request().set("k", ""));
    node.flush(&mut world);
    assert_eq!([stays, heir].map(|rank| node.replies(rank)), [vec![0], vec![]]);
}

#[test]
fn a_ranks_mistake_closes_that_rank_alone_and_nothing_after_it_is_applied() {
    let (mut world, mut node) = start();
    world.limits.value_bytes_max = 4;
    let [bystander, adds, appends, arrives, garbles] = node.join_all();
    node.send(bystander, request().set("text", "abc"));
    node.send(adds, request().add("text", 1).set("after", ""));
    node.send(appends, request().append("text", "de").set("after", ""));
    node.send(arrives, request().barrier("text", 2).set("after", ""));
    node.write(garbles, &[0xff]);
    node.flush(&mut world);
    for rank in [adds, appends, arrives, garbles] {
        assert!(node.ranks.connected(rank).refusal.is_some());
        node.close(rank);
    }
    node.send(bystander, request().num_keys());
    node.flush(&mut world);
    assert_eq!(node.replies(bystander), 1_u64.to_le_bytes());
}

#[test]
fn a_quota_closes_only_the_rank_whose_request_is_answered() {
    let (mut world, mut node) = start();
    world.job.tenant.account.set_limit(Resource::Keys, Some(1));
    let [bystander, adds, appends, swaps, arrives] = node.join_all();
    node.send(bystander, request().set("k", "before"));
    node.send(adds, request().add("new", 1).set("k", "after"));
    node.send(appends, request().append("new", "v").set("k", "after"));
    node.send(swaps, request().compare_set("new", "", "v").set("k", "after"));
    node.send(arrives, request().barrier("new", 2).set("k", "after"));
    node.flush(&mut world);
    for rank in [adds, appends, swaps, arrives] {
        assert!(node.ranks.connected(rank).refusal.as_ref().unwrap().contains("keys_max = 1"));
        node.close(rank);
    }
    node.send(bystander, request().get("k"));
    node.flush(&mut world);
    assert_eq!(node.replies(bystander), blob(b"before"));
    let effects = world[node.link].effects.iter();
    assert_eq!(effects.filter(|it| matches!(it, Effect::Report(_))).count(), 4);
}

#[test]
fn a_quota_ends_the_link_and_says_why_if_the_request_has_no_answer() {
    let (mut world, mut node) = start();
    world.job.tenant.account.set_limit(Resource::Keys, Some(0));
    let rank = node.join(0);
    node.send(rank, request().set("k", "v"));
    node.seal();
    node.carry_up(&mut world, usize::MAX);
    let error = node.carry_down(&mut world, usize::MAX).unwrap_err();
    assert!(
        matches!(&error, LinkError::Refused(cause) if cause.contains("keys_max = 0")),
        "{error}"
    );
    assert_eq!((world.job.clients(), world.is_open(node.link)), (0, false));
}

#[test]
fn a_job_can_be_closed_to_all_but_holders_of_its_credential() {
    let mut world = World::with_spec(|spec| spec.options.relay_only = true);
    let (own, anothers) = (world.job.credential(), World::new().job.credential());
    for wrong in ["", &own[1..], &anothers] {
        let opened = Node::open_with(&mut world, "node1", wrong.as_bytes());
        assert!(matches!(opened, Err(LinkError::Refused(_))));
    }
    let direct = world.connect();
    world.send(direct, request().validate().set("k", "").bytes());
    assert_eq!(world[direct].refusal.as_ref().map(|it| it.reason()), Some(Reason::Credential));
    assert!(Node::open_with(&mut world, "node1", own.as_bytes()).is_ok());
}

#[test]
fn a_link_that_breaks_the_rules_is_closed_and_leaves_nothing() {
    let record = |control: Control| {
        let mut bytes = Vec::new();
        control.encode(&mut bytes);
        bytes
    };
    let park = |id, clients| {
        let mut bytes = Vec::new();
        Record::encode_park(id, clients, &mut bytes);
        [bytes, request().wait(&["k"]).take()].concat()
    };
    let (join, leave) =
        (record(Control::Join { rank: None }), record(Control::Leave { rank: None }));
    for records in [
        vec![request().get("k").take()],
        vec![leave.clone()],
        vec![join.clone(), park(0, 1), leave],
        vec![join.clone(), park(0, 2), park(0, 1)],
        vec![join.clone(), park(0, 0)],
        vec![join.clone(), park(0, 4097)],
        vec![join.clone(), request().wait(&["k"]).take()],
        vec![join.repeat(4097)],
        vec![join.clone(), record(Control::Use { ticket: 0 })],
        vec![record(Control::Pass { ticket: 0 })],
        vec![record(Control::Seen { frames: 0 })],
        vec![record(Control::Open { session: 1 }), record(Control::Seen { frames: 1 })],
        vec![join.clone(), record(Control::Open { session: 1 })],
        vec![record(Control::Resume { session: 1, frames: 0 })],
        vec![vec![0x8d]],
    ] {
        let (mut world, node) = start();
        world.send(node.link, &records.concat());
        assert!(!world.is_open(node.link));
        assert_eq!((world.used(Resource::Bytes), world.job.clients()), (0, 0));
    }
}

#[test]
fn the_diagnosis_names_hosts_and_ranks_as_fact() {
    let mut world = World::with_spec(|spec| spec.options.ranks = Some(8));
    let mut nodes = ["node1", "node2", "node\x1b3"].map(|host| Node::open(&mut world, host));
    for (index, node) in nodes.iter_mut().enumerate() {
        (0..2).for_each(|local| node.relay.expect(2 * index as u32 + local));
    }
    let ranks = [(0, 0), (0, 1), (1, 2), (2, 4), (2, 5)].map(|(node, rank)| nodes[node].join(rank));
    nodes[0].close(ranks[1]);
    nodes.iter_mut().for_each(|node| node.flush(&mut world));
    world.advance(Duration::from_secs(12));
    for line in [
        "Known: 3 connections (3 relays; 4 clients in all), for 8 ranks",
        "Known: Ranks 6-7: no word from any relay.",
        "Known: Rank 3 on node2: launched, and not connected.",
        "Known: Rank 1 on node1: disconnected 12s ago.",
    ] {
        assert!(why(&world).contains(line), "{}", why(&world));
    }
    world.close(nodes[2].link);
    assert!(
        why(&world).contains(r"Ranks 4-5 on node\x1b3: cut off with the relay"),
        "{}",
        why(&world)
    );
}

#[test]
fn many_slow_nodes_do_not_hide_a_rank_that_crashed() {
    let mut world = World::with_spec(|spec| spec.options.ranks = Some(32));
    for rank in 0..20 {
        let mut node = Node::open(&mut world, &format!("slow{rank}"));
        node.relay.expect(rank);
        node.flush(&mut world);
    }
    let mut node = Node::open(&mut world, "crashed");
    let rank = node.join(20);
    node.close(rank);
    node.flush(&mut world);
    world.advance(Duration::from_secs(12));
    let report = why(&world);
    let places = [
        "Rank 20 on crashed: disconnected 12s ago.",
        "Ranks 21-31: no word from any relay.",
        "Rank 2 on slow2: launched, and not connected.",
        "17 other ranks: launched, and not connected.",
    ]
    .map(|line| report.find(line));
    assert!(places[0].is_some() && places.is_sorted(), "{report}");
}

#[test]
fn a_second_launch_through_the_same_relay_starts_empty() {
    let (mut world, mut node) = start();
    for _ in 0..2 {
        let ranks = node.join_all::<2>();
        ranks.iter().for_each(|&rank| node.send(rank, request().startup_add()));
        node.flush(&mut world);
        assert_eq!(node.replies(ranks[1]), 2_i64.to_le_bytes());
        ranks.into_iter().for_each(|rank| node.close(rank));
        node.flush(&mut world);
    }
}

#[test]
fn an_old_client_is_renumbered_and_may_time_out_without_a_cancel() {
    let (mut world, mut node) = start();
    let old = |requests: &muster_wire::pytorch::Encoder| {
        [&[requests.bytes()[0] - 1], &requests.bytes()[1..]].concat()
    };
    let rank = node.relay.connect(None).unwrap();
    node.ranks.0.insert(rank, Default::default());
    for requests in [request().wait(&["k"]), request().set("k", "v"), request().get("k")] {
        node.write(rank, &old(requests));
        node.flush(&mut world);
    }
    assert_eq!(node.replies(rank), blob(b"v"));
}

/// What an unpinned old client gets for `pieces`, and whether it is refused: relayed, and direct.
fn old_outcomes(pieces: &[&[u8]]) -> [(Vec<u8>, bool); 2] {
    let (mut world, mut node) = start();
    let rank = node.relay.connect(None).unwrap();
    node.ranks.0.insert(rank, Default::default());
    let mut other_world = World::new();
    let twin = other_world.connect();
    for piece in pieces {
        node.write(rank, piece);
        node.flush(&mut world);
        other_world.send(twin, piece);
    }
    [
        (node.replies(rank), node.ranks.connected(rank).refusal.is_some()),
        (other_world.replies(twin), !other_world.is_open(twin)),
    ]
}

#[test]
fn an_old_clients_ambiguous_opcodes_mean_what_they_do_to_the_server_at_any_split() {
    let keyed = |opcode| [&[opcode][..], &blob(b"/a")].concat();
    let (set, get) = ([keyed(0), blob(b"1")].concat(), keyed(2));
    for (requests, replies, is_refused) in [
        (vec![set.clone(), keyed(8), blob(b"2"), get.clone()], blob(b"12"), false),
        (vec![keyed(8), blob(&[0; 256]), get.clone()], blob(&[0; 256]), false),
        (vec![set.clone(), keyed(7)], 1_u64.to_le_bytes().into(), false),
        // A delete that timed out, and a watch.
        (vec![set, keyed(8), get], vec![], true),
        (vec![keyed(7)], vec![], true),
    ] {
        let bytes = requests.concat();
        for cut in 0..bytes.len() {
            for outcome in old_outcomes(&[&bytes[..cut], &bytes[cut..]]) {
                assert_eq!(outcome, (replies.clone(), is_refused), "{requests:?} cut at {cut}");
            }
        }
    }
}
