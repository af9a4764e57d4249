//! Putting the parts together.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Instant;

use crate::admin::{self, Admin};
use crate::host;
use crate::jobs::{Charter, Job};
use crate::reactor::{self, DriverKind, Pool};
use crate::settings::{IoChoice, Settings};
use crate::store::{Account, Resource, Scope};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address} ({flag}): {source}{}", bind_advice(source, address))]
    Bind { flag: &'static str, address: SocketAddr, source: io::Error },
    #[error(
        "--io uring was asked for, but io_uring does not work here: {0}. `musterd --check` says how \
         to allow it, and `--io epoll` does without"
    )]
    IoUring(io::Error),
    #[error("cannot start: {0}")]
    Io(#[from] io::Error),
}

fn bind_advice(error: &io::Error, address: &SocketAddr) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!(". `ss -tanp 'sport = :{}'` shows what has the port", address.port())
        }
        _ => String::new(),
    }
}

/// A running server. Dropping it closes every port and connection.
pub struct Server {
    admin: Admin,
    state: Arc<admin::State>,
}

impl Server {
    pub fn start(settings: Settings) -> Result<Self, StartError> {
        let bind_error = |flag, address| move |source| StartError::Bind { flag, address, source };
        let listeners = settings.standing.iter().map(|job| {
            reactor::listen(job.listen, settings.keepalive)
                .map_err(bind_error("--listen", job.listen))
        });
        let listeners: Vec<_> = listeners.collect::<Result<_, _>>()?;
        let admin_listener =
            TcpListener::bind(settings.admin).map_err(bind_error("--admin", settings.admin))?;

        let account = Account::server();
        account.set_limit(Resource::Bytes, Some(settings.memory_max));
        account.set_limit(Resource::Connections, Some(host::descriptors_for_jobs(&settings)));
        let reactors = start_reactors(&settings)?;

        let mut jobs = Vec::new();
        for (index, (standing, (listener, address))) in
            settings.standing.iter().zip(listeners).enumerate()
        {
            let charter = Charter {
                id: index as u64,
                name: address.to_string(),
                address,
                options: standing.options.clone(),
                home: index % settings.reactors,
                reactors: settings.reactors,
                resets_between_launches: settings.standing_reset,
            };
            let job = Arc::new(Job::new(charter, account.child(Scope::Job), Instant::now()));
            reactors.listen(job.clone(), listener);
            tracing::info!(target: "lifecycle", job = job.name(), %address, "listening");
            jobs.push(job);
        }

        let state = Arc::new(admin::State { settings, account, jobs, reactors });
        let admin = Admin::start(admin_listener, state.clone())?;
        tracing::info!(
            target: "lifecycle",
            admin = %admin.address(),
            io = state.reactors.kind().label(),
            reactors = state.settings.reactors,
            "ready"
        );
        Ok(Self { admin, state })
    }

    /// The standing jobs' addresses, in the order of the settings.
    pub fn job_addresses(&self) -> Vec<SocketAddr> {
        self.state.jobs.iter().map(|job| job.charter.address).collect()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin.address()
    }

    pub fn reactors(&self) -> &Pool {
        &self.state.reactors
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.reactors.stop();
    }
}

fn start_reactors(settings: &Settings) -> Result<Pool, StartError> {
    if settings.io != IoChoice::Epoll {
        match Pool::start(settings, DriverKind::Uring) {
            Ok(pool) => return Ok(pool),
            Err(error) if settings.io == IoChoice::Uring => return Err(StartError::IoUring(error)),
            Err(error) => tracing::warn!(
                %error,
                "io_uring does not work here, so serving with epoll; `musterd --check` says why"
            ),
        }
    }
    Ok(Pool::start(settings, DriverKind::Epoll)?)
}
