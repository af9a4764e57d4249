//! Several servers as one service. `docs/internals/pool.md` describes how.
//!
//! etcd knows which servers there are, and which of them has each job's name. A relayed job also has a
//! standby, which keeps its journal and can take over. All of this runs on the admin thread.

mod claims;
mod directory;
pub mod etcd;
mod etcd_recovery;
pub mod failover;
mod http;
mod liveness;
mod membership;
mod name_conflict;
mod peers;
mod placement;
mod predecessor;
mod reaper;
pub mod records;
mod replication;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use claims::{Claimed, NameLock, Settled};
pub use peers::{
    ATTEMPTS_PATH, CLAIM_HEADER, LAUNCH_PATH, NAME_USE_PATH, PING_PATH, SERVER_HEADER,
};
pub use records::{Attempt, Claim, Lost, Peer};
pub use replication::{LEADER_HEADER, STREAM_PATH, STREAM_PROTOCOL, Unpaired};

use crate::jobs::{JobError, JobKey};
use crate::server::{Jobs, ServerState, admin_url};
use crate::settings::Url;
use crate::snapshot;
use claims::Claims;
use directory::Directory;
use etcd::Etcd;
use etcd_recovery::EtcdRecovery;
use http::HttpClient;
use membership::{Announcement, ListedServer};
use records::Keys;
use replication::Replication;

/// Something is out of reach. It is nobody's mistake, and may pass.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Outage(String);

impl Outage {
    pub fn moving() -> Self {
        Self("the job may be moving to another server; ask again".into())
    }
}

impl From<Outage> for JobError {
    fn from(outage: Outage) -> Self {
        Self::Unavailable(outage.0)
    }
}

/// This server's part in the pool.
pub struct Member {
    pub me: Peer,
    pub forwarded: AtomicU64,
    pub jobs_lost: AtomicU64,
    server: Arc<ServerState>,
    etcd: Etcd,
    /// The same etcd, on connections that no storm of requests can queue for.
    heartbeat_etcd: Etcd,
    keys: Keys,
    lost_after: Duration,
    job_idle: Duration,
    /// Why the last heartbeat failed, if it did.
    etcd_outage: Mutex<Option<Outage>>,
    /// The servers as etcd last listed them. It is empty until etcd has been reached.
    servers_listed: Mutex<Vec<ListedServer>>,
    etcd_recovery: Mutex<Option<EtcdRecovery>>,
    is_cut_off: AtomicBool,
    membership_confirmed_at: Mutex<Instant>,
    /// The present lease, or 0.
    lease: AtomicU64,
    /// Locked while it is being written, so that an older one cannot overtake a newer.
    announced: tokio::sync::Mutex<Option<Announcement>>,
    claims: Claims,
    directory: Directory,
    replication: Replication,
    peer_clients: Mutex<HashMap<Url, Arc<HttpClient>>>,
    /// Jobs that this one is choosing a server for: the chosen server, and the job's weight.
    placing: Mutex<HashMap<JobKey, (String, u64)>>,
}

impl Member {
    /// `None` unless the settings name an etcd. `admin` is the address that is bound. With
    /// `inherited` it is the same member as the process before it.
    pub fn of(
        server: &Arc<ServerState>,
        admin: SocketAddr,
        inherited: Option<snapshot::Membership>,
    ) -> io::Result<Option<Arc<Self>>> {
        let settings = server.jobs.settings();
        if settings.pool.etcd.is_empty() {
            return Ok(None);
        }
        let (id, servers_listed) = match inherited {
            Some(snapshot::Membership { id, servers }) => {
                (id, servers.into_iter().filter_map(ListedServer::restore).collect())
            }
            None => (fresh_id(), Vec::new()),
        };
        let etcd = Etcd::new(&settings.pool.etcd, &server.pool_tls);
        Ok(Some(Arc::new(Self {
            replication: Replication::new(
                &id,
                &server.jobs,
                etcd.with_own_connections(&server.pool_tls),
            )?,
            me: Peer { id, url: admin_url(settings, admin) },
            heartbeat_etcd: etcd.with_own_connections(&server.pool_tls),
            etcd,
            forwarded: AtomicU64::new(0),
            jobs_lost: AtomicU64::new(0),
            server: server.clone(),
            keys: Keys::new(&settings.pool.prefix),
            lost_after: settings.pool.lost_after,
            job_idle: settings.job_idle,
            etcd_outage: Mutex::new(None),
            servers_listed: Mutex::new(servers_listed),
            etcd_recovery: Mutex::new(None),
            is_cut_off: AtomicBool::new(false),
            membership_confirmed_at: Mutex::new(Instant::now()),
            lease: AtomicU64::new(0),
            announced: Default::default(),
            claims: Claims::default(),
            directory: Directory::default(),
            peer_clients: Mutex::default(),
            placing: Mutex::default(),
        })))
    }

    pub fn save(&self) -> snapshot::Membership {
        let servers = self.servers_listed.lock().iter().map(ListedServer::save).collect();
        snapshot::Membership { id: self.me.id.clone(), servers }
    }

    /// Joins the pool once the admin address is open, and leaves it at `stopped`.
    pub async fn run_until(self: &Arc<Self>, stopped: impl Future) {
        let run = async {
            self.server.gate.opened().await;
            // They are apart so that nothing slow can cost the server its lease.
            let upkeep = async { tokio::join!(self.run_claims(), self.run_liveness()) };
            tokio::join!(self.run_heartbeats(), self.run_replication(), upkeep);
        };
        tokio::select! {
            () = async { stopped.await; self.hand_jobs_over().await } => {}
            () = run => {}
        }
        self.leave().await;
    }

    /// Fails at once while etcd is known to be away, so that no request waits to find that out.
    fn etcd(&self) -> Result<&Etcd, Outage> {
        self.etcd_outage.lock().clone().map_or(Ok(&self.etcd), Err)
    }

    /// Runs `work` on a thread that may wait for the registry.
    pub async fn with_jobs<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Jobs) -> T + Send + 'static,
    ) -> Result<T, Outage> {
        let outcome = self.server.on_worker(|server| server.with_jobs(work)).await;
        outcome.flatten().map_err(|error| Outage(error.to_string()))
    }
}

/// It is never shown to a tenant, since knowing it lets a caller pass for another server.
fn fresh_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("Linux has had getrandom since 3.17");
    format!("{:032x}", u128::from_ne_bytes(bytes))
}
