//! The state that an upgrade hands over.

use fastrand::Rng;
use musterd::jobs::JobRequest;
use serde_json::json;

use super::{examples, parts};
use crate::server::{Server, TENANTS, assert_nothing_is_charged};

/// A job that has ended, and one with connections of any dialect in the midst of things.
pub fn honest_snapshot(rng: &mut Rng) -> Vec<u8> {
    let (mut server, place) = (Server::new(1), (TENANTS[0], "job"));
    let body = json!({ "ranks": 2, "hold": { "id": "node", "rank": 0 } });
    let request = JobRequest::parse(serde_json::from_value(body).unwrap()).unwrap();
    server.create(place, &request);
    if rng.bool() {
        server.end(place);
        server.create(place, &request);
    }
    for part in parts(&examples::sessions(0, rng)) {
        let socket = server.connect(place, 0);
        server.receive(socket, part);
        while server.serve(0, usize::MAX) {}
    }
    server.save().unwrap()
}

/// A snapshot is refused, or else it can be handed on again and is charged for no longer than it
/// is held.
pub fn snapshot(variant: u8, bytes: &[u8]) -> bool {
    let Some(server) = Server::restore(bytes, 1 + usize::from(variant % 3)) else { return false };
    assert!(Server::restore(&server.save().unwrap(), 2).is_some(), "it is refused the second time");
    let account = server.account();
    drop(server);
    assert_nothing_is_charged(&account);
    true
}
