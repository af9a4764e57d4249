//! What the larger tests need of the host. One that it cannot run is reported as not run.

use musterd::testing::{can_open, could_not_run};
use parking_lot::{Mutex, MutexGuard};

/// Like [`can_open`], and waits until no other test has that many. They all share one limit.
pub fn crowd(files: usize) -> Option<MutexGuard<'static, ()>> {
    static CROWD: Mutex<()> = Mutex::new(());
    can_open(files).then(|| CROWD.lock())
}

/// Whether a listener's backlog holds this many connections.
pub fn can_queue(connections: usize) -> bool {
    let somaxconn = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap_or_default();
    let enough = somaxconn.trim().parse().is_ok_and(|it: usize| it >= connections);
    if !enough {
        could_not_run(&format!("it needs net.core.somaxconn = {connections}"));
    }
    enough
}
