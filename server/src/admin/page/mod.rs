//! The status page. `docs/guide/status-page.md` describes it.
//!
//! `/` is the same for everyone. Its script asks `/page/view` for what to show, with the token in a
//! header. A view is made only of the job API's answers, so it shows what that token may see.

mod charts;
mod client;
mod job;
mod overview;
mod words;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::get;
use maud::{DOCTYPE, html};
use serde::Deserialize;

use super::auth::Identity;
use super::reply::Reply;
use crate::jobs::Caller;
use client::Client;

/// No script but our own can run, even if a name were ever written as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'";
const HTML: &str = "text/html; charset=utf-8";

/// What follows `#` in the page's address.
#[derive(Default, Deserialize)]
#[serde(default)]
struct View {
    job: Option<String>,
    tenant: Option<String>,
    id: Option<String>,
    /// Part of a job's name, or within a job of a host's.
    find: Option<String>,
}

pub fn routes(api: Router) -> Router {
    let file = |kind, text: &'static str| get(move || async move { served_as(kind, text) });
    Router::new()
        .route("/", get(frame))
        .route("/page/style.css", file("text/css; charset=utf-8", include_str!("style.css")))
        .route("/page/script.js", file("text/javascript; charset=utf-8", include_str!("script.js")))
        .route("/page/view", get(view))
        .with_state(api)
}

fn served_as(kind: &'static str, body: impl IntoResponse) -> impl IntoResponse {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, body)
}

async fn frame(head: Parts) -> impl IntoResponse {
    let needs_token = Identity::in_request(&head).caller().is_err();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Muster" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page/style.css";
                script src="page/script.js" defer {}
            }
            body data-needs-token[needs_token] {
                header {
                    a #home href="#" { "Muster" }
                    input #find type="search" aria-label="Find" hidden;
                    button #forget type="button" hidden { "Forget token" }
                }
                p #notice role="alert" hidden {}
                form #sign-in hidden {
                    label for="token" { "This server needs a token" }
                    // With no name, it is in no URL even if the form is sent.
                    input #token type="password" autocomplete="off" required;
                    button { "Show jobs" }
                }
                main #view {}
                noscript { "This page needs JavaScript. The muster command shows the same." }
            }
        }
    };
    served_as(HTML, page.into_string())
}

async fn view(
    State(api): State<Router>,
    _: Caller,
    Query(view): Query<View>,
    head: Parts,
) -> Result<impl IntoResponse, Reply> {
    let client = Client { api, head };
    let markup = match &view.job {
        Some(name) => job::show(&client, name, &view).await?,
        None => overview::show(&client, &view).await?,
    };
    Ok(served_as(HTML, markup.into_string()))
}
