//! Jobs, their addresses, and the reactors that serve them.

use std::net::{Ipv6Addr, TcpListener};
use std::thread;

use crate::harness::{
    Client, Layout, REACTORS, Setup, TestServer, all_at_once, could_not_run, noise, request,
};

in_every_setup!(
    two_standing_jobs_have_separate_keys,
    a_second_launch_on_the_same_port_starts_afresh,
    a_job_is_served_over_ipv6,
    connections_go_where_the_layout_says,
    a_job_spreads_only_past_the_threshold,
    a_job_of_many_ranks_spreads_from_its_first_connections,
    a_job_that_forbids_spreading_stays_at_home,
    what_arrives_while_reactors_stand_still_is_served_afterwards,
    quiescing_and_resuming_under_load_loses_nothing,
);

fn loads(server: &TestServer) -> [u64; REACTORS] {
    let series = |reactor| format!("muster_reactor_connections{{reactor=\"{reactor}\"}}");
    std::array::from_fn(|reactor| server.admin.metric(&series(reactor)))
}

fn two_standing_jobs_have_separate_keys(setup: Setup) {
    let server = setup.start_with(|settings| settings.standing.push(settings.standing[0].clone()));
    let (mut ours, mut theirs) = (server.rank(), Client::join(server.server.job_addresses()[1]));
    ours.send(request().wait(&["k"])).sync();
    theirs.send(request().set("k", "theirs")).sync();
    ours.sync();
    server.rank().send(request().set("k", "ours"));
    assert_eq!(ours.expect_release().get("k"), b"ours");
    assert_eq!(theirs.get("k"), b"theirs");
}

fn a_second_launch_on_the_same_port_starts_afresh(setup: Setup) {
    let server = setup.start();
    for _ in 0..2 {
        let counts = server.ranks().map(|mut rank| rank.send(request().startup_add()).number());
        assert_eq!(counts, [1, 2, 3, 4]);
        server.admin.await_metric("muster_connections", 0);
    }
}

fn a_job_is_served_over_ipv6(setup: Setup) {
    let any_port = (Ipv6Addr::LOCALHOST, 0).into();
    if let Err(error) = TcpListener::bind(any_port) {
        return could_not_run(&format!("there is no IPv6 on loopback here: {error}"));
    }
    let server = setup.start_with(|settings| settings.standing[0].listen = any_port);
    let [mut writer, mut reader] = server.ranks();
    assert!(reader.socket.peer_addr().unwrap().is_ipv6());
    writer.send(request().set("k", "v"));
    assert_eq!(reader.get("k"), b"v");
}

/// The rest of the suite relies on this.
fn connections_go_where_the_layout_says(setup: Setup) {
    let server = setup.start();
    let _ranks = server.ranks::<6>();
    assert_eq!(loads(&server), if setup.layout == Layout::Spread { [2, 2, 2] } else { [6, 0, 0] });
}

fn a_job_spreads_only_past_the_threshold(setup: Setup) {
    let server = setup.start_with(|settings| settings.spread_after = 4);
    let _first = server.ranks::<4>();
    assert_eq!(loads(&server), [4, 0, 0]);
    let _rest = server.ranks::<6>();
    assert_eq!(loads(&server), [6, 2, 2]);
}

/// Its nodes' relays may be few, though they carry many ranks.
fn a_job_of_many_ranks_spreads_from_its_first_connections(setup: Setup) {
    let server = setup.start_with(|settings| {
        (settings.spread_after, settings.standing[0].options.ranks) = (64, Some(65));
    });
    let _links = server.ranks::<6>();
    assert_eq!(loads(&server), [2, 2, 2]);
}

fn a_job_that_forbids_spreading_stays_at_home(setup: Setup) {
    let server = setup.start_with(|settings| settings.standing[0].options.spread = false);
    let _ranks = server.ranks::<6>();
    assert_eq!(loads(&server), [6, 0, 0]);
}

fn what_arrives_while_reactors_stand_still_is_served_afterwards(setup: Setup) {
    let server = setup.start();
    let ([mut parked, mut slow], value) = (server.ranks(), noise(0, 8 << 20));
    parked.send(request().wait(&["k"])).sync();
    slow.send(request().set("large", &value).get("large")).number();

    let frozen = server.freeze();
    let mut newcomer = Client::connect(server.address());
    newcomer.send(request().validate().set("k", "v"));
    drop(frozen);

    parked.expect_release().sync();
    assert!(slow.read(value.len()) == value);
}

fn quiescing_and_resuming_under_load_loses_nothing(setup: Setup) {
    const RANKS: usize = 6;
    const ROUNDS: usize = 40;
    let server = setup.start();
    let value = |rank, round: usize| noise((round * RANKS + rank) as u64, 1 << (round % 20));
    let work = |rank: usize, client: &mut Client| {
        for round in 0..ROUNDS {
            let key = |rank| format!("{round}/{rank}");
            client.send(request().set(key(rank), value(rank, round)));
            let neighbour = (rank + 1) % RANKS;
            assert!(client.get(&key(neighbour)) == value(neighbour, round));
            server.rank().add("visits", 1);
            client.send(request().barrier(round.to_string(), RANKS as i64)).expect_release();
        }
        client.add("visits", 0)
    };
    thread::scope(|scope| {
        let load = scope.spawn(|| all_at_once(&mut server.ranks::<RANKS>(), work));
        for reactor in (0..REACTORS).cycle().take_while(|_| !load.is_finished()) {
            drop(server.server.reactors().quiesce(reactor).unwrap());
        }
        assert_eq!(load.join().unwrap(), [(RANKS * ROUNDS) as i64; RANKS]);
    });
}
