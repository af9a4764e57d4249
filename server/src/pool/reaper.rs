//! Finding servers dead, and their jobs lost.
//!
//! A lease that has run out is not enough: every lease runs out when the way to etcd is cut, and
//! those servers' jobs are well. The server must also fail to answer. Any other may then strike it
//! off, and transactions keep two from doing so at once, or one that has just come back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::etcd::{Condition, Entry, Step};
use super::membership::Listed;
use super::records::{Attempt, Claim, Lost};
use super::{Member, Outage};
use crate::jobs::{EndReason, Timestamp};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a lost job is remembered.
const LOST_FOR: Duration = Duration::from_hours(24);
/// Each takes two of the 128 steps that etcd allows a transaction by default.
const JOBS_A_TRANSACTION: usize = 50;

impl Member {
    pub(super) async fn keep_watch(self: &Arc<Self>) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            if self.etcd().is_err() {
                self.check_for_isolation().await;
                continue;
            }
            self.is_cut_off.store(false, Relaxed);
            if let Err(error) = self.reap().await {
                tracing::warn!(%error, "cannot strike a dead server off the pool for now");
            }
            self.await_unlisted().await;
        }
    }

    /// An outage of etcd looks just like being cut off, except that the others still answer.
    async fn check_for_isolation(self: &Arc<Self>) {
        let others = self.others_last_known();
        let is_alone = others.is_empty();
        let pongs = self.ping(others).await;
        let is_known = !pongs.is_empty() && pongs.iter().all(|(_, knows_us)| *knows_us);
        let is_cut_off = !is_alone && !is_known;
        if !self.is_cut_off.swap(is_cut_off, Relaxed) && is_cut_off {
            tracing::error!(target: "lifecycle", "cut off from the pool");
        }
    }

    async fn reap(self: &Arc<Self>) -> Result<(), Outage> {
        let has_lapsed = |it: &Listed| it.presence.is_none() && it.peer.id != self.me.id;
        if !self.roster.lock().iter().any(has_lapsed) {
            return Ok(());
        }
        let mut lapsed = self.read_roster(&self.etcd).await?;
        lapsed.retain(has_lapsed);
        let pongs = self.ping(lapsed.iter().map(|it| it.peer.clone()).collect()).await;
        lapsed.retain(|it| pongs.iter().all(|(answered, _)| *answered != it.peer));
        for server in lapsed {
            self.strike_off(&server).await?;
        }
        Ok(())
    }

    /// Stops short if anything has changed. The next look at the roster takes it from there.
    async fn strike_off(&self, dead: &Listed) -> Result<(), Outage> {
        let claims = self.etcd.scan(&self.keys.jobs).await?.into_iter();
        let claims = claims.filter_map(|entry| Some((entry.decode::<Claim>().ok()?, entry)));
        let claims: Vec<_> = claims.filter(|(claim, _)| claim.server.id == dead.peer.id).collect();
        let lease = if claims.is_empty() { 0 } else { self.etcd.grant(LOST_FOR.as_secs()).await? };
        // A server writes this key whenever it joins, and can claim nothing until it has.
        let key = self.keys.server(&dead.peer.id);
        let is_still_dead = || Condition::Unchanged(&key, dead.revision);

        for batch in claims.chunks(JOBS_A_TRANSACTION) {
            let lost: Vec<_> =
                batch.iter().filter_map(|(claim, it)| self.lose(claim, it)).collect();
            let unchanged = batch.iter().map(|(_, it)| Condition::Unchanged(&it.key, it.revision));
            let conditions: Vec<_> = unchanged.chain([is_still_dead()]).collect();
            let deletions = batch.iter().map(|(_, entry)| Step::Delete(&entry.key));
            let notices = lost.iter().map(|(key, record)| Step::put(key, record, lease));
            let steps: Vec<_> = deletions.chain(notices).collect();
            if self.etcd.transact(&conditions, &steps).await?.is_none() {
                return Ok(());
            }
            self.jobs_lost.fetch_add(lost.len() as u64, Relaxed);
            for (_, Lost { server, attempt }) in &lost {
                let (job, tenant, id) = (attempt.name(), attempt.tenant(), attempt.id());
                tracing::warn!(target: "lifecycle", job, tenant, id, %server, "job lost");
            }
        }
        if self.etcd.transact(&[is_still_dead()], &[Step::Delete(&key)]).await?.is_some() {
            tracing::info!(target: "lifecycle", url = %dead.peer.url, "a server has left the pool");
        }
        Ok(())
    }

    /// The key and the record that say so. A claim that never became a job needs none.
    fn lose(&self, claim: &Claim, entry: &Entry) -> Option<(String, Lost)> {
        let attempt = claim.attempt.as_ref()?;
        let mut job = attempt.job.as_object()?.clone();
        job.insert("state".into(), "ended".into());
        job.insert("ended_at".into(), serde_json::json!(Timestamp(SystemTime::now())));
        job.insert("end_reason".into(), EndReason::Lost.label().into());
        let key = self.keys.lost(&self.keys.place_of(&entry.key)?, attempt.id());
        let attempt = Attempt { job: job.into(), ..*attempt };
        Some((key, Lost { server: claim.server.url.clone(), attempt }))
    }

    /// Of every tenant.
    pub async fn lost_jobs(&self, name: Option<&str>) -> Result<Vec<Lost>, Outage> {
        let prefix = name.map_or(self.keys.lost.clone(), |name| self.keys.lost_named(name));
        let entries = self.etcd()?.scan(&prefix).await?;
        let lost = entries.iter().filter_map(|entry| entry.decode::<Lost>().ok());
        Ok(lost.filter(|it| name.is_none_or(|name| name == it.attempt.name())).collect())
    }
}
