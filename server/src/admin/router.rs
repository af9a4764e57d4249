//! Every route of the admin address. `docs/reference/api.md` is their contract.

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post, put};

use super::pooled::{self, PoolLayer, peers};
use super::reply::{Answer, Reply};
use super::{auth, drain, health, jobs, metrics, overview, page, upgrade};
use crate::pool::{ATTEMPTS_PATH, LAUNCH_PATH, Member, NAME_USE_PATH, PING_PATH, STREAM_PATH};

pub fn router(member: Option<Arc<Member>>) -> Router {
    let api = api(member);
    page::routes(api.clone()).method_not_allowed_fallback(no_such_method).merge(api)
}

fn api(member: Option<Arc<Member>>) -> Router {
    // In a pool, each of these is answered by the server that has the job.
    let mut about_jobs = Router::new()
        .route("/v1/jobs", get(jobs::list))
        .route("/v1/jobs/{name}", put(jobs::create).get(jobs::show).delete(jobs::end))
        .route("/v1/jobs/{name}/why", get(jobs::why))
        .route("/v1/jobs/{name}/roster", get(jobs::roster))
        .route("/v1/jobs/{name}/timeline", get(jobs::timeline))
        .route("/v1/jobs/{name}/credential", get(jobs::credential))
        .route("/v1/jobs/{name}/holds/{hold}", put(jobs::hold).delete(jobs::release));
    if let Some(member) = &member {
        let between_servers = Router::new()
            .route(PING_PATH, get(peers::ping))
            .route(STREAM_PATH, get(peers::stream))
            .route(LAUNCH_PATH, get(peers::launch))
            .route(&format!("{ATTEMPTS_PATH}{{name}}"), get(peers::attempts))
            .route(&format!("{NAME_USE_PATH}{{tenant}}/{{name}}"), get(peers::name_use));
        about_jobs = about_jobs
            .route_layer(from_fn_with_state(PoolLayer::new(member.clone()), pooled::dispatch))
            .merge(between_servers.with_state(member.clone()));
    }
    about_jobs
        .route("/v1/hosts", get(overview::hosts))
        .route("/v1/status", get(overview::status))
        .route("/v1/drain", get(drain::drain).put(drain::drain).delete(drain::drain))
        .route("/v1/upgrade", post(upgrade::upgrade))
        .fallback(no_such_path)
        // A layer covers only what comes before it.
        .layer(from_fn_with_state(member.clone(), peers::check_addressee))
        .route("/healthz", get(health::healthz))
        .route("/readyz", get(health::readyz))
        .route("/metrics", get(metrics::scrape))
        .method_not_allowed_fallback(no_such_method)
        .with_state(member)
}

async fn no_such_path(head: Parts) -> Answer {
    auth::guard_api(&head)?;
    Err(Reply::no_such_path())
}

async fn no_such_method(head: Parts) -> Answer {
    auth::guard_api(&head)?;
    let message = format!("this path does not take {}", head.method);
    Err(Reply::error(StatusCode::METHOD_NOT_ALLOWED, message))
}
