//! The command that starts a Muster server, and the files that it needs for one run.

use std::fs;
use std::net::TcpListener;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use musterd::host::ephemeral_ports;
use tempfile::TempDir;

use super::{MusterSpec, StartOptions};
use crate::built_in;

const HOST: &str = "127.0.0.1";
/// Below the default `job_ports`.
const LASTING_PORTS: Range<u16> = 10_000..20_000;

pub struct Musterd {
    spec: MusterSpec,
    options: StartOptions,
    /// A server finds the journals of an earlier one only at the same admin address.
    admin_port: u16,
    /// For its journals and its certificate.
    folder: TempDir,
}

impl Musterd {
    pub fn new(spec: &MusterSpec, options: &StartOptions) -> Result<Self> {
        let folder = TempDir::new().context("cannot make a folder for the server in TMPDIR")?;
        let admin_port = if options.will_restart { lasting_port()? } else { 0 };
        let musterd = Self { spec: spec.clone(), options: options.clone(), admin_port, folder };
        if let Some(certificate) = musterd.certificate() {
            let made = rcgen::generate_simple_self_signed([HOST.into()])?;
            fs::write(certificate, made.cert.pem())?;
            fs::write(musterd.key(), made.signing_key.serialize_pem())?;
        }
        Ok(musterd)
    }

    /// It signs itself, so it is the authority too.
    pub fn certificate(&self) -> Option<PathBuf> {
        self.options.has_tls.then(|| self.folder.path().join("server.pem"))
    }

    fn key(&self) -> PathBuf {
        self.folder.path().join("server.key")
    }

    pub fn command(&self) -> Result<Command> {
        let spec = &self.spec;
        let mut command = built_in::musterd(spec.path.as_deref())?;
        command
            .args(["--listen", &format!("{HOST}:0")])
            .args(["--admin", &format!("{HOST}:{}", self.admin_port)])
            .args(["--log-format", "json", "--log-level", "info"])
            .args(["--io", &spec.io.unwrap_or(self.options.io).spelling()])
            .args(["--expect-ranks", &self.options.ranks.to_string()])
            .args(spec.reactors.map(|count| format!("--reactors={count}")));
        if let Some(certificate) = self.certificate() {
            command.arg("--admin-tls").arg("--tls-cert").arg(certificate);
            command.arg("--tls-key").arg(self.key());
        }
        // A variable, since a build with no journal would refuse the flag. With no folder, a server
        // whose admin port is 0 keeps none.
        match self.options.is_journaled {
            true => command.env("MUSTER_STATE_DIR", self.folder.path()),
            false => command.env_remove("MUSTER_STATE_DIR"),
        };
        Ok(command)
    }
}

/// A free port that no node's connection can take while the server is away.
fn lasting_port() -> Result<u16> {
    let ephemeral = ephemeral_ports();
    let mut ports = Vec::from_iter(LASTING_PORTS);
    ports.retain(|port| !ephemeral.as_ref().is_some_and(|it| it.contains(port)));
    fastrand::shuffle(&mut ports);
    ports.into_iter().find(|&port| TcpListener::bind((HOST, port)).is_ok()).with_context(|| {
        format!(
            "no port of {LASTING_PORTS:?} is free and outside the ephemeral range; try --isolate"
        )
    })
}
