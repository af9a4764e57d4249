//! The admin address: metrics, health and the job API. `router.rs` lists the routes.
//!
//! One thread serves it, and also runs housekeeping and the pool. That thread never blocks: it
//! leaves the registry to the server's workers.

mod actor;
mod auth;
mod connection;
mod drain;
mod exchange;
mod exposition;
mod handshake;
mod health;
mod http;
mod job_metrics;
mod jobs;
mod launch_tokens;
mod metrics;
mod overview;
mod page;
mod pooled;
mod refusals;
mod reply;
mod request;
mod router;
mod slots;
mod upgrade;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::sync::oneshot;

pub use metrics::install_recorder;

use crate::pool::Member;
use crate::server::{ServerState, run_housekeeping};

/// Only the pool looks names up. More look-ups than this wait, and time out as the peer would.
const RESOLVER_THREADS_MAX: usize = 16;

pub struct Admin {
    address: SocketAddr,
    /// Dropping the sender stops the thread.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Admin {
    /// `member` is `None` on a server that stands alone.
    pub fn start(
        listener: TcpListener,
        server: Arc<ServerState>,
        member: Option<Arc<Member>>,
    ) -> io::Result<Self> {
        let address = listener.local_addr()?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(RESOLVER_THREADS_MAX)
            .thread_name("resolver")
            .build()?;
        // The standard library's backlog of 128 is too short for every node of a launch at once.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };

        let shared = Arc::new(connection::Shared::new(member.clone())?);
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("admin".into()).spawn(move || {
            let router = router::router(member.clone());
            runtime.spawn(http::serve(listener, server.clone(), shared, router));
            runtime.spawn(run_housekeeping(server));
            match member {
                Some(member) => runtime.block_on(member.run_until(stopped)),
                None => drop(runtime.block_on(stopped)),
            }
            runtime.shutdown_background();
        })?;
        Ok(Self { address, running: Some((stop, thread)) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn stop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        self.stop();
    }
}
