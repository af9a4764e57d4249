//! The HTTP server, and its bounds on slow, huge and numerous requests.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::reply::Reply;
use super::{State, routes};
use crate::host::DESCRIPTORS_RESERVED;

/// These come out of the reserved descriptors. Further clients wait in the listen backlog.
const CONNECTIONS_MAX: usize = DESCRIPTORS_RESERVED as usize * 3 / 4;
const HEAD_BYTES_MAX: usize = 16 << 10;
const BODY_BYTES_MAX: usize = 64 << 10;
/// For a TLS handshake, for the head of a request, and for its body, each.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// For a whole connection, so that a client that does not read cannot keep its place.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

pub async fn serve(listener: TcpListener, state: Arc<State>) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(place) = places.clone().acquire_owned().await {
        match state.door.admit(|| listener.accept()).await {
            (Ok((stream, _)), visitor) => {
                let served = timeout(CONNECTION_TIMEOUT, serve_connection(stream, state.clone()));
                tokio::spawn(async move {
                    if let Ok(Err(error)) = served.await {
                        tracing::debug!(%error, "an admin connection failed");
                    }
                    drop((place, visitor));
                });
            }
            (Err(error), _) => {
                tracing::warn!(%error, "cannot accept on the admin address for now");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn serve_connection(stream: TcpStream, state: Arc<State>) -> io::Result<()> {
    let local = stream.local_addr()?.ip();
    stream.set_nodelay(true)?;
    let tls = state.tls.read().clone();
    match tls {
        Some(config) => {
            let stream = timeout(READ_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await??;
            serve_request(stream, local, state).await
        }
        None => serve_request(stream, local, state).await,
    }
}

/// One request a connection: idle ones would use up the places that a launch needs.
async fn serve_request(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    local: IpAddr,
    state: Arc<State>,
) -> io::Result<()> {
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_buf_size(HEAD_BYTES_MAX)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service_fn(|it| respond(it, local, state.clone())))
        .await
        .map_err(io::Error::other)
}

async fn respond(
    request: Request<Incoming>,
    local: IpAddr,
    state: Arc<State>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let reply = match timeout(READ_TIMEOUT, Limited::new(body, BODY_BYTES_MAX).collect()).await {
        Ok(Ok(body)) => {
            let request = Request::from_parts(head, body.to_bytes());
            match tokio::task::spawn_blocking(move || routes::handle(&state, &request, local)).await
            {
                Ok(Ok(reply) | Err(reply)) => reply,
                Err(_) => Reply::error(StatusCode::INTERNAL_SERVER_ERROR, "see the server's log"),
            }
        }
        Ok(Err(_)) => {
            let message = format!("the body is cut short, or longer than {BODY_BYTES_MAX} bytes");
            Reply::error(StatusCode::PAYLOAD_TOO_LARGE, message)
        }
        Err(_) => Reply::error(StatusCode::REQUEST_TIMEOUT, "the body came too slowly"),
    };
    Ok(reply.into_response())
}
