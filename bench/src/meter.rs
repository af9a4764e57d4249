//! What a process has used, and whether it has work left.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use procfs::process::{ClearRefs, Status};

use crate::generator::TimedOut;
use crate::sys;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// One look could fall between two threads that hand work over.
const IDLE_POLLS: u32 = 3;

/// Of the process with this id.
pub struct Meter(pub u32);

/// Where a process stood before a storm.
pub struct Baseline {
    cpu_time: Duration,
    core_wait: Duration,
    resident_bytes: u64,
    descriptors: usize,
    /// By a process that was killed in the storm.
    earlier: Usage,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu_time: Duration,
    pub core_wait: Duration,
    pub memory_growth_bytes: u64,
    pub memory_before_bytes: u64,
}

impl Baseline {
    /// Makes it the baseline of a new process, which goes on from one that has `used` so much.
    pub fn carry_over(&mut self, used: Usage) {
        (self.cpu_time, self.core_wait, self.earlier) = (Duration::ZERO, Duration::ZERO, used);
    }
}

impl Meter {
    pub fn baseline(&self) -> Result<Baseline> {
        let reset = self.entry()?.clear_refs(ClearRefs::PeakRSS);
        reset.context("cannot reset the server's peak memory")?;
        Ok(Baseline {
            resident_bytes: self.memory_bytes(|it| it.vmrss)?,
            descriptors: self.entry()?.fd_count()?,
            core_wait: self.core_wait()?,
            cpu_time: self.cpu_time()?,
            earlier: Usage::default(),
        })
    }

    pub fn usage_since(&self, baseline: &Baseline) -> Result<Usage> {
        let (earlier, peak_bytes) = (baseline.earlier, self.memory_bytes(|it| it.vmhwm)?);
        let growth_bytes = peak_bytes.saturating_sub(baseline.resident_bytes);
        Ok(Usage {
            cpu_time: earlier.cpu_time + (self.cpu_time()? - baseline.cpu_time),
            core_wait: earlier.core_wait + self.core_wait()?.saturating_sub(baseline.core_wait),
            memory_growth_bytes: growth_bytes.max(earlier.memory_growth_bytes),
            memory_before_bytes: baseline.resident_bytes,
        })
    }

    /// Waits until all its threads sleep, and it has closed whatever it opened since `baseline`.
    pub fn settle(&self, baseline: Option<&Baseline>, deadline: Instant) -> Result<()> {
        let descriptors_max = baseline.map_or(usize::MAX, |baseline| baseline.descriptors);
        let is_calm = || Ok(self.entry()?.fd_count()? <= descriptors_max && self.is_asleep()?);
        await_calm(is_calm, deadline, "while the server was still busy, or holding connections")
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(sys::process_cpu_time(self.0)?)
    }

    pub fn is_asleep(&self) -> Result<bool> {
        // A thread may end while we look.
        for thread in self.entry()?.tasks()?.flatten().flat_map(|thread| thread.stat()) {
            match thread.state {
                'R' | 'D' => return Ok(false),
                'Z' => bail!("the server or a relay has died"),
                _ => {}
            }
        }
        Ok(true)
    }

    /// How long its threads have been ready to run and had no core. Zero if the kernel does not say.
    fn core_wait(&self) -> Result<Duration> {
        let threads = self.entry()?.tasks()?.flatten().flat_map(|thread| thread.schedstat());
        Ok(Duration::from_nanos(threads.map(|thread| thread.run_delay).sum()))
    }

    fn memory_bytes(&self, kibibytes: fn(Status) -> Option<u64>) -> Result<u64> {
        Ok(kibibytes(self.entry()?.status()?).context("cannot read the server's memory")? << 10)
    }

    fn entry(&self) -> Result<procfs::process::Process> {
        Ok(procfs::process::Process::new(self.0.cast_signed())?)
    }
}

/// Waits until `is_calm` holds several times running. `otherwise` says what a time-out means.
pub fn await_calm(
    is_calm: impl Fn() -> Result<bool>,
    deadline: Instant,
    otherwise: &str,
) -> Result<()> {
    let mut idle_polls = 0;
    while idle_polls < IDLE_POLLS {
        if Instant::now() >= deadline {
            bail!(TimedOut(otherwise.into()));
        }
        std::thread::sleep(POLL_INTERVAL);
        idle_polls = if is_calm()? { idle_polls + 1 } else { 0 };
    }
    Ok(())
}
