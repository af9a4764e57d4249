//! The admin address: metrics, health and the job API, on a thread of its own. Housekeeping runs
//! here too, so that nothing slow is left to a reactor.

mod advertiser;
mod api;
mod door;
mod drain;
mod exposition;
mod http;
mod job_metrics;
mod metrics;
mod places;
mod reply;
mod routes;
mod upgrade;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::RwLock;
use rustls::ServerConfig;
use tokio::sync::oneshot;

pub use metrics::install_recorder;

use advertiser::Advertiser;
use door::Door;

use crate::handover::Upgrader;
use crate::jobs::Registry;
use crate::reactor::{Health, Pool};
use crate::settings::Settings;
use crate::tls::Credentials;

/// Handlers wait on reactors and walk key maps, so they run on threads of their own.
const HANDLER_THREADS_MAX: usize = 8;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

pub struct State {
    pub jobs: Registry<Pool>,
    pub door: Door,
    /// With the listener to hand over. A server inside another program has none.
    pub upgrader: OnceLock<(Arc<Upgrader>, TcpListener)>,
    advertiser: Advertiser,
    tls: RwLock<Option<Arc<ServerConfig>>>,
}

impl State {
    pub fn new(jobs: Registry<Pool>) -> Self {
        let (door, upgrader, tls) = Default::default();
        Self { advertiser: Advertiser::new(jobs.settings()), jobs, door, upgrader, tls }
    }

    /// Puts in force those settings that can change while the server runs.
    pub fn apply(&self, settings: &Settings, credentials: Credentials) {
        self.jobs.tenants.apply(settings, &credentials);
        if self.jobs.settings().admin_tls && credentials.admin.is_some() {
            *self.tls.write() = credentials.admin;
        }
    }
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
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };

        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("admin".into()).spawn(move || {
            runtime.spawn(http::serve(listener, state.clone()));
            runtime.spawn(watch_reactors(state.jobs.host.health()));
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

/// Apart from housekeeping, which a wedged reactor can hold up until it has been found out.
async fn watch_reactors(health: Health) {
    loop {
        tokio::time::sleep(HOUSEKEEPING_INTERVAL).await;
        health.check().ok();
    }
}

async fn keep_house(state: Arc<State>) {
    loop {
        tokio::time::sleep(HOUSEKEEPING_INTERVAL).await;
        let state = state.clone();
        let sweep = move || state.door.pass().map(|_pass| state.jobs.sweep());
        tokio::task::spawn_blocking(sweep).await.ok();
    }
}
