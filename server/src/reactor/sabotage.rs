//! Bugs on demand, for tests in this process. Only their builds have it, and no client can ask.

use std::net::SocketAddr;

use parking_lot::Mutex;

/// Peers whose connections panic whenever their session has run.
#[derive(Default)]
pub struct Victims(Mutex<Vec<SocketAddr>>);

impl Victims {
    pub fn add(&self, peer: SocketAddr) {
        self.0.lock().push(peer);
    }

    pub fn strike(&self, peer: SocketAddr) {
        assert!(!self.0.lock().contains(&peer), "a test asked for this panic");
    }
}
