//! `/v1/drain`.

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use muster_api::Drain;

use super::connection::{Connection, Cost};
use super::reply::{Answer, Reply};
use super::request::fields;
use crate::jobs::{Actor, Caller};

/// PUT starts a drain and DELETE undoes it. Every method shows it.
pub async fn drain(
    connection: Connection,
    caller: Caller,
    by: Actor,
    head: Parts,
    body: Bytes,
) -> Answer {
    if !matches!(caller, Caller::Operator) {
        return Err(Reply::error(StatusCode::FORBIDDEN, "only the operator may drain the server"));
    }
    if head.uri.query().is_some() || !fields(&body)?.is_empty() {
        let message = "this path takes no query and no fields";
        return Err(Reply::error(StatusCode::BAD_REQUEST, message));
    }
    let (server, local, method) = (connection.server.clone(), connection.local, head.method);
    let work = connection.with_jobs(Cost::Survey, move |jobs| {
        if matches!(method, Method::PUT | Method::DELETE) {
            let (token, peer, undo) = (&by.token, by.peer, method == Method::DELETE);
            tracing::info!(target: "lifecycle", token, %peer, undo, "drain requested");
            jobs.set_draining(!undo);
        }
        // In this order, a job that is being created is either refused or listed.
        let draining = jobs.is_draining();
        let jobs = jobs.in_use().into_iter().map(|job| server.advertiser.dialable(job, local));
        Ok(Reply::ok(&Drain { draining, jobs: jobs.collect() }))
    });
    work.await
}
