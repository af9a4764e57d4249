//! Finding the job that a user means, when no job has the name that they gave.

use std::collections::BTreeSet;

use crate::api::Job;

/// Names that one message offers.
const SUGGESTIONS_MAX: usize = 3;
/// A longer text is no job's name, and comparing takes the product of two lengths.
const NAME_BYTES_MAX: usize = 256;

/// The jobs of the scheduler's job or step `id`. The live come first, and then the newest.
pub fn by_schedulers_id<'a>(id: &str, jobs: &'a [Job]) -> Vec<&'a Job> {
    let begins_with_id = |text: &str| {
        text.strip_prefix(id).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let has_id = |job: &&Job| {
        // `CLUSTER.JOB.STEP.RESTARTS`, or `slurm-JOB.` and more.
        let launch_id = job.launch_id.as_deref();
        let in_launch_id = launch_id
            .and_then(|it| it.strip_prefix("slurm-").or(it.split_once('.').map(|it| it.1)));
        let mut numbers = in_launch_id.into_iter().chain(job.name.strip_prefix("slurm-"));
        launch_id == Some(id)
            || job.scheduler_id.as_deref().is_some_and(begins_with_id)
            || numbers.any(begins_with_id)
    };
    let mut found = Vec::from_iter(launches(jobs).filter(has_id));
    found.sort_by_key(|job| std::cmp::Reverse((job.is_live(), job.created_at)));
    found
}

/// The names that contain `name` or are a few edits from it, nearest first.
pub fn near_names<'a>(name: &str, jobs: &'a [Job]) -> Vec<&'a str> {
    if name.len() > NAME_BYTES_MAX {
        return Vec::new();
    }
    let near = launches(jobs).filter_map(|job| {
        let edits = strsim::osa_distance(name, &job.name);
        let is_near = edits <= name.len() / 3 || (name.len() >= 3 && job.name.contains(name));
        is_near.then_some((edits, &*job.name))
    });
    BTreeSet::from_iter(near).into_iter().take(SUGGESTIONS_MAX).map(|(_, name)| name).collect()
}

/// Without torchrun's rounds, which are shown with their agents' job.
fn launches(jobs: &[Job]) -> impl Iterator<Item = &Job> {
    jobs.iter().filter(|job| muster_api::split_round(&job.name).is_none())
}
