//! What a handler knows of its request's connection, and how it gets a thread that may block.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;

use super::launch_tokens::Vouched;
use super::refusals::Refusals;
use super::reply::Answer;
use super::slots::Slot;
use crate::pool::{Member, SERVER_HEADER};
use crate::server::{FairQueue, Jobs, ServerState, WORKERS_MAX, Workers};

/// For each message of a TLS handshake, for the head of a request, and for its body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Scrapes, diagnoses and listings at once. The other workers stay free for holds.
pub const SURVEYS_MAX: usize = WORKERS_MAX / 2;

/// How long a request can keep a worker.
#[derive(Clone, Copy)]
pub enum Cost {
    Lookup,
    /// It walks a job's keys, or every job.
    Survey,
}

/// What all connections to the admin address share.
pub struct Shared {
    /// `None` on a server that stands alone.
    pub member: Option<Arc<Member>>,
    /// Do the arithmetic of TLS handshakes. They never wait for the registry, as workers may.
    pub signers: Workers,
    pub refusals: Refusals,
    pub vouched: Vouched,
    /// Bounds the memory of other servers' parts of an overview. A survey's permit must never be
    /// held while waiting for another server.
    pub overviews: FairQueue,
    surveys: FairQueue,
}

impl Shared {
    pub fn new(member: Option<Arc<Member>>) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let signers = Workers::new("admin-tls", cores.min(WORKERS_MAX))?;
        let (refusals, vouched) = Default::default();
        let [overviews, surveys] = [SURVEYS_MAX; 2].map(FairQueue::new);
        Ok(Self { member, signers, refusals, vouched, overviews, surveys })
    }

    /// Whether a request has this server's id, which only the pool knows.
    pub fn is_from_pool(&self, headers: &HeaderMap) -> bool {
        headers.get(SERVER_HEADER).zip(self.member.as_ref()).is_some_and(|(id, it)| *id == it.me.id)
    }
}

/// Never give one to a worker, which would keep the slot after the client has gone.
#[derive(Clone)]
pub struct Connection {
    pub server: Arc<ServerState>,
    pub shared: Arc<Shared>,
    /// The address of ours that the client reached.
    pub local: IpAddr,
    pub peer: SocketAddr,
    pub slot: Arc<Slot>,
    pub deadline: Arc<Deadline>,
}

impl Connection {
    pub fn of(head: &Parts) -> &Self {
        head.extensions.get().expect("`exchange.rs` gives every request one")
    }

    pub async fn on_worker(
        &self,
        cost: Cost,
        work: impl FnOnce(&ServerState) -> Answer + Send + 'static,
    ) -> Answer {
        let permit = match cost {
            Cost::Lookup => None,
            Cost::Survey => Some(self.shared.surveys.acquire().await),
        };
        let answer = self.server.on_worker(move |server| {
            let _permit = permit;
            work(server)
        });
        answer.await?
    }

    pub async fn with_jobs(
        &self,
        cost: Cost,
        work: impl FnOnce(&Jobs) -> Answer + Send + 'static,
    ) -> Answer {
        self.on_worker(cost, |server| server.with_jobs(work)?).await
    }
}

impl<S: Sync> FromRequestParts<S> for Connection {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(head).clone())
    }
}

/// Settled by whichever comes first: the end of the connection's time, or a handler that lifts it.
#[derive(Default)]
pub struct Deadline {
    is_lifted: OnceLock<bool>,
}

impl Deadline {
    /// For work whose outcome the caller must learn. Returns false if it is too late for that.
    pub fn lift(&self) -> bool {
        *self.is_lifted.get_or_init(|| true)
    }

    /// Call when the time is up. Returns whether the connection must close.
    pub fn expire(&self) -> bool {
        !*self.is_lifted.get_or_init(|| false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_either_keeps_its_connection_or_is_not_begun() {
        let [early, late] = [(); 2].map(|()| Deadline::default());
        assert!(early.lift() && !early.expire());
        assert!(late.expire() && !late.lift());
    }
}
