//! Getting by while etcd's records are being written again.
//!
//! An etcd that has no record of this server may have lost them all. Until the others have put
//! theirs back, a name with no claim may still be a running job's, so they must be asked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Member, Peer};

/// Enough for a server that has just reached etcd to claim its jobs again.
const REWRITING_TIME: Duration = Duration::from_secs(15);

pub struct Amnesia {
    /// The others, as they were listed before.
    servers: Vec<Peer>,
    /// When one of them was last seen to be alive and unlisted.
    since: Instant,
}

impl Member {
    /// etcd has no record of this server. Call it before the roster is replaced.
    pub(super) fn note_forgotten(&self) {
        if self.roster.lock().iter().any(|it| it.peer.id == self.me.id) {
            let servers = self.others_last_known();
            *self.amnesia.lock() = Some(Amnesia { servers, since: Instant::now() });
        }
    }

    /// Whether a running job may have no claim.
    pub fn claims_may_be_missing(&self) -> bool {
        self.amnesia.lock().is_some()
    }

    /// The servers that etcd listed before it forgot, and does not now.
    pub(super) fn unlisted(&self) -> Vec<Peer> {
        let mut servers = self.amnesia.lock().as_ref().map_or(Vec::new(), |it| it.servers.clone());
        let roster = self.roster.lock();
        servers.retain(|server| roster.iter().all(|it| it.peer.id != server.id));
        servers
    }

    /// Trusts etcd again once every server has had time to come back, or has stopped answering.
    pub(super) async fn await_unlisted(self: &Arc<Self>) {
        let is_any_alive = !self.ping(self.unlisted()).await.is_empty();
        self.amnesia.lock().take_if(|amnesia| {
            if is_any_alive {
                amnesia.since = Instant::now();
            }
            amnesia.since.elapsed() >= REWRITING_TIME
        });
    }
}
