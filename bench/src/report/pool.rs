//! The answer to "what cores and memory does a pool of so many such jobs need?".

use serde::{Deserialize, Serialize};

use super::sections::{MIB, figure};
use super::{Case, Outcome};

/// A standby's copy is one to three times its job, so the job and its copy are up to four times.
const WITH_A_COPY_MAX: f64 = 4.0;

/// For one case and one server.
#[derive(Serialize, Deserialize)]
pub struct Pool {
    #[serde(flatten)]
    pub case: Case,
    pub server: String,
    pub pool_jobs: u32,
    /// The time in which they are to be ready, if all start at once.
    pub within_seconds: f64,
    pub needs: Option<Needs>,
    /// Why there are no `needs`, and what to do.
    pub no_projection: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub job_cpu_seconds: f64,
    pub job_memory_bytes: f64,
    pub cores: f64,
    pub memory_bytes: f64,
}

impl Pool {
    pub fn new(outcome: &Outcome, pool_jobs: u32, within_seconds: f64) -> Self {
        let needs = needs(outcome, pool_jobs.into(), within_seconds);
        Self {
            case: outcome.case,
            server: outcome.server.clone(),
            pool_jobs,
            within_seconds,
            needs: needs.ok(),
            no_projection: needs.err().map(Into::into),
        }
    }

    pub(super) fn question(&self) -> String {
        let Self { case, server, pool_jobs, .. } = self;
        let (ranks, scenario) = (case.ranks, case.scenario);
        format!("What do {pool_jobs} jobs of {ranks} ranks need on {server}, going by {scenario}?")
    }

    /// Each with its label.
    pub(super) fn answers(&self) -> Vec<(&'static str, String)> {
        let Some(needs) = self.needs else {
            let why = self.no_projection.as_deref().unwrap_or_default();
            return vec![("Projected", format!("Nothing. {why}"))];
        };
        let mebibytes = |bytes: f64| figure(bytes / MIB);
        let measured = format!(
            "Each job took {} ms of the server's CPU and {} MiB of its memory.",
            figure(needs.job_cpu_seconds * 1e3),
            mebibytes(needs.job_memory_bytes)
        );
        let cores = format!(
            "{}, for all to start at once and be ready within {} s. That is {} s of CPU.",
            needs.cores,
            self.within_seconds,
            figure(needs.job_cpu_seconds * f64::from(self.pool_jobs))
        );
        let jobs_bytes = needs.job_memory_bytes * f64::from(self.pool_jobs);
        let memory = format!(
            "{} MiB for one server to hold them all, and up to {} MiB in all where each has a \
             standby.",
            mebibytes(needs.memory_bytes),
            mebibytes(needs.memory_bytes + jobs_bytes * (WITH_A_COPY_MAX - 1.0))
        );
        let assumes = "Jobs do only what this storm did, and their costs add up. Cores are like \
                       this host's, and share the work evenly. Socket buffers and a standby's CPU \
                       are extra. The run's fixed costs count as its jobs', so measure small jobs \
                       many at once, with --jobs. The pool was not run.";
        let assumes = ("Assumes", assumes.into());
        vec![("Measured", measured), ("Cores", cores), ("Memory", memory), assumes]
    }
}

fn needs(outcome: &Outcome, pool_jobs: f64, within_seconds: f64) -> Result<Needs, &'static str> {
    let summary = &outcome.summary;
    let Some((cpu, growth)) = summary.server_cpu_seconds.zip(summary.server_memory_growth_bytes)
    else {
        return Err("bench cannot see a target's CPU and memory. Use --server muster on a host \
                    like the target's.");
    };
    if summary.generator_was_bottleneck {
        return Err("The generator was the bottleneck, so the server did not get the load that \
                    was asked for. Give bench more cores, or spread the arrivals with --arrive-over.");
    }
    if summary.ready_seconds.median > within_seconds {
        return Err(
            "The measured storm alone took longer than --pool-within. Allow more time, or \
                    give the server more cores and measure again.",
        );
    }
    let jobs = f64::from(outcome.case.jobs);
    let (job_cpu_seconds, job_memory_bytes) = (cpu.median / jobs, growth.median / jobs);
    let idle_bytes = outcome.median(|run| Some(run.server_memory_before_bytes? as f64));
    Ok(Needs {
        job_cpu_seconds,
        job_memory_bytes,
        cores: (pool_jobs * job_cpu_seconds / within_seconds).ceil(),
        memory_bytes: idle_bytes.unwrap_or_default() + pool_jobs * job_memory_bytes,
    })
}
