//! The server's own bugs: a panic in serving, and a reactor that dies.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::Bystander;
use crate::harness::{Client, Setup, TestServer, eventually, noise, port_of, request};

in_every_setup!(a_panic_ends_that_job_alone, a_panic_starts_a_standing_job_afresh);
on_both_drivers!(a_dead_reactor_fails_the_health_check_and_its_jobs_and_gets_no_more);

/// Makes the job's last client panic, and sees all of its clients closed.
fn panic_in(server: &TestServer, job: SocketAddr) {
    let [mut parked, mut behind, mut victim] = [job; 3].map(Client::join);
    parked.send(request().wait(&["never"])).sync();
    behind.send(request().set("large", noise(0, 8 << 20)).get("large")).number();
    victim.send(request().barrier("barrier", 2)).sync();
    server.server.reactors().panic_in_serving(victim.socket.local_addr().unwrap());
    victim.send(request().add("count", 1));
    assert_eq!([victim.read_until_closed(), parked.read_until_closed()], [b""; 2]);
    behind.read_until_closed();
    assert_eq!(server.admin.metric("muster_panics_total"), 1);
    assert_eq!(server.admin.get("/healthz").0, 200);
}

fn end_reason(server: &TestServer, name: &str) -> Value {
    let look = || server.admin.api(None).call("GET", &format!("/v1/jobs/{name}/why"), json!({}));
    eventually("the diagnosis's status", 200, || look().0);
    look().1["job"]["end_reason"].take()
}

fn a_panic_ends_that_job_alone(setup: Setup) {
    // With two reactors, the standing job has one and the others must share.
    let server = setup.start_with(|settings| settings.reactors = 2);
    let bystanders = [Bystander::join(server.address()), Bystander::lease(server.admin)];
    let gauges = ["muster_connections", "muster_waiters", "muster_keys", "muster_memory_bytes"];
    let before = gauges.map(|gauge| server.admin.metric(gauge));

    panic_in(&server, server.admin.lease("doomed", json!({})));
    assert_eq!(end_reason(&server, "doomed"), "failed");
    gauges.into_iter().zip(before).for_each(|(gauge, was)| server.admin.await_metric(gauge, was));
    assert_eq!(Client::join(server.admin.lease("doomed", json!({}))).add("count", 1), 1);
    bystanders.into_iter().for_each(Bystander::lost_nothing);
}

fn a_panic_starts_a_standing_job_afresh(setup: Setup) {
    let server = setup.start();
    let bystander = Bystander::lease(server.admin);
    let path = format!("/v1/jobs/{}", server.address().port());
    let id = || server.admin.api(None).call("GET", &path, json!({})).1["id"].take();
    let first = id();

    panic_in(&server, server.address());
    eventually("its having a new id", true, || ![&first, &Value::Null].contains(&&id()));
    assert_eq!(server.rank().send(request().num_keys()).number(), 0);
    bystander.lost_nothing();
}

fn a_dead_reactor_fails_the_health_check_and_its_jobs_and_gets_no_more(setup: Setup) {
    let server = setup.start_with(|settings| (settings.reactors, settings.spread_after) = (2, 2));
    let bystander = Bystander::join(server.address());
    let mut doomed = Client::join(server.admin.lease("doomed", json!({})));
    server.admin.await_metric("muster_reactor_connections{reactor=\"1\"}", 1);

    server.server.reactors().kill(1);
    assert_eq!(doomed.read_until_closed(), b"");
    assert_eq!(server.admin.get("/healthz"), (503, "reactor 1 has died\n".into()));
    assert_eq!(server.admin.metric("muster_reactor_up{reactor=\"1\"}"), 0);
    assert_eq!(end_reason(&server, "doomed"), "failed");

    let next = port_of(&server.admin.api(None).create("doomed", json!({})));
    let mut ranks = [next; 8].map(Client::join);
    (1..).zip(&mut ranks).for_each(|(count, rank)| assert_eq!(rank.add("count", 1), count));
    bystander.lost_nothing();
}
