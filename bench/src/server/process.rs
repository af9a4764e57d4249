//! A server's process, and what it has used.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::log::{self, Announcement};
use crate::generator::TimedOut;
use crate::host::{Cpus, core_wait, memory_bytes, thread_state};
use crate::sys;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// One look could fall between two threads that hand work over.
const IDLE_POLLS: u32 = 3;

/// Killed on drop.
pub struct Process(Child);

/// Where a process stood before a storm.
pub struct Baseline {
    cpu_time: Duration,
    core_wait: Duration,
    resident_bytes: u64,
    descriptors: u64,
}

pub struct Usage {
    pub cpu_time: Duration,
    pub core_wait: Duration,
    pub memory_growth_bytes: u64,
}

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

    pub fn baseline(&self) -> Result<Baseline> {
        fs::write(self.path("clear_refs"), "5").context("cannot reset the server's peak memory")?;
        Ok(Baseline {
            resident_bytes: self.memory_bytes("VmRSS")?,
            descriptors: self.descriptors()?,
            core_wait: self.core_wait()?,
            cpu_time: sys::process_cpu_time(self.0.id())?,
        })
    }

    pub fn usage_since(&self, baseline: &Baseline) -> Result<Usage> {
        Ok(Usage {
            cpu_time: sys::process_cpu_time(self.0.id())? - baseline.cpu_time,
            core_wait: self.core_wait()?.saturating_sub(baseline.core_wait),
            memory_growth_bytes: self
                .memory_bytes("VmHWM")?
                .saturating_sub(baseline.resident_bytes),
        })
    }

    /// Waits until all its threads sleep, and it has closed whatever it opened since `baseline`.
    pub fn settle(&self, baseline: Option<&Baseline>, deadline: Instant) -> Result<()> {
        let descriptors_max = baseline.map_or(u64::MAX, |baseline| baseline.descriptors);
        let mut idle_polls = 0;
        while idle_polls < IDLE_POLLS {
            if Instant::now() >= deadline {
                bail!(TimedOut("while the server was still busy, or holding connections".into()));
            }
            std::thread::sleep(POLL_INTERVAL);
            let is_idle = self.descriptors()? <= descriptors_max && self.is_asleep()?;
            idle_polls = if is_idle { idle_polls + 1 } else { 0 };
        }
        Ok(())
    }

    fn is_asleep(&self) -> Result<bool> {
        for thread in fs::read_dir(self.path("task"))? {
            // A thread may end while we look.
            let stat = fs::read_to_string(thread?.path().join("stat")).unwrap_or_default();
            match thread_state(&stat) {
                Some('R' | 'D') => return Ok(false),
                Some('Z') => bail!("the server has died"),
                _ => {}
            }
        }
        Ok(true)
    }

    fn core_wait(&self) -> Result<Duration> {
        fs::read_dir(self.path("task"))?.map(|thread| Ok(core_wait(&thread?.path()))).sum()
    }

    fn descriptors(&self) -> Result<u64> {
        // From Linux 6.2 the directory's size is the count, which spares listing it.
        Ok(match fs::metadata(self.path("fd"))?.len() {
            0 => fs::read_dir(self.path("fd"))?.count() as u64,
            count => count,
        })
    }

    fn memory_bytes(&self, name: &str) -> Result<u64> {
        let status = fs::read_to_string(self.path("status"))?;
        memory_bytes(&status, name).context("cannot read the server's memory")
    }

    fn path(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.0.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has gone already.
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
