//! Whose launch this is, as its job will show it.

use crate::variables::Variables;

/// Slurm's, PBS's, LSF's and Flux's.
const JOB_IDS: [&str; 5] = ["SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"];

pub fn user(variables: &Variables) -> String {
    let name = variables.text("USER").or_else(|| variables.text("SLURM_JOB_USER"));
    name.unwrap_or_else(|| rustix::process::geteuid().as_raw().to_string())
}

/// What the scheduler's own commands take.
pub fn scheduler_id(variables: &Variables) -> Option<String> {
    JOB_IDS.iter().find_map(|name| variables.text(name))
}
