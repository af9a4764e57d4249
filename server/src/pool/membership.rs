//! Being in the pool: this server's lease, what it says of itself, and who else is there.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::etcd::{Etcd, Found, Revision, Step};
use super::etcd_recovery::Evidence;
use super::records::{Peer, Presence};
use super::{Member, Outage};
use crate::snapshot;

/// So many renewals fit in a lease, and there is at least one a second.
const BEATS_A_LEASE: u32 = 4;
const BEAT_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// It delays the exit, and the lease runs out anyway.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ListedServer {
    pub peer: Peer,
    pub(super) revision: Revision,
    /// `None` once its lease has run out.
    pub(super) presence: Option<Presence>,
}

/// What etcd was last told, and under which lease.
pub type Announcement = (Presence, u64);

/// How the pool looks from this server.
pub struct ServerCounts {
    pub reaches_etcd: bool,
    pub ready: usize,
    pub unready: usize,
    pub lapsed: usize,
}

impl Member {
    pub(super) async fn run_heartbeats(&self) {
        let interval = self.lost_after / BEATS_A_LEASE;
        loop {
            if self.etcd().is_err() {
                self.distrust_etcd(Evidence::Absence);
            }
            let asked = Instant::now();
            let etcd_outage = self.heartbeat().await.map(|()| self.confirm_membership(asked)).err();
            let before = std::mem::replace(&mut *self.etcd_outage.lock(), etcd_outage.clone());
            match (before, etcd_outage) {
                (None, Some(error)) => tracing::error!(
                    target: "lifecycle", %error, "out of touch with etcd; jobs go on, but none can be created"
                ),
                (Some(_), None) => tracing::info!(target: "lifecycle", "in touch with etcd again"),
                _ => {}
            }
            sleep(interval.min(BEAT_INTERVAL_MAX)).await;
        }
    }

    async fn heartbeat(&self) -> Result<(), Outage> {
        let lease = self.lease.load(Relaxed);
        let is_me = |it: &ListedServer| it.peer == self.me && it.presence.is_some();
        if lease != 0
            && self.heartbeat_etcd.keep_alive(lease).await?
            && self.read_servers(&self.heartbeat_etcd).await?.iter().any(is_me)
        {
            return self.heartbeat_etcd.check_room(&self.keys.alive(&self.me.id)).await;
        }
        self.join().await
    }

    /// Also after an upgrade, when the key moves from the old process's lease to ours with no gap.
    async fn join(&self) -> Result<(), Outage> {
        let mut announced = self.announced.lock().await;
        let presence = self.presence().await?;
        let lease = self.heartbeat_etcd.grant(self.lost_after).await?;
        let (server, alive) = (self.keys.server(&self.me.id), self.keys.alive(&self.me.id));
        let steps = [
            Step::Get(&server),
            Step::put(&server, &self.me, 0),
            Step::put(&alive, &presence, lease),
            Step::List(&self.keys.servers),
            Step::List(&self.keys.alive),
        ];
        let [before, _, _, servers, alive] = self.heartbeat_etcd.apply(steps).await?;
        if before.entries.is_empty() && self.is_listed() {
            self.distrust_etcd(Evidence::Loss);
        }
        *announced = Some((presence, lease));
        self.lease.store(lease, Relaxed);
        self.claims.doubt();
        let servers = self.note_servers(servers, alive).len();
        tracing::info!(target: "lifecycle", url = %self.me.url, servers, "joined the pool");
        Ok(())
    }

    /// Gives up the lease, so that the others need not wait for it to run out.
    pub(super) async fn leave(&self) {
        let leave = async {
            // After an upgrade the membership is the new process's.
            self.with_jobs(|_| ()).await?;
            match self.lease.load(Relaxed) {
                0 => Ok(()),
                lease => self.etcd()?.revoke(lease).await,
            }
        };
        timeout(LEAVING_TIMEOUT, leave).await.ok();
    }

    /// Tells etcd of a change in the load, or in whether the server takes jobs.
    pub async fn announce(&self) -> Result<(), Outage> {
        let mut announced = self.announced.lock().await;
        let now @ (presence, lease) = (self.presence().await?, self.lease.load(Relaxed));
        if lease != 0 && *announced != Some(now) {
            *announced = None;
            let key = self.keys.alive(&self.me.id);
            self.etcd()?.apply([Step::put(&key, &presence, lease)]).await?;
            *announced = Some(now);
        }
        Ok(())
    }

