//! The layer over the job API of a server in a pool: finding the server that a request is for.
//!
//! A request is passed on at most once, with its caller's token. Nothing here waits for another
//! server on a worker, or two busy servers could each be full of requests that wait for the other.

mod creation;
mod listing;
pub mod peers;
mod search;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, Request, StatusCode, Uri};
use axum::middleware::Next;
use muster_api::Job;
use tokio::time::timeout;

use super::actor::CALLER_HEADER;
use super::connection::{Connection, SURVEYS_MAX};
use super::jobs::{JobCall, JobPath};
use super::reply::{Answer, Reply, buffered};
use crate::jobs::{JobError, JobKey, Tenant};
use crate::pool::failover::JobRef;
use crate::pool::{Member, Outage, Peer, SERVER_HEADER};
use crate::server::FairQueue;

/// For the whole of a request. `muster` waits 15 s.
const DEADLINE: Duration = Duration::from_secs(9);
const FORWARDING_TIMEOUT: Duration = Duration::from_secs(8);
/// For telling etcd that a job has ended, before the answer. Past it, that is done afterwards.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(2);

/// What the layer's requests share.
pub struct PoolLayer {
    member: Arc<Member>,
    /// Bounds the memory of listings of the whole pool. These are not the surveys' permits, which
    /// must never be held while waiting for another server.
    merges: FairQueue,
}

/// A request whose caller is known.
struct PoolRequest<'a> {
    member: &'a Arc<Member>,
    connection: &'a Connection,
    call: JobCall,
    name: Option<&'a str>,
    request: Request<Bytes>,
    /// The route's own handler.
    next: Next,
}

impl PoolLayer {
    pub fn new(member: Arc<Member>) -> Arc<Self> {
        Arc::new(Self { member, merges: FairQueue::new(SURVEYS_MAX) })
    }
}

pub async fn dispatch(
    State(pool): State<Arc<PoolLayer>>,
    connection: Connection,
    call: JobCall,
    Path(JobPath { name }): Path<JobPath>,
    head: Parts,
    body: Bytes,
    next: Next,
) -> Answer {
    let request = Request::from_parts(head, body);
    let (member, name) = (&pool.member, name.as_deref());
    let request = PoolRequest { member, connection: &connection, call, name, request, next };
    let answer = timeout(DEADLINE, request.answer(&pool.merges)).await;
    answer.map_err(|_| unavailable("the pool did not answer in time"))?
}

