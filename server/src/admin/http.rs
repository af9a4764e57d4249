//! The HTTP server's connections, and its bounds on slow and numerous ones.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use super::connection::{Connection, READ_TIMEOUT, Shared};
use super::exchange::{self, Scheme};
use super::handshake;
use super::slots::ConnectionSlots;
use crate::host;
use crate::server::ServerState;

const HEAD_BYTES_MAX: usize = 16 << 10;
/// For a whole connection, so that a client that does not read cannot keep its slot. An upgrade
/// lifts it.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long another server of the pool may send further requests, which spares it handshakes.
const REUSE_TIME: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Not `axum::serve`, which has none of these bounds.
pub async fn serve(
    listener: TcpListener,
    server: Arc<ServerState>,
    shared: Arc<Shared>,
    router: Router,
) {
    let reserved = host::admin_connections_reserved(server.jobs.settings());
    let slots = ConnectionSlots::new(reserved, server.jobs.account.clone());
    loop {
        let (accepted, admitted) = server.gate.admit(|| listener.accept()).await;
        match accepted.and_then(|(stream, peer)| Ok((stream.local_addr()?.ip(), peer, stream))) {
            Ok((local, peer, stream)) => {
                let (slot, deadline) = (Arc::new(slots.take().await), Arc::default());
                let (server, shared, router) = (server.clone(), shared.clone(), router.clone());
                let connection = Connection { server, shared, local, peer, slot, deadline };
                tokio::spawn(async move {
                    serve_within_bounds(stream, &connection, &router).await;
                    drop(admitted);
                });
            }
            Err(error) => {
                drop(admitted);
                tracing::warn!(%error, "cannot accept on the admin address for now");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn serve_within_bounds(stream: TcpStream, connection: &Connection, router: &Router) {
    let peer = connection.peer;
    tokio::select! {
        biased;
        served = serve_connection(stream, connection, router) => {
            if let Err(error) = served {
                tracing::debug!(%peer, %error, "an admin connection failed");
            }
        }
        () = connection.slot.evicted() => {
            tracing::warn!(%peer, "the admin address is full, so its slowest client was closed");
        }
        true = async { sleep(CONNECTION_TIMEOUT).await; connection.deadline.expire() } => {}
    }
}

async fn serve_connection(
    stream: TcpStream,
    connection: &Connection,
    router: &Router,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let tls = connection.server.admin_tls.read().clone();
    match tls {
        Some(config) if handshake::is_begun(&stream).await? => {
            let stream = handshake::accept(stream, config, connection).await?;
            serve_requests(stream, Scheme::Expected, connection, router).await
        }
        Some(_) => serve_requests(stream, Scheme::LacksTls, connection, router).await,
        None => serve_requests(stream, Scheme::Expected, connection, router).await,
    }
}

/// A client gets one request a connection: idle ones would use up the slots that a launch needs.
async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    scheme: Scheme,
    connection: &Connection,
    router: &Router,
) -> io::Result<()> {
    let (opened, is_reused) = (Instant::now(), &AtomicBool::new(false));
    let service = service_fn(|request: hyper::Request<_>| async move {
        let is_from_pool = connection.shared.is_from_pool(request.headers());
        let mut response = exchange::respond(request, scheme, connection, router).await;
        if is_from_pool && opened.elapsed() < REUSE_TIME && connection.server.gate.is_open() {
            is_reused.store(true, Relaxed);
        } else if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response)
    });
    let mut serving = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(READ_TIMEOUT)
            .max_buf_size(HEAD_BYTES_MAX)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
    );
    tokio::select! {
        served = &mut serving => return served.map_err(io::Error::other),
        () = connection.server.gate.closed() => {}
    }
    // An upgrade waits for open connections, and this one may be idle.
    if is_reused.load(Relaxed) {
        serving.as_mut().graceful_shutdown();
    }
    serving.await.map_err(io::Error::other)
}
