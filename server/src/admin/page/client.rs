//! Asking this server's own job API, as the page's reader.

use axum::Router;
use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde::de::DeserializeOwned;
use url::Url;

use crate::admin::reply::{Reply, buffered};
use crate::admin::request::canonical;

pub struct Client {
    pub api: Router,
    /// Of the reader's request, with its token.
    pub head: Parts,
}

impl Client {
    /// `path` is below `/v1`. Names in `query` that have no value are left out.
    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, Option<&str>)],
    ) -> Result<T, Reply> {
        let mut url = Url::parse("http://self/v1").expect("it is a URL");
        url.path_segments_mut().expect("it has a path").extend(path);
        url.query_pairs_mut().extend_pairs(query.iter().filter_map(|&(key, it)| Some((key, it?))));
        let uri = url[url::Position::BeforePath..].parse().and_then(|uri| canonical(&uri));
        let uri = uri.map_err(|error| Reply::error(StatusCode::BAD_REQUEST, error))?;

        let mut head = self.head.clone();
        head.uri = uri;
        let request = Request::from_parts(head, Body::empty());
        let Ok(response) = TowerToHyperService::new(self.api.clone()).call(request).await;
        let reply = Reply::relayed(buffered(response).await);
        match reply.parse() {
            Ok(answer) => Ok(answer),
            Err(_) if !reply.status.is_success() => Err(reply),
            Err(error) => Err(Reply::error(StatusCode::BAD_GATEWAY, error)),
        }
    }
}
