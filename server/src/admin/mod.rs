//! The admin address: metrics and health over HTTP, on a thread of its own. Housekeeping runs on
//! the same thread, so that nothing slow is left to a reactor.

mod exposition;
mod http;
mod metrics;
mod routes;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

pub use metrics::install_recorder;

use crate::jobs::Job;
use crate::reactor::Pool;
use crate::settings::Settings;
use crate::store::Account;

/// Handlers wait on reactors and walk key maps, so they run on threads of their own.
const HANDLER_THREADS_MAX: usize = 8;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

pub struct State {
    pub settings: Settings,
    pub account: Arc<Account>,
    pub jobs: Vec<Arc<Job>>,
    pub reactors: Pool,
}

pub struct Admin {
    address: SocketAddr,
    /// Dropping the sender stops the thread.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Admin {
    pub fn start(listener: TcpListener, state: Arc<State>) -> io::Result<Self> {
        let address = listener.local_addr()?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(HANDLER_THREADS_MAX)
            .thread_name("admin-handler")
            .build()?;
        // The standard library's backlog of 128 is too short for every node of a launch at once.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;

        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("admin".into()).spawn(move || {
            runtime.spawn(http::serve(listener, state.clone()));
            runtime.spawn(keep_house(state));
            runtime.block_on(stopped).ok();
            runtime.shutdown_background();
        })?;
        Ok(Self { address, running: Some((stop, thread)) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

async fn keep_house(state: Arc<State>) {
    loop {
        tokio::time::sleep(HOUSEKEEPING_INTERVAL.min(state.settings.standing_idle)).await;
        let state = state.clone();
        let sweep = move || {
            for job in &state.jobs {
                job.clear_if_idle(state.settings.standing_idle, Instant::now());
                job.free_retired_stores();
            }
        };
        tokio::task::spawn_blocking(sweep).await.ok();
    }
}
