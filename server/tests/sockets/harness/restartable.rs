//! The real binary at a fixed address and with a state folder, and real relays to it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use muster_relay::driver::{
    self, Attempt, JoinRequest, Joined, Link, Linked, PendingLaunchers, Redial,
};
use serde_json::Value;
use tempfile::TempDir;

use super::{Admin, Musterd, PATIENCE, Setup, port_of};

pub struct Restartable {
    pub process: Option<Musterd>,
    pub admin: Admin,
    setup: Setup,
    flags: Vec<String>,
    state: TempDir,
}

impl Restartable {
    /// It is not started yet.
    pub fn new(setup: Setup, flags: &[&str]) -> Self {
        // A loopback address of its own, so that no other test takes its ports while it is down.
        let host = Ipv4Addr::new(127, 77, fastrand::u8(..), fastrand::u8(1..255));
        let (admin, state) = (SocketAddr::from((host, 29501)), TempDir::new().unwrap());
        let own = [
            format!("--listen={host}:29500"),
            format!("--admin={admin}"),
            format!("--state-dir={}", state.path().display()),
        ];
        let flags = own.into_iter().chain(flags.iter().map(|it| it.to_string())).collect();
        Self { process: None, admin: Admin(admin), setup, flags, state }
    }

    pub fn folder(&self) -> PathBuf {
        self.state.path().join(self.admin.0.to_string())
    }

    /// Kills any earlier process first.
    pub fn start(&mut self) -> &mut Musterd {
        self.process = None;
        let mut process = Musterd::spawn(self.setup.command(&[]).args(&self.flags));
        process.admin();
        self.process.insert(process)
    }
}

struct SameAddress(SocketAddr, String);

impl Redial for SameAddress {
    fn redial(&self, _: bool, _: Duration) -> Result<Option<Link>, String> {
        Ok(Link::dial(&self.0.ip().to_string(), self.0.port(), &self.1, None, PATIENCE).ok())
    }

    fn is_in_a_pool(&self) -> bool {
        false
    }

    fn patience(&self) -> Duration {
        PATIENCE
    }
}

/// A node's relay, on a thread. `job` is the API's answer to a launcher.
pub fn relay_to(job: &Value) -> Joined {
    let credential = job["link"]["credential"].as_str().unwrap();
    let way_back = Arc::new(SameAddress(port_of(job), credential.into()));
    let start = |listener| {
        let link = way_back.redial(false, Duration::ZERO).unwrap().unwrap();
        let (job, identity, user, if_lost) = Default::default();
        let attempt = Attempt {
            job,
            full_name: String::new(),
            identity,
            user,
            if_lost,
            way_back: way_back.clone(),
        };
        let pending = PendingLaunchers::new(listener)?;
        thread::spawn(move || driver::serve(pending, link, attempt));
        Ok(())
    };
    let linked = Linked::find(fastrand::u64(..), PATIENCE, start, |line| eprintln!("{line}"));
    linked.unwrap().join(JoinRequest::default(), |_| true).unwrap()
}
