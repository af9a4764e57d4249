//! The HTTP server, and its bounds on slow, huge and numerous requests.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::State;
use super::routes::{self, Reply};
use crate::host::DESCRIPTORS_RESERVED;

/// These come out of the reserved descriptors. Further clients wait in the listen backlog.
const CONNECTIONS_MAX: usize = DESCRIPTORS_RESERVED as usize * 3 / 4;
const HEAD_BYTES_MAX: usize = 16 << 10;
const BODY_BYTES_MAX: usize = 64 << 10;
/// For the head of a request, and again for its body.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// For a whole connection, so that a client that does not read cannot keep its place.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

pub async fn serve(listener: TcpListener, state: Arc<State>) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let served = timeout(CONNECTION_TIMEOUT, serve_connection(stream, state.clone()));
                tokio::spawn(async move {
                    served.await.ok();
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept on the admin address for now");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

/// One request a connection: idle ones would use up the places that a launch needs.
async fn serve_connection(stream: TcpStream, state: Arc<State>) {
    let service = service_fn(|request| respond(request, state.clone()));
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_buf_size(HEAD_BYTES_MAX)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = served.await {
        tracing::debug!(%error, "an admin connection failed");
    }
}

async fn respond(
    request: Request<Incoming>,
    state: Arc<State>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let reply = match timeout(READ_TIMEOUT, Limited::new(body, BODY_BYTES_MAX).collect()).await {
        Ok(Ok(body)) => {
            let request = Request::from_parts(head, body.to_bytes());
            let handled = tokio::task::spawn_blocking(move || routes::handle(&state, &request));
            handled.await.unwrap_or_else(|_| {
                Reply::error(StatusCode::INTERNAL_SERVER_ERROR, "internal", "see the server's log")
            })
        }
        Ok(Err(_)) => {
            let message = format!("the body is cut short, or longer than {BODY_BYTES_MAX} bytes");
            Reply::error(StatusCode::PAYLOAD_TOO_LARGE, "bad_request", message)
        }
        Err(_) => {
            Reply::error(StatusCode::REQUEST_TIMEOUT, "bad_request", "the body came too slowly")
        }
    };
    Ok(reply.into_response())
}
