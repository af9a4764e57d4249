//! The reports of a storm's slices, put together as if one host had played every rank.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::sections::add_counts;
use super::{Outcome, Report, Run};
use crate::slice::Slice;

/// In one file. It keeps the sum over every slice within a histogram's counters.
const TIMINGS_MAX: u128 = 1 << 48;

/// `paths` must not be empty. One whole report comes back as it was.
pub fn merge(paths: &[PathBuf]) -> Result<Report> {
    let mut sum = read(&paths[0])?;
    for path in &paths[1..] {
        let (first, name) = (paths[0].display(), path.display());
        add(&mut sum, read(path)?).with_context(|| format!("cannot merge {name} with {first}"))?;
    }
    let Report { mut setup, results, sweeps, pools } = sum;
    setup.slices.sort_by_key(|slice| slice.index);
    if let Some(&Slice { count, .. }) = setup.slices.first() {
        let is_missing = |&index: &u32| !setup.slices.contains(&Slice { index, count });
        let missing = (1..=count).find(is_missing).map(|index| format!("{index}/{count}"));
        ensure!(
            missing.is_none(),
            "the report of slice {} is missing",
            missing.unwrap_or_default()
        );
        ensure!(
            setup.slices.len() == count as usize,
            "a slice is given twice, or is another run's"
        );
    }
    let results = results.into_iter().map(|it| Outcome::new(it.case, it.server, it.runs));
    Ok(Report { pools, ..Report::new(setup, results.collect(), sweeps) })
}

fn read(path: &Path) -> Result<Report> {
    let parse = || {
        let file = std::io::BufReader::new(std::fs::File::open(path)?);
        let report: Report = serde_json::from_reader(file)?;
        ensure!(report.results.iter().all(|it| !it.runs.is_empty()), "a result has no runs");
        let times = report.results.iter().flat_map(|it| &it.runs).flat_map(Run::percentiles);
        let counts = times.flat_map(|(_, it)| &it.buckets).map(|bucket| u128::from(bucket.1));
        ensure!(counts.sum::<u128>() <= TIMINGS_MAX, "it counts more timings than a run can take");
        Ok(report)
    };
    parse().with_context(|| format!("cannot read {} as a report of bench --json", path.display()))
}

fn add(sum: &mut Report, part: Report) -> Result<()> {
    ensure!(sum.setup.is_partial() && part.setup.is_partial(), "only slices can be merged");
    let (ours, theirs) = (&sum.setup.slices, &part.setup.slices);
    let shape = |report: &Report| {
        let runs = |it: &Outcome| Vec::from_iter(it.runs.iter().map(|run| run.phases.len()));
        Vec::from_iter(report.results.iter().map(|it| (it.case, runs(it))))
    };
    ensure!(
        sum.setup.meet == part.setup.meet
            && ours[0].count == theirs[0].count
            && shape(sum) == shape(&part),
        "they are slices of different runs"
    );
    ensure!(!ours.contains(&theirs[0]), "slice {} is given twice", theirs[0]);

    sum.setup.slices.extend(theirs);
    let runs = sum.results.iter_mut().flat_map(|outcome| &mut outcome.runs);
    let other_runs = part.results.into_iter().flat_map(|outcome| outcome.runs);
    runs.zip(other_runs).for_each(|(run, other)| add_run(run, other));
    Ok(())
}

fn add_run(run: &mut Run, mut other: Run) {
    run.ready_seconds = run.ready_seconds.max(other.ready_seconds);
    run.generator_busy_share = run.generator_busy_share.max(other.generator_busy_share);
    run.bystander_own_delay_seconds =
        run.bystander_own_delay_seconds.max(other.bystander_own_delay_seconds);
    run.connect_retries = run.connect_retries.saturating_add(other.connect_retries);
    run.relay_cpu_seconds = run.relay_cpu_seconds.zip(other.relay_cpu_seconds).map(|(a, b)| a + b);
    run.syn_retransmits = add_counts(run.syn_retransmits, other.syn_retransmits);
    // Every slice that can see the server's count sees all of it.
    run.listen_overflows = run.listen_overflows.max(other.listen_overflows);
    run.percentiles_mut()
        .zip(other.percentiles_mut())
        .for_each(|(ours, theirs)| ours.merge(theirs));
    run.quiet_job = run.quiet_job.take().or(other.quiet_job);
}
