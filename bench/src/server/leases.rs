//! Jobs leased through Muster's job API, and ended on drop.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use ipnet::IpNet;
use muster_api::{Job, JobRequest};
use muster_cli::{JobApi, Kind};
use socket2::{Domain, Socket, Type};

pub struct Leases {
    pub api: Arc<JobApi>,
    admitted: Admitted,
    names: BTreeSet<String>,
}

/// Whom the jobs are to admit. A server with tenants admits no plain connection unless it is told.
#[derive(Clone)]
pub enum Admitted {
    Networks(Vec<IpNet>),
    /// This host, if the server turns out to need that. It connects from these, if any are given.
    ThisHost(Vec<IpAddr>),
    /// The job is shared with other hosts, whose addresses we do not know.
    Unknown,
}

impl Leases {
    pub fn new(api: JobApi, admitted: Admitted) -> Self {
        Self { api: Arc::new(api), admitted, names: BTreeSet::new() }
    }

    /// The job with this name, which is created unless it is there.
    pub fn lease(&mut self, name: &str, request: &JobRequest) -> Result<Job> {
        // The tenant's default may be to ask for certificates.
        let mut request = JobRequest { tls: Some(false), ..request.clone() };
        if let Admitted::Networks(networks) = &self.admitted {
            request.networks = networks.iter().map(IpNet::to_string).collect();
        }
        self.adopt(name);
        let job = self.api.create(name, &request);
        let job = job.with_context(|| format!("cannot lease a job from {}", self.api.address()))?;
        match &self.admitted {
            Admitted::ThisHost(sources) if job.closed => {
                self.admitted = Admitted::Networks(own_networks(&job, sources)?);
                self.end(name)?;
                self.lease(name, &request)
            }
            Admitted::Unknown if job.closed => anyhow::bail!(
                "the server's jobs admit only known hosts; give every slice the same --network, \
                 which covers them all"
            ),
            _ => Ok(job),
        }
    }

    /// Takes on the ending of a job that nodes will lease.
    pub fn adopt(&mut self, name: &str) {
        self.names.insert(name.into());
    }

    /// Leaves the job for another slice to end.
    pub fn disown(&mut self, name: &str) {
        self.names.remove(name);
    }

    pub fn end(&mut self, name: &str) -> Result<()> {
        self.disown(name);
        match self.api.end(name) {
            // It has finished, another slice has ended it, or it was never ours to make.
            Err(failure) if matches!(failure.kind, Kind::NotFound | Kind::Denied) => Ok(()),
            outcome => outcome.with_context(|| format!("cannot end the job {name}")),
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        while let Some(name) = self.names.first().cloned() {
            // The server is out of reach, and its idle jobs expire.
            if self.end(&name).is_err() {
                break;
            }
        }
    }
}

/// Those that cover every address from which we may reach the job.
fn own_networks(job: &Job, sources: &[IpAddr]) -> Result<Vec<IpNet>> {
    let server = super::locate(&job.address(), super::LOCATE_TIMEOUT)?;
    // Connecting a datagram socket sends nothing, and shows the address that the route has.
    let socket = Socket::new(Domain::for_address(server), Type::DGRAM, None)?;
    socket.connect(&server.into())?;
    let own = socket.local_addr()?.as_socket().as_ref().map(SocketAddr::ip);
    let own = match own.context("this host has no address that reaches the server")? {
        // Ranks use as many addresses of loopback as they need.
        own @ IpAddr::V4(_) if own.is_loopback() => IpNet::new(own, 8)?.trunc(),
        own => own.into(),
    };
    Ok(sources.iter().copied().map(IpNet::from).chain([own]).collect())
}
