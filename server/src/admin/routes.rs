//! Which path does what.

use std::fmt::Display;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::{State, metrics};

pub struct Reply {
    status: StatusCode,
    content_type: &'static str,
    body: String,
}

impl Reply {
    fn text(status: StatusCode, body: String) -> Self {
        Self { status, content_type: "text/plain; version=0.0.4; charset=utf-8", body }
    }

    /// `code` is for programs, and `message` for people.
    pub fn error(status: StatusCode, code: &str, message: impl Display) -> Self {
        let body = serde_json::json!({ "error": { "code": code, "message": message.to_string() } });
        Self { status, content_type: "application/json", body: format!("{body}\n") }
    }

    pub fn into_response(self) -> Response<Full<Bytes>> {
        let mut response = Response::new(Full::from(self.body));
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(self.content_type));
        response
    }
}

pub fn handle(state: &State, request: &Request<Bytes>) -> Reply {
    let reads = matches!(*request.method(), Method::GET | Method::HEAD);
    match request.uri().path() {
        "/metrics" if reads => Reply::text(StatusCode::OK, metrics::render(state)),
        "/healthz" | "/readyz" if reads => health(state),
        "/metrics" | "/healthz" | "/readyz" => {
            Reply::error(StatusCode::METHOD_NOT_ALLOWED, "bad_request", "this path takes GET")
        }
        _ => Reply::error(StatusCode::NOT_FOUND, "not_found", "there is no such path"),
    }
}

/// The admin address opens only once every job's port is bound, so healthy means ready too.
fn health(state: &State) -> Reply {
    match state.reactors.reports().iter().position(Option::is_none) {
        None => Reply::text(StatusCode::OK, "ok\n".into()),
        Some(reactor) => {
            let message = format!("reactor {reactor} does not answer\n");
            Reply::text(StatusCode::SERVICE_UNAVAILABLE, message)
        }
    }
}
