//! Sets of cores.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy, Debug)]
pub struct Cpus(pub CpuSet);

impl Cpus {
    pub fn of_this_thread() -> Result<Self> {
        Ok(Self(sched_getaffinity(None)?))
    }

    /// Threads that this one starts later inherit it.
    pub fn confine_this_thread(self) -> Result<()> {
        Ok(sched_setaffinity(None, &self.0)?)
    }

    pub fn numbers(self) -> Vec<usize> {
        (0..CpuSet::MAX_CPU).filter(|&cpu| self.0.is_set(cpu)).collect()
    }
}

/// As in `0-3,8`.
impl FromStr for Cpus {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (usable, mut set) = (Self::of_this_thread()?.numbers(), CpuSet::new());
        for range in text.split(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let ends = low.parse::<usize>().ok().zip(high.parse().ok());
            let (low, high) =
                ends.filter(|(low, high)| low <= high).context("write it as 0-3,8")?;
            for cpu in low..=high {
                ensure!(usable.contains(&cpu), "core {cpu} is not among the usable {usable:?}");
                set.set(cpu);
            }
        }
        Ok(Self(set))
    }
}
