//! `POST /v1/upgrade`.

use std::os::fd::AsFd;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::ORIGIN;
use axum::http::request::Parts;
use muster_api::UpgradeRequest;

use super::connection::{Connection, Cost};
use super::reply::{Answer, Reply};
use super::request::fields;
use crate::handover::UpgradeError;
use crate::jobs::{Actor, Caller};
use crate::pool::{Member, Unpaired};
use crate::server::{Closed, ServerState};

pub async fn upgrade(
    connection: Connection,
    caller: Caller,
    Actor { token, peer }: Actor,
    State(member): State<Option<Arc<Member>>>,
    head: Parts,
    body: Bytes,
) -> Answer {
    // Any web page can have a browser POST to a loopback address that needs no token.
    if !matches!(caller, Caller::Operator) || head.headers.contains_key(ORIGIN) {
        return Err(Reply::error(
            StatusCode::FORBIDDEN,
            "only the operator may upgrade the server",
        ));
    }
    if head.uri.query().is_some() {
        return Err(Reply::error(StatusCode::BAD_REQUEST, "this path takes no query"));
    }
    let UpgradeRequest { force } = serde_json::from_value(fields(&body)?.into())
        .map_err(|error| Reply::error(StatusCode::BAD_REQUEST, error))?;
    tracing::info!(target: "lifecycle", token, %peer, force, "upgrade requested");
    let unpaired = match &member {
        Some(member) => {
            Some(member.unpair().await.map_err(|it| Reply::error(StatusCode::CONFLICT, it))?)
        }
        None => None,
    };
    let deadline = connection.deadline.clone();
    let work = connection.on_worker(Cost::Lookup, move |server| match deadline.lift() {
        true => hand_over(server, member.as_deref(), unpaired, force),
        false => {
            Err(Reply::error(StatusCode::REQUEST_TIMEOUT, "nobody is left to hear the outcome"))
        }
    });
    work.await
}

fn hand_over(
    server: &ServerState,
    member: Option<&Member>,
    unpaired: Option<Unpaired>,
    force: bool,
) -> Answer {
    let Some((upgrader, listener)) = server.upgrader.get() else {
        return Err(Reply::error(StatusCode::CONFLICT, "this server is part of another program"));
    };
    let mut closed = None;
    let shut_admin = || closed = Some(server.gate.close());
    let membership = member.map(Member::save);
    let outcome = upgrader.upgrade(&server.jobs, listener.as_fd(), membership, force, shut_admin);
    if let Ok(_) | Err(UpgradeError::Unconfirmed(_)) = outcome {
        closed.into_iter().for_each(Closed::commit);
        unpaired.into_iter().for_each(Unpaired::commit);
    }
    let upgraded = outcome.map_err(|error| {
        tracing::error!(target: "lifecycle", %error, "not upgraded");
        let failed = |code| Reply::error_with_code(StatusCode::INTERNAL_SERVER_ERROR, code, &error);
        match error {
            UpgradeError::Refused(_) => Reply::error(StatusCode::CONFLICT, &error),
            UpgradeError::Failed(_) => failed("upgrade_failed"),
            UpgradeError::Unconfirmed(_) => failed("upgrade_unconfirmed"),
        }
    })?;
    Ok(Reply::ok(&upgraded))
}
