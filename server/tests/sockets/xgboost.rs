//! XGBoost's tracker: a roster shared between reactors, the stop signal, and a run's lease.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};

use muster_wire::xgboost::{MAGIC, STOP};
use serde_json::{Value, json};

use crate::harness::{Client, Setup, TestServer, all_at_once, eventually};

in_every_setup!(
    workers_that_start_at_once_form_one_ring_run_after_run,
    a_worker_that_is_killed_while_waiting_gives_up_its_place,
    an_error_stops_the_workers_that_are_left,
    the_stop_signal_never_goes_to_the_servers_own_ports,
);

fn tracker(setup: Setup, ranks: u32) -> TestServer {
    setup.start_with(|settings| {
        let options = &mut settings.standing[0].options;
        (options.ranks, options.xgboost_stop_on_error) = (Some(ranks), true);
    })
}

pub fn greet(address: SocketAddr) -> Client {
    let mut client = Client::connect(address);
    client.write(MAGIC);
    assert_eq!(client.read(4), MAGIC);
    client
}

pub fn send(client: &mut Client, task: usize, world_size: i32, command: Value) {
    let rank = if world_size < 0 { 0 } else { task };
    let hello = json!({"rank": rank, "task_id": format!("{task:03}"), "world_size": world_size});
    for text in [hello, command].map(|it| it.to_string()) {
        client.write([&(text.len() as i32).to_le_bytes(), text.as_bytes()].concat());
    }
}

pub fn receive(client: &mut Client) -> Value {
    let length = u32::from_le_bytes(client.read(4).try_into().unwrap());
    serde_json::from_slice(&client.read(length as usize)).unwrap()
}

/// Returns the world size. The port for peers is only ever repeated, so nothing listens there.
pub fn start(client: &mut Client, task: usize, error_port: u16) -> Value {
    send(client, task, -1, json!({"cmd": 1, "error_port": error_port, "port": 40_000 + task}));
    receive(client)["world_size"].take()
}

fn tell(server: &TestServer, task: usize, command: Value) {
    let mut client = greet(server.address());
    send(&mut client, task, 1, command);
    assert_eq!(client.read_until_closed(), b"");
}

fn why(server: &TestServer) -> Value {
    let (_, body) = server.admin.get(&format!("/v1/jobs/{}/why", server.address().port()));
    serde_json::from_str(&body).unwrap()
}

/// A worker's error port.
pub struct Ear(TcpListener);

impl Ear {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    pub fn heard(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.accept().ok()?.0.read_to_end(&mut bytes).unwrap();
        Some(bytes)
    }
}

/// Forms a run whose workers have these error ports.
fn run(server: &TestServer, error_ports: &[u16]) {
    let ranks = error_ports.len();
    let mut clients: Vec<_> = (0..ranks).map(|_| greet(server.address())).collect();
    all_at_once(&mut clients, |task, client| {
        assert_eq!(start(client, task, error_ports[task]), ranks);
        let next = (task + 1) % ranks;
        let expected = json!({"host": "127.0.0.1", "port": 40_000 + next, "rank": next});
        assert_eq!(receive(client), expected);
        assert_eq!(client.read_until_closed(), b"");
    });
}

fn workers_that_start_at_once_form_one_ring_run_after_run(setup: Setup) {
    let (server, ear) = (tracker(setup, 24), Ear::new());
    for round in 0..6 {
        run(&server, &[ear.port(); 24]);
        // As real workers do, it closes without waiting for the server to.
        send(&mut greet(server.address()), 0, 24, json!({"cmd": 4, "msg": "[0]"}));
        // Every other run crashes.
        if round % 2 == 1 {
            (0..24).for_each(|task| tell(&server, task, json!({"cmd": 2})));
        }
    }
    server.admin.await_metric("muster_connections", 0);
    let why = why(&server);
    assert_eq!((&why["disconnected"], &why["job"]["bytes"]), (&json!([]), &json!(0)));
    assert_eq!(server.admin.metric("muster_parked_duration_seconds_count"), 6 * 24);
    assert_eq!(ear.heard(), None);
}

fn a_worker_that_is_killed_while_waiting_gives_up_its_place(setup: Setup) {
    let (server, ear) = (tracker(setup, 2), Ear::new());
    let mut killed = greet(server.address());
    start(&mut killed, 7, ear.port());
    assert_eq!(server.admin.metric("muster_waiters"), 1);
    assert_eq!(why(&server)["gatherings"][0]["arrived"], 1);

    killed.reset();
    server.admin.await_metric("muster_waiters", 0);
    run(&server, &[ear.port(); 2]);
}

fn an_error_stops_the_workers_that_are_left(setup: Setup) {
    let server = tracker(setup, 4);
    let ears: [Ear; 4] = std::array::from_fn(|_| Ear::new());
    run(&server, &ears.each_ref().map(Ear::port));
    tell(&server, 3, json!({"cmd": 2}));
    tell(&server, 1, json!({"cmd": 3, "code": 0, "msg": "out of memory"}));

    for ear in [&ears[0], &ears[2]] {
        eventually("what a worker heard", Some(STOP.to_vec()), || ear.heard());
    }
    server.admin.await_metric("muster_connections", 0);
    assert_eq!(ears.each_ref().map(Ear::heard), [None, None, None, None]);
    assert_eq!(why(&server)["worker_errors"][0]["message"], "out of memory");
}

fn the_stop_signal_never_goes_to_the_servers_own_ports(setup: Setup) {
    let (server, reporter, other) = (tracker(setup, 4), Ear::new(), Ear::new());
    run(&server, &[reporter.port(), server.address().port(), server.admin.0.port(), other.port()]);
    tell(&server, 0, json!({"cmd": 3, "code": 0, "msg": ""}));
    eventually("what the honest worker heard", Some(STOP.to_vec()), || other.heard());
    server.admin.await_metric(r#"muster_refusals_total{reason="dial_back"}"#, 2);
}
