//! Who is asking. A handler that takes a [`Caller`] runs only for a token from the settings.

use std::net::IpAddr;

use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};

use super::reply::Reply;
use crate::jobs::{Caller, LaunchToken, Tenants};
use crate::server::Requester;

/// What a request's token stands for.
#[derive(Clone)]
pub enum Identity {
    Caller(Caller),
    MetricsReader,
    /// `launch_tokens.rs` turns a false one into `Unknown` before any handler runs.
    Launch(LaunchToken),
    Unknown,
    Missing,
}

impl Identity {
    pub fn of(headers: &HeaderMap, tenants: &Tenants) -> Self {
        let token = bearer(headers);
        match (tenants.identify(token), token) {
            (Some(caller), _) => Self::Caller(caller),
            (None, None) => Self::Missing,
            (None, Some(token)) if tenants.is_metrics_token(token) => Self::MetricsReader,
            (None, Some(token)) => LaunchToken::parse(token).map_or(Self::Unknown, Self::Launch),
        }
    }

    pub fn in_request(head: &Parts) -> &Self {
        head.extensions.get().expect("`exchange.rs` gives every request one")
    }

    pub fn requester(&self, peer: IpAddr) -> Requester {
        match self {
            Self::Caller(caller) => caller.into(),
            Self::MetricsReader => Requester::Operator,
            Self::Launch(_) | Self::Unknown => Requester::Stranger,
            Self::Missing => Requester::Host(peer),
        }
    }

    pub fn caller(&self) -> Result<Caller, Reply> {
        let (status, cause) = match self {
            Self::Caller(caller) => return Ok(caller.clone()),
            Self::MetricsReader => (StatusCode::FORBIDDEN, "this token may only read /metrics"),
            Self::Launch(_) => {
                (StatusCode::FORBIDDEN, "a launch token reaches only its own job and its rounds")
            }
            Self::Unknown => (StatusCode::UNAUTHORIZED, "the token is not known"),
            Self::Missing => (StatusCode::UNAUTHORIZED, "this server needs a token"),
        };
        Err(Reply::error(status, cause))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Reply;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Reply> {
        Identity::in_request(head).caller()
    }
}

/// Under `/v1/`, a stranger is not even told which routes there are.
pub fn guard_api(head: &Parts) -> Result<(), Reply> {
    if head.uri.path().starts_with("/v1/") {
        Identity::in_request(head).caller()?;
    }
    Ok(())
}

/// Whose series a scrape gets. With `None` it names no tenant and no job, so anyone may read it.
pub fn metrics_reader(head: &Parts) -> Result<Option<Caller>, Reply> {
    match Identity::in_request(head) {
        Identity::MetricsReader => Ok(Some(Caller::Operator)),
        Identity::Missing if !head.headers.contains_key(AUTHORIZATION) => Ok(None),
        identity => identity.caller().map(Some),
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let header = headers.get(AUTHORIZATION)?;
    let (scheme, token) = header.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}
