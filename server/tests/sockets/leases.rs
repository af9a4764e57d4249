//! Leased jobs through the API, from creation to the return of all that they held.

use std::collections::HashSet;
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    Client, Musterd, Setup, can_open, can_queue, crowd, eventually, json_reply, musterd, port_of,
    request,
};

in_every_setup!(
    each_attempt_has_its_own_keys_and_ending_one_frees_everything,
    a_held_job_outlives_its_hold_until_its_last_connection_closes,
);

#[test]
fn leased_jobs_can_have_an_address_that_the_standing_job_lacks() {
    let mut server = Musterd::spawn(&mut musterd(&["--job-address", "127.0.0.2"]));
    let job = server.admin().api(None).create("job", json!({}));
    let port = job["port"].as_u64().unwrap() as u16;
    assert_eq!(job["host"], "127.0.0.2");
    Client::join(([127, 0, 0, 2], port).into()).sync();
    assert_eq!(server.address().ip().to_string(), "127.0.0.1");
}

fn each_attempt_has_its_own_keys_and_ending_one_frees_everything(setup: Setup) {
    let server =
        setup.start_with(|settings| settings.stuck_after = std::time::Duration::from_nanos(1));
    let api = server.admin.api(None);
    let address = port_of(&api.create("job", json!({ "ranks": 3 })));
    let mut ranks = [0, 2].map(|rank| {
        let mut client = Client::join(address);
        client.send(request().set(format!("addr/{rank}"), [7; 5000]).wait(&["addr/1"])).sync();
        client
    });
    let mut neighbour = Client::join(port_of(&api.create("other", json!({}))));
    neighbour.send(request().set("addr/1", "")).sync();
    ranks.iter_mut().for_each(Client::sync);
    assert!(api.why("job").contains("Rank 1 is missing"));
    assert_eq!(server.admin.metric(r#"muster_job_stuck{tenant="default",job_name="job"}"#), 1);
    assert_eq!(server.admin.metric("muster_jobs_stuck"), 1);

    for name in ["job", "other"] {
        assert_eq!(api.call("DELETE", &format!("/v1/jobs/{name}"), json!({})).1["state"], "ended");
    }
    assert!(ranks.iter_mut().all(|rank| rank.read_until_closed().is_empty()));
    eventually("the port's being closed", true, || TcpStream::connect(address).is_err());
    assert!(api.why("job").contains("Rank 1 is missing"));
    assert!(!api.metrics().contains("job_name=\"job\""));
    for gauge in ["muster_connections", "muster_waiters", "muster_keys", "muster_memory_bytes"] {
        server.admin.await_metric(gauge, 0);
    }

    let again = port_of(&api.create("job", json!({})));
    assert_ne!(again, address);
    assert_eq!(Client::join(again).send(request().num_keys()).number(), 0);
}

fn a_held_job_outlives_its_hold_until_its_last_connection_closes(setup: Setup) {
    let server = setup.start();
    let api = server.admin.api(None);
    let mut rank = Client::join(port_of(&api.create("job", json!({ "hold": { "id": "h" } }))));
    assert_eq!(api.call("DELETE", "/v1/jobs/job/holds/h", json!({})).1["state"], "running");
    assert_eq!(rank.add("n", 1), 1);
    drop(rank);
    server.admin.await_metric("muster_jobs", 1);
    assert_eq!(api.get("/v1/jobs/job/why")["job"]["end_reason"], "finished");
}

#[test]
fn a_holds_route_takes_a_ttl_and_nothing_else() {
    let mut server = Musterd::spawn(&mut musterd(&[]));
    let api = server.admin().api(None);
    api.create("job", json!({}));
    let put = |body| api.call("PUT", "/v1/jobs/job/holds/h", body);
    for body in [json!({ "rank": 0 }), json!({ "id": "other" })] {
        assert_eq!(put(body).0, 400);
    }
    assert_eq!(api.get("/v1/jobs/job")["holds"], 0);
    assert_eq!(put(json!({ "ttl_seconds": 5 })).1["holds"], 1);
}

#[test]
fn a_wrong_method_has_a_code_of_its_own() {
    let mut server = Musterd::spawn(&mut musterd(&[]));
    for path in ["/v1/jobs", "/v1/drain", "/v1/upgrade", "/metrics"] {
        let (status, reply) = server.admin().api(None).call("PATCH", path, json!({}));
        assert_eq!((status, &reply["error"]["code"]), (405, &json!("method_not_allowed")));
    }
}

#[test]
fn a_path_may_be_spelt_freely_and_a_query_may_not() {
    let mut server = Musterd::spawn(&mut musterd(&[]));
    let api = server.admin().api(None);
    let job = api.create("job@7", json!({}));
    assert_eq!(api.get("/v1/%6Aobs/j%6Fb%407/")["id"], job["id"]);
    for query in ["tenent=a", "ended=yes", "id=0&id=1"] {
        let (status, reply) = api.call("DELETE", &format!("/v1/jobs/job?{query}"), json!({}));
        assert_eq!((status, &reply["error"]["code"]), (400, &json!("bad_request")), "{query}");
    }
}

#[test]
fn a_lone_server_is_not_taken_for_the_pools_that_had_its_address() {
    let mut server = Musterd::spawn(&mut musterd(&[]));
    for request in ["GET /v1/pool/ping", "PUT /v1/jobs/job"] {
        let mut peer = Client::connect(server.admin().0);
        peer.write(format!("{request} HTTP/1.1\r\nMuster-Server: 0f\r\n\r\n"));
        assert_eq!(json_reply(&mut peer).0, 421);
    }
}

#[test]
fn two_thousand_simultaneous_creates_get_one_port() {
    const CREATES: usize = 2048;
    let Some(_crowd) = crowd(CREATES + 1024).filter(|_| can_queue(CREATES)) else { return };
    let mut server = Musterd::spawn(&mut musterd(&[]));
    let api = server.admin().api(None);
    // While it is stopped they all queue up, so that it meets them at once.
    server.signal(Signal::STOP);
    let create = |rank| {
        api.begin(
            "PUT",
            "/v1/jobs/job",
            json!({ "hold": { "id": format!("h{rank}"), "rank": rank } }),
        )
    };
    let asked: Vec<_> = (0..CREATES).map(create).collect();
    server.signal(Signal::CONT);

    let answers: Vec<_> = asked.into_iter().map(|mut it| json_reply(&mut it)).collect();
    assert_eq!(answers.iter().filter(|(status, _)| *status == 201).count(), 1);
    assert_eq!(answers.iter().map(|(_, job)| port_of(job)).collect::<HashSet<_>>().len(), 1);
    assert_eq!(api.get("/v1/jobs/job")["holds"], CREATES);
}

/// `tests/soak.py` finds smaller leaks, with a few jobs at a time.
#[test]
fn a_thousand_jobs_live_at_once_and_leave_no_trace() {
    const LIVE: usize = 1000;
    /// Requests under way together, since a busy host makes each round trip slow.
    const BATCH: usize = 50;
    /// The heap grows by about 3 MiB over these, and then gives some of that back.
    const WARMING_WAVES: usize = 6;
    if !can_open(LIVE + 1024) {
        return;
    }
    let mut server = Musterd::spawn(&mut musterd(&["--port-rest", "0", "--history-max", "256"]));
    let admin = server.admin();
    let ask = |method, paths: &[String], status| {
        let begin = |path: &String| admin.api(None).begin(method, path, json!({}));
        let mut asked: Vec<_> = paths.iter().map(begin).collect();
        let (statuses, jobs): (Vec<_>, Vec<_>) = asked.iter_mut().map(json_reply).unzip();
        assert_eq!(statuses, [status; BATCH], "{jobs:?}");
        jobs
    };
    let wave = |wave: usize| {
        let paths: Vec<_> = (0..LIVE).map(|index| format!("/v1/jobs/job-{wave}-{index}")).collect();
        for batch in paths.chunks(BATCH) {
            let jobs = ask("PUT", batch, 201);
            let mut ranks: Vec<_> = jobs.iter().map(port_of).map(Client::connect).collect();
            for rank in &mut ranks {
                rank.send(request().validate().set("k", [7; 4096]).add("n", 1));
            }
            ranks.iter_mut().for_each(|rank| assert_eq!(rank.number(), 1));
            // Leaves no socket in TIME_WAIT, so that the waves do not use up the host's ports.
            ranks.into_iter().for_each(Client::reset);
        }
        assert_eq!(admin.metric("muster_jobs"), LIVE as u64 + 1);
        paths.chunks(BATCH).for_each(|batch| drop(ask("DELETE", batch, 200)));
        admin.await_metric("muster_memory_bytes", 0);
        (admin.metric("process_resident_memory_bytes"), admin.metric("process_open_fds"))
    };

    let after: Vec<_> = (0..WARMING_WAVES + 8).map(wave).collect();
    // The scrape's own connection, and the one before it, may or may not be counted.
    assert!(after[after.len() - 1].1 <= after[1].1 + 2, "{after:?}");
    // A leak grows with every wave. A job takes 8 KiB, and leaking a twentieth of that would show.
    // The size also swings by more than that, so this is the median over all pairs of waves.
    let pairs =
        (WARMING_WAVES..after.len()).flat_map(|to| (WARMING_WAVES..to).map(move |from| (from, to)));
    let for_each_wave =
        |(from, to): (usize, usize)| after[to].0.saturating_sub(after[from].0) / (to - from) as u64;
    let mut growth = Vec::from_iter(pairs.map(for_each_wave));
    growth.sort_unstable();
    assert!(growth[growth.len() / 2] < LIVE as u64 * (8 << 10) / 20, "{after:?}");
}

#[test]
fn a_reload_applies_a_good_file_and_keeps_the_old_settings_after_a_bad_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("muster.toml");
    std::fs::write(&path, "[tenants.a]\ntoken = 'old'\nnetworks = ['127.0.0.1']\njobs_max = 1\n")
        .unwrap();
    let mut server = Musterd::spawn(&mut musterd(&["--config", path.to_str().unwrap()]));
    let (old, new) = (server.admin().api(Some("old")), server.admin().api(Some("new")));
    let mut rank = Client::join(port_of(&old.create("first", json!({}))));

    std::fs::write(&path, "[tenants.a]\ntoken = 'new'\njobs_max = many\n").unwrap();
    server.signal(Signal::HUP);
    assert!(server.logged("reload failed")["error"].as_str().unwrap().contains("line 3"));
    server.admin().await_metric("muster_config_last_reload_successful", 0);
    assert_eq!(old.call("PUT", "/v1/jobs/second", json!({})).0, 429);

    std::fs::write(&path, "job_idle = '1h'\n[tenants.a]\ntoken = 'new'\njobs_max = 2\n").unwrap();
    server.signal(Signal::HUP);
    assert_eq!(server.logged("these settings change only at a restart")["keys"], "job_idle");
    assert_eq!(old.call("GET", "/v1/jobs", json!({})).0, 401);
    new.create("second", json!({}));
    assert_eq!(new.call("PUT", "/v1/jobs/third", json!({})).0, 429);
    rank.sync();
}