    async fn presence(&self) -> Result<Presence, Outage> {
        self.with_jobs(|jobs| Presence {
            load: jobs.load(),
            takes_jobs: !jobs.is_draining() && jobs.runtime.health().check().is_ok(),
        })
        .await
    }

    /// What an answer for the whole pool must admit, if anything.
    pub fn gap_before_joining(&self) -> Option<String> {
        let gap = "this server has not reached etcd yet, so it knows no other";
        (!self.has_joined()).then(|| gap.into())
    }

    /// The other servers: as they are now or, without etcd, as they last were.
    pub async fn others(&self) -> Vec<Peer> {
        if let Ok(etcd) = self.etcd() {
            self.read_servers(etcd).await.ok();
        }
        self.others_last_known()
    }

    pub(super) fn others_last_known(&self) -> Vec<Peer> {
        let mut others = self.unlisted();
        let servers_listed = self.servers_listed.lock();
        others.extend(
            servers_listed.iter().map(|it| &it.peer).filter(|it| it.id != self.me.id).cloned(),
        );
        others
    }

    pub(super) fn peer(&self, id: &str) -> Option<Peer> {
        self.others_last_known().into_iter().find(|it| it.id == id)
    }

    /// Where a relay may ask for its job. This server is last: a relay asks when it has failed.
    pub fn admin_urls(&self) -> Vec<String> {
        let urls = self.others_last_known().into_iter().map(|it| it.url.to_string());
        urls.chain([self.me.url.to_string()]).collect()
    }

    /// Until then it could answer for its own jobs alone.
    pub fn has_joined(&self) -> bool {
        !self.servers_listed.lock().is_empty()
    }

    fn is_listed(&self) -> bool {
        self.servers_listed.lock().iter().any(|it| it.peer.id == self.me.id)
    }

    pub fn server_counts(&self) -> ServerCounts {
        let reaches_etcd = self.etcd().is_ok() && self.has_joined();
        let servers_listed = self.servers_listed.lock();
        let count = |takes_jobs| {
            servers_listed
                .iter()
                .filter(|it| it.presence.map(|it| it.takes_jobs) == takes_jobs)
                .count()
        };
        let [ready, unready, lapsed] = [Some(true), Some(false), None].map(count);
        ServerCounts { reaches_etcd, ready, unready, lapsed }
    }

    pub(super) async fn read_servers(&self, etcd: &Etcd) -> Result<Vec<ListedServer>, Outage> {
        let steps = [Step::List(&self.keys.servers), Step::List(&self.keys.alive)];
        let [servers, alive] = etcd.apply(steps).await?;
        Ok(self.note_servers(servers, alive))
    }

    pub(super) fn note_servers(&self, servers: Found, alive: Found) -> Vec<ListedServer> {
        let alive: HashMap<_, _> = alive.entries.iter().map(|it| (&it.key, it)).collect();
        let listed = servers.entries.iter().filter_map(|entry| {
            let peer: Peer = entry.decode().ok()?;
            let presence = alive.get(&self.keys.alive(&peer.id)).and_then(|it| it.decode().ok());
            Some(ListedServer { peer, revision: entry.revision, presence })
        });
        let servers_listed: Vec<_> = listed.collect();
        let is_forgotten =
            servers_listed.iter().all(|it| it.peer.id != self.me.id) && self.is_listed();
        if self.etcd.has_gone_back() || is_forgotten {
            self.distrust_etcd(Evidence::Loss);
        }
        self.peer_clients
            .lock()
            .retain(|url, _| servers_listed.iter().any(|it| it.peer.url == *url));
        self.servers_listed.lock().clone_from(&servers_listed);
        servers_listed
    }
}

impl ListedServer {
    pub(super) fn unlisted(peer: Peer) -> Self {
        Self { peer, revision: 0, presence: None }
    }

    pub(super) fn is_in_etcd(&self) -> bool {
        self.revision != 0
    }

    pub(super) fn save(&self) -> snapshot::PoolServer {
        snapshot::PoolServer { id: self.peer.id.clone(), url: self.peer.url.to_string() }
    }

    pub(super) fn restore(saved: snapshot::PoolServer) -> Option<Self> {
        Some(Self::unlisted(Peer { id: saved.id, url: saved.url.parse().ok()? }))
    }
}
