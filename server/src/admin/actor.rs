//! Who the log says has asked for something.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use super::auth::{Identity, bearer};
use super::connection::Connection;
use crate::jobs::Actor;

/// Has the caller's address, in a request that a server of the pool passes on.
pub const CALLER_HEADER: &str = "muster-caller";

impl<S: Sync> FromRequestParts<S> for Actor {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let Connection { server, shared, peer, .. } = Connection::of(head);
        let token = match Identity::in_request(head) {
            Identity::Launch(token) => Some(format!("launch/{}", token.id)),
            _ => bearer(&head.headers).and_then(|token| server.jobs.tenants.name_of(token)),
        };
        let passed_on =
            head.headers.get(CALLER_HEADER).filter(|_| shared.is_from_pool(&head.headers));
        let peer = passed_on.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(*peer);
        Ok(Self { token: token.unwrap_or("none".into()), peer })
    }
}
