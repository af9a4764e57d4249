//! The server of one run: started for it, or already running.

mod leases;
mod log;
mod musterd;
mod process;
mod spec;

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_api::JobRequest;
use muster_cli::{JobApi, ServerFlags};

pub use self::leases::Admitted;
use self::leases::Leases;
use self::musterd::Musterd;
use self::process::Process;
pub use self::spec::{Kind, MusterSpec, Spec};
use crate::arguments::Access;
use crate::driver::{Driver, IoChoice};
use crate::host::Cpus;
use crate::meter::Meter;

const STOCK_PROGRAM: &str = include_str!("stock.py");
/// For a leased job's port, whose server has just answered.
const LOCATE_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Server {
    /// The store that needs no lease. `None` for a target that is given by its admin address.
    pub standing: Option<SocketAddr>,
    pub driver: Option<Driver>,
    /// Before `process`, so that they are ended while it lives.
    pub leases: Option<Leases>,
    /// `None` for a target.
    pub process: Option<Process>,
    /// How to start it again. After `process`, so that its folder outlasts that.
    musterd: Option<Musterd>,
    options: StartOptions,
}

/// How to start or reach a server, where its [`Spec`] is silent.
#[derive(Clone)]
pub struct StartOptions {
    pub io: IoChoice,
    pub cpus: Cpus,
    pub ranks: u32,
    pub timeout: Duration,
    pub is_journaled: bool,
    pub has_tls: bool,
    pub will_restart: bool,
    pub access: Access,
    pub admitted: Admitted,
}

impl Server {
    pub fn open(spec: &Spec, options: StartOptions) -> Result<Self> {
        let (standing, driver, leases, process, musterd) = Default::default();
        let mut server = Self { standing, driver, leases, process, musterd, options };
        let api = match &spec.kind {
            Kind::Running { address, admin } => {
                let locate = |address: &String| locate(address, server.options.timeout);
                server.standing = address.as_ref().map(locate).transpose()?;
                admin.as_ref().map(|admin| JobApi::new(&server.options.access.flags(admin)))
            }
            Kind::Stock { python } => {
                let mut command = Command::new(python);
                command.args(["-c", STOCK_PROGRAM]);
                // PyTorch would ask DNS for the name of its own address, and warn if it got none.
                command.env("RES_OPTIONS", "attempts:0").env("TORCH_CPP_LOG_LEVEL", "ERROR");
                server.start(command)?;
                None
            }
            Kind::Muster(spec) => {
                let musterd = Musterd::new(spec, &server.options)?;
                let admin = server.start(musterd.command()?)?;
                let admin = admin.context("the server did not give its admin address")?;
                let ca = musterd.certificate();
                let url = format!("{}://{admin}", if ca.is_some() { "https" } else { "http" });
                let flags = ServerFlags { ca, tenant: None, ..server.options.access.flags(&url) };
                server.musterd = Some(musterd);
                Some(JobApi::of_own_server(&flags))
            }
        };
        let admitted = server.options.admitted.clone();
        server.leases = api.transpose()?.map(|api| Leases::new(api, admitted));
        Ok(server)
    }

    /// Returns its admin address.
    fn start(&mut self, command: Command) -> Result<Option<SocketAddr>> {
        let (process, announced) =
            Process::start(command, self.options.cpus, self.options.timeout)?;
        (self.process, self.standing) = (Some(process), Some(announced.address));
        self.driver = announced.driver;
        Ok(announced.admin)
    }

    /// `None` for a target.
    pub fn meter(&self) -> Option<Meter> {
        self.process.as_ref().map(Process::meter)
    }

    /// Waits for the process that was killed, and starts another on its state folder.
    pub fn start_again(&mut self) -> Result<()> {
        self.process = None;
        let musterd = self.musterd.as_ref().context("only Muster can be restarted")?;
        self.start(musterd.command()?).context("cannot start the server again")?;
        Ok(())
    }

    /// A job of its own where the server leases them. Elsewhere, jobs share the one store.
    pub fn job_address(&mut self, name: &str, request: &JobRequest) -> Result<SocketAddr> {
        let Some(leases) = &mut self.leases else {
            return self.standing.context("the target has no address");
        };
        let job = leases.lease(name, request)?;
        match self.standing {
            Some(standing) => Ok(SocketAddr::new(standing.ip(), job.port)),
            None => locate(&job.address(), LOCATE_TIMEOUT),
        }
    }
}

/// The first of a target's addresses that listens. Finding it once keeps look-ups out of the
/// timings, and a mistyped target from being dialled by every rank until the time-out.
pub fn locate(target: &str, timeout: Duration) -> Result<SocketAddr> {
    let find = || {
        let addresses = Vec::from_iter(target.to_socket_addrs()?);
        let mut failure = std::io::Error::other("the name has no address");
        for address in &addresses {
            match TcpStream::connect_timeout(address, timeout / addresses.len() as u32) {
                Ok(_) => return Ok(*address),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    };
    find().with_context(|| format!("cannot reach the target {target}"))
}
