//! The routes that a pool's servers have for each other. `docs/internals/formats.md` lists them.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use muster_api::Job;
use serde::{Deserialize, Serialize};

use crate::admin::auth::{self, Identity};
use crate::admin::jobs::JobCall;
use crate::admin::reply::{Answer, Reply};
use crate::jobs::{EndReason, JobKey, split_full_name};
use crate::pool::failover::JobRef;
use crate::pool::{Attempt, LEADER_HEADER, Member, Outage, SERVER_HEADER, STREAM_PROTOCOL};

/// Shows that the request has this server's id, which only the pool knows. To anyone else, a route
/// that takes one does not exist.
pub struct FromPeer;

#[derive(Serialize, Deserialize)]
pub struct Attempts {
    pub attempts: Vec<Attempt>,
}

/// Refuses what is meant for another server. One that stands alone must too, since it may have
/// taken a dead member's address.
pub async fn check_addressee(
    State(member): State<Option<Arc<Member>>>,
    request: Request,
    next: Next,
) -> Result<Response, Reply> {
    let addressee = request.headers().get(SERVER_HEADER);
    if addressee.is_some_and(|id| member.is_none_or(|member| *id != member.me.id)) {
        return Err(Reply::error(StatusCode::MISDIRECTED_REQUEST, "this is for another server"));
    }
    Ok(next.run(request).await)
}

impl<S: Sync> FromRequestParts<S> for FromPeer {
    type Rejection = Reply;

    /// [`check_addressee`] has seen to the header's value.
    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Reply> {
        if head.headers.contains_key(SERVER_HEADER) {
            return Ok(Self);
        }
        auth::guard_api(head)?;
        Err(Reply::no_such_path())
    }
}

pub async fn ping(_: FromPeer, State(member): State<Arc<Member>>) -> Reply {
    Reply::ok(&member.pong())
}

pub async fn launch(_: FromPeer, head: Parts) -> Reply {
    match Identity::in_request(&head) {
        Identity::Launch(_) => Reply::ok(&serde_json::json!({})),
        _ => Reply::error(StatusCode::UNAUTHORIZED, "no job here gave out that token"),
    }
}

/// Turns the connection into a leader's stream to this server.
pub async fn stream(_: FromPeer, State(member): State<Arc<Member>>, mut head: Parts) -> Response {
    let leader = head.headers.get(LEADER_HEADER).and_then(|it| it.to_str().ok()).map(String::from);
    let is_spoken = head.headers.get(UPGRADE).is_some_and(|it| it == STREAM_PROTOCOL);
    let (Some(leader), Some(upgrade), true) =
        (leader, head.extensions.remove::<OnUpgrade>(), is_spoken)
    else {
        let message = format!("this path takes only an upgrade to {STREAM_PROTOCOL}");
        return Reply::error(StatusCode::BAD_REQUEST, message).into_response();
    };
    tokio::spawn(async move {
        upgrade.await.map(|stream| member.serve_leader(leader, TokioIo::new(stream)))
    });
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, STREAM_PROTOCOL)];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

pub async fn name_use(
    _: FromPeer,
    State(member): State<Arc<Member>>,
    Path((tenant, name)): Path<(String, String)>,
) -> Answer {
    Ok(Reply::ok(&member.name_use(JobKey::new(name, tenant)).await?))
}

pub async fn attempts(
    _: FromPeer,
    call: JobCall,
    State(member): State<Arc<Member>>,
    Path(name): Path<String>,
) -> Answer {
    let attempts = sure_attempts_here(&member, &call, &name).await?;
    Ok(Reply::ok(&Attempts { attempts }))
}

/// Like [`attempts_here`], but finding none is an error while such a job is between servers.
pub async fn sure_attempts_here(
    member: &Member,
    call: &JobCall,
    name: &str,
) -> Result<Vec<Attempt>, Outage> {
    let was_moving = is_moving(member, call, name);
    let attempts = attempts_here(member, call, name).await?;
    if attempts.is_empty() && (was_moving || is_moving(member, call, name)) {
        return Err(Outage::moving());
    }
    Ok(attempts)
}

/// Ask both before and after looking for the job, since it may arrive or leave meanwhile.
pub fn is_moving(member: &Member, call: &JobCall, name: &str) -> bool {
    member.is_moving(|JobRef { key, id }| {
        let is_named = || key.name == name || split_full_name(&key.name).0 == name;
        call.caller.sees(&key.tenant) && call.query.id.as_ref().map_or_else(is_named, |it| it == id)
    })
}

/// Those on this server that the caller could mean by `name`. One that has moved is another's.
pub async fn attempts_here(
    member: &Member,
    call: &JobCall,
    name: &str,
) -> Result<Vec<Attempt>, Outage> {
    let (call, name) = (call.clone(), name.to_owned());
    let found = member.with_jobs(move |jobs| jobs.attempts(call.target(&name))).await?;
    Ok(found.into_iter().filter(|it| !has_moved(it)).map(Attempt::from).collect())
}

pub fn has_moved<O>(job: &Job<O>) -> bool {
    job.end_reason.as_deref() == Some(EndReason::Moved.label())
}