impl PoolRequest<'_> {
    async fn answer(&self, merges: &FairQueue) -> Answer {
        let (method, path) = (self.request.method(), self.request.uri().path());
        let is_forwarded = self.request.headers().contains_key(SERVER_HEADER);
        let creates =
            method == Method::PUT && self.below_job().is_none() && self.call.query.id.is_none();
        // No job or hold has such a name, and a URL that had one would lead to another route.
        let has_dots = path.split('/').any(|segment| matches!(segment, "." | ".."));
        if let Some(id) = self.sought_attempt() {
            self.member.await_takeover(id).await;
        }
        match (is_forwarded, self.name) {
            _ if has_dots => Ok(self.answer_here().await),
            (true, Some(name)) if creates => self.create_as_asked(name).await,
            (true, Some(name)) if self.call.query.id.is_some() => self.answer_as_asked(name).await,
            (false, Some(name)) if creates => self.create(name).await,
            (false, Some(name)) => self.search(name).await,
            (false, None) if method == Method::GET => self.list(merges).await,
            _ => Ok(self.answer_here().await),
        }
    }

    /// What follows `/v1/jobs/NAME/`.
    fn below_job(&self) -> Option<&str> {
        self.request.uri().path().splitn(5, '/').nth(4)
    }

    /// The id in a request such as a relay makes to find its job again.
    fn sought_attempt(&self) -> Option<&str> {
        let is_show = self.request.method() == Method::GET && self.below_job().is_none();
        self.call.query.id.as_deref().filter(|_| is_show)
    }

    /// The tenant whose job a name means first.
    fn tenant(&self) -> Arc<Tenant> {
        self.connection.server.jobs.tenants.of(&self.call.caller)
    }

    async fn answer_here(&self) -> Reply {
        let is_moving =
            || self.name.is_some_and(|it| peers::is_moving(self.member, &self.call, it));
        let was_moving = is_moving();
        let response = self.next.clone().run(self.request.clone().map(Body::from)).await;
        let reply = Reply::relayed(buffered(response).await);
        let is_missing = reply.status == StatusCode::NOT_FOUND;
        if (is_missing && (was_moving || is_moving())) || self.may_mislead(&reply) {
            return Outage::moving().into();
        }
        // The caller may count on the room that this has made in its quota.
        if self.request.method() == Method::DELETE
            && let Ok(job) = reply.parse::<Job>()
            && !job.is_live()
        {
            let job = JobRef { key: JobKey::new(job.full_name(), job.tenant), id: job.id };
            if let Err(outage) = self.member.await_end(&job).await {
                return outage.into();
            }
            let settle = async { self.member.settle(&self.member.name_lock(&job.key).await).await };
            let both = async { tokio::join!(settle, self.member.announce()) };
            timeout(SETTLING_TIMEOUT, both).await.ok();
        }
        reply
    }

    /// A server of an older release never forgets where an attempt was, and must not pass on a 404.
    async fn answer_as_asked(&self, name: &str) -> Answer {
        let reply = self.answer_here().await;
        if reply.status != StatusCode::NOT_FOUND {
            return Ok(reply);
        }
        let (call, name) = (self.call.clone(), name.to_owned());
        let attempts = self.member.with_jobs(move |jobs| jobs.attempts(call.target(&name))).await?;
        if attempts.iter().any(peers::has_moved) { Err(Outage::moving().into()) } else { Ok(reply) }
    }

    /// A relay that is looking for its job must not be sent to a leader that may be deposed.
    fn may_mislead(&self, reply: &Reply) -> bool {
        self.sought_attempt().is_some()
            && reply.parse::<Job>().is_ok_and(|job| self.member.is_in_doubt(&job))
    }

    async fn answer_at(&self, server: &Peer) -> Answer {
        if server.id == self.member.me.id {
            return Ok(self.answer_here().await);
        }
        self.forward(server, self.copy(), FORWARDING_TIMEOUT).await
    }

    async fn forward(&self, server: &Peer, request: Request<Bytes>, patience: Duration) -> Answer {
        self.member.forwarded.fetch_add(1, Relaxed);
        let response = self.member.ask(server, request, patience).await.inspect_err(|error| {
            tracing::warn!(%error, "cannot pass a request on");
        });
        let reply = Reply::relayed(response?);
        if let Ok(job) = reply.parse::<Job>() {
            self.member.remember(&job.id, server);
        }
        Ok(reply)
    }

    /// The request, with its token and its caller's address.
    fn copy(&self) -> Request<Bytes> {
        let (request, body) = (&self.request, self.request.body().clone());
        let mut copy = for_another_server(request.uri(), request.headers()).map(|_| body);
        *copy.method_mut() = request.method().clone();
        if let Ok(caller) = self.connection.peer.to_string().parse() {
            copy.headers_mut().insert(CALLER_HEADER, caller);
        }
        copy
    }
}

/// A GET of the same path and query, with the token and no other header.
pub fn for_another_server(uri: &Uri, headers: &HeaderMap) -> Request<Bytes> {
    let mut request = Request::<Bytes>::default();
    *request.uri_mut() = uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    let token = headers.get(AUTHORIZATION);
    request.headers_mut().extend(token.map(|token| (AUTHORIZATION, token.clone())));
    request
}

fn unavailable(message: impl ToString) -> Reply {
    JobError::Unavailable(message.to_string()).into()
}
