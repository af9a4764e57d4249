//! `/v1/jobs`, as one server answers for its own.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;
use muster_api::{AboutJob, JobList, Only, Selection, Sort};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::auth::Identity;
use super::connection::Connection;
use super::connection::Cost::{Lookup, Survey};
use super::reply::{Answer, Reply};
use super::request::fields;
use crate::jobs::{
    Actor, Caller, HOSTS_LISTED, HOSTS_LISTED_MAX, HoldRequest, JobRequest, RosterQuery,
    StoredDiagnosis, Summary, Target,
};
use crate::pool::Member;
use crate::server::{Jobs, ServerState};

/// A misspelt `tenant` or `id` could end the wrong job, so unknown names are refused.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobQuery {
    pub id: Option<String>,
    tenant: Option<String>,
    ended: bool,
    state: Option<Only>,
    user: Option<String>,
    name: Option<String>,
    sort: Option<Sort>,
    limit: Option<usize>,
    offset: usize,
    pub host: Option<String>,
    rank: Option<u32>,
}

impl JobQuery {
    pub fn selection(&self) -> Selection {
        let Self { state: only, user, name, sort, limit, .. } = self.clone();
        Selection { only, user, name, sort, limit }
    }

    pub fn lists_ended(&self) -> bool {
        self.ended || self.selection().needs_ended()
    }

    pub fn hosts_listed(&self) -> Result<usize, Reply> {
        let too_many = || {
            Reply::error(StatusCode::BAD_REQUEST, format!("limit is at most {HOSTS_LISTED_MAX}"))
        };
        Some(self.limit.unwrap_or(HOSTS_LISTED))
            .filter(|&it| it <= HOSTS_LISTED_MAX)
            .ok_or_else(too_many)
    }
}

#[derive(Deserialize)]
pub struct JobPath {
    pub name: Option<String>,
}

/// Who is asking about jobs, and with what query.
#[derive(Clone)]
pub struct JobCall {
    /// After any `tenant=`.
    pub caller: Caller,
    pub query: JobQuery,
    server: Arc<ServerState>,
    member: Option<Arc<Member>>,
    local: IpAddr,
}

#[derive(Serialize)]
struct Why {
    job: Summary,
    #[serde(flatten)]
    diagnosis: StoredDiagnosis,
}

pub async fn list(connection: Connection, call: JobCall) -> Answer {
    let work = connection.with_jobs(Survey, move |jobs| {
        let listed = jobs.list(&call.caller, &call.query.selection(), call.query.lists_ended());
        let jobs = listed.into_iter().map(|job| call.dialable(job)).collect();
        Ok(Reply::ok(&JobList { jobs, gaps: None }))
    });
    work.await
}

pub async fn create(
    connection: Connection,
    call: JobCall,
    Path(name): Path<String>,
    body: Bytes,
) -> Answer {
    let work = connection.with_jobs(Lookup, move |jobs| {
        match jobs.create(call.target(&name), &JobRequest::parse(fields(&body)?)?)? {
            (job, true) => Ok(call.created(job)),
            (job, false) => Ok(call.found(job)),
        }
    });
    work.await
}

pub async fn show(connection: Connection, call: JobCall, Path(name): Path<String>) -> Answer {
    connection.with_jobs(Lookup, move |jobs| Ok(call.found(jobs.show(call.target(&name))?))).await
}

pub async fn end(
    connection: Connection,
    call: JobCall,
    by: Actor,
    Path(name): Path<String>,
) -> Answer {
    connection
        .with_jobs(Lookup, move |jobs| Ok(call.found(jobs.end(call.target(&name), Some(by))?)))
        .await
}

pub async fn why(connection: Connection, call: JobCall, Path(name): Path<String>) -> Answer {
    let work = connection.with_jobs(Survey, move |jobs| {
        let (job, diagnosis) = jobs.diagnose(call.target(&name))?;
        Ok(Reply::ok(&Why { job: call.dialable(job), diagnosis }))
    });
    work.await
}

