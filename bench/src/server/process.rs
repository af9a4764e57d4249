//! A server's process.

use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::log::{self, Announcement};
use crate::host::Cpus;
use crate::meter::Meter;
use crate::sys;

/// Killed on drop.
pub struct Process(Child);

impl Process {
    /// Call on the main thread: the server dies with the thread that started it.
    pub fn start(
        mut command: Command,
        cpus: Cpus,
        timeout: Duration,
    ) -> Result<(Self, Announcement)> {
        sys::tie_to_this_thread(&mut command, cpus.0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let child = command.spawn();
        let mut process =
            Self(child.with_context(|| format!("cannot run {}", command.get_program().display()))?);

        let stderr = process.0.stderr.take().expect("stderr is piped");
        let (announce, announced) = mpsc::channel();
        std::thread::spawn(move || log::follow(stderr, &announce));
        match announced.recv_timeout(timeout) {
            Ok(announcement) => Ok((process, announcement)),
            Err(RecvTimeoutError::Timeout) => bail!("timed out while the server was starting"),
            Err(RecvTimeoutError::Disconnected) => bail!("the server ended before it was ready"),
        }
    }

    pub fn meter(&self) -> Meter {
        Meter(self.0.id())
    }

    /// With SIGKILL. It may not have ended yet when this returns.
    pub fn kill(&mut self) -> Result<()> {
        self.0.kill().context("cannot kill the server")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has gone already.
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
