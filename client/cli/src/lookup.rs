//! Finding the job that a user means, when no job has the name that they gave.

use std::collections::BTreeSet;

use crate::api::{Api, Job, Target};
use crate::failure::{Failure, Kind};
use crate::terminal;

/// Names that one message offers.
const SUGGESTIONS_MAX: usize = 3;
/// A longer text is no job's name, and comparing takes the product of two lengths.
const NAME_BYTES_MAX: usize = 256;

/// Asks about the job with that name or scheduler's id. If there is none, suggests near names.
pub fn ask_about<T>(
    api: &Api,
    name: &str,
    question: impl Fn(Target) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut refusal = match api.ask(|| question(Target::Named(name))) {
        Err(failure) if failure.kind == Kind::NotFound => failure,
        outcome => return outcome,
    };
    let Ok(list) = api.list(true) else { return Err(refusal) };
    if let Some((job, others)) = by_schedulers_id(name, &list.value.jobs).split_first() {
        if !others.is_empty() {
            terminal::tell(format_args!(
                "{} jobs have the id {name}, and this is {}; `muster job list --ended` has the rest",
                others.len() + 1,
                job.full_name()
            ));
        }
        return api.ask(|| question(Target::Attempt(job)));
    }
    let near = near_names(name, &list.value.jobs);
    if near.first() == Some(&name) {
        // It was made between the two calls.
        return api.ask(|| question(Target::Named(name)));
    }
    if !near.is_empty() {
        refusal.message += &format!("; did you mean {}?", near.join(" or "));
    }
    Err(refusal)
}

/// The jobs of the scheduler's job or step `id`. The live come first, and then the newest.
fn by_schedulers_id<'a>(id: &str, jobs: &'a [Job]) -> Vec<&'a Job> {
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
fn near_names<'a>(name: &str, jobs: &'a [Job]) -> Vec<&'a str> {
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