pub async fn roster(connection: Connection, call: JobCall, Path(name): Path<String>) -> Answer {
    let JobQuery { host, rank, offset, .. } = call.query.clone();
    let query = RosterQuery { host, rank, offset, limit: call.query.hosts_listed()? };
    let work = move |jobs: &Jobs| Ok(call.about(jobs.roster(call.target(&name), &query)?));
    connection.with_jobs(Survey, work).await
}

pub async fn timeline(connection: Connection, call: JobCall, Path(name): Path<String>) -> Answer {
    let work = move |jobs: &Jobs| Ok(call.about(jobs.timeline(call.target(&name))?));
    connection.with_jobs(Survey, work).await
}

pub async fn credential(connection: Connection, call: JobCall, Path(name): Path<String>) -> Answer {
    let work = connection.with_jobs(Lookup, move |jobs| {
        Ok(Reply::ok(&json!({ "credential": jobs.credential(call.target(&name))? })))
    });
    work.await
}

pub async fn hold(
    connection: Connection,
    call: JobCall,
    Path((name, hold)): Path<(String, String)>,
    body: Bytes,
) -> Answer {
    let work = connection.with_jobs(Lookup, move |jobs| {
        let hold = HoldRequest::parse_renewal(&hold, fields(&body)?)?;
        Ok(call.found(jobs.hold(call.target(&name), &hold)?))
    });
    work.await
}

pub async fn release(
    connection: Connection,
    call: JobCall,
    Path((name, hold)): Path<(String, String)>,
) -> Answer {
    connection
        .with_jobs(Lookup, move |jobs| Ok(call.found(jobs.release(call.target(&name), &hold)?)))
        .await
}

impl JobCall {
    pub fn target<'a>(&'a self, name: &'a str) -> Target<'a> {
        Target { caller: &self.caller, name, id: self.query.id.as_deref() }
    }

    pub fn found(&self, job: Summary) -> Reply {
        Reply::ok(&self.dialable(job))
    }

    pub fn created(&self, job: Summary) -> Reply {
        Reply::json(StatusCode::CREATED, &self.dialable(job))
    }

    fn about(&self, (job, report): (Summary, impl Serialize)) -> Reply {
        Reply::ok(&AboutJob { job: self.dialable(job), report })
    }

    fn dialable(&self, mut job: Summary) -> Summary {
        if let Some((link, member)) = job.link.as_mut().zip(self.member.as_ref()) {
            link.servers = member.admin_urls();
        }
        self.server.advertiser.dialable(job, self.local)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for JobCall {
    type Rejection = Reply;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Reply> {
        let name = Path::<JobPath>::from_request_parts(head, state).await.ok();
        let query = Query::<JobQuery>::try_from_uri(&head.uri);
        let Connection { server, shared, local, .. } = Connection::of(head);
        let id = query.as_ref().ok().and_then(|query| query.id.as_deref());
        let caller = match (Identity::in_request(head), name.and_then(|it| it.0.name)) {
            (Identity::Launch(token), Some(name)) if token.reaches(&name, id) => {
                act_as(server, Caller::Operator, Some(&token.tenant))?
            }
            (identity, _) => identity.caller()?,
        };
        let Query(query) = query.map_err(|rejection| {
            let cause = rejection.body_text();
            let cause = cause.split_once(": ").map_or(&*cause, |(_, cause)| cause).escape_default();
            Reply::error(StatusCode::BAD_REQUEST, format!("in the query, {cause}"))
        })?;
        let caller = act_as(server, caller, query.tenant.as_deref())?;
        Ok(Self {
            caller,
            query,
            server: server.clone(),
            member: shared.member.clone(),
            local: *local,
        })
    }
}

fn act_as(server: &ServerState, caller: Caller, tenant: Option<&str>) -> Result<Caller, Reply> {
    let Some(name) = tenant else { return Ok(caller) };
    if !caller.sees(name) {
        let message = "only the operator may name another tenant";
        return Err(Reply::error(StatusCode::FORBIDDEN, message));
    }
    server.jobs.tenants.named(name).map(Caller::Tenant).ok_or_else(|| {
        let message = format!("there is no tenant named \"{}\"", name.escape_default());
        Reply::error(StatusCode::NOT_FOUND, message)
    })
}
