//! `muster why`: find the job and its newest round, and lay out their diagnoses.

use crate::api::{Answer, Api, Diagnosis, Job, Target};
use crate::arguments::Format;
use crate::failure::{Failure, Kind};
use crate::lookup;
use crate::records::newest_round;
use crate::reports::{render, state};
use crate::terminal::{self, escape, table};

pub fn why(api: &Api, name: &str, format: Format) -> Result<String, Failure> {
    let mut answer = lookup::ask_about(api, name, |job| api.why(job))?;
    let round = diagnose_newest_round(api, &answer.value.job).unwrap_or_else(|failure| {
        terminal::warn(format_args!("cannot look for the job's torchrun rounds: {failure}"));
        None
    });
    let (mut headline, mut report) = (answer.value.headline.clone(), findings(&answer.value));
    if let Some(round) = round {
        report += &format!("\nIts workers' newest round:\n{}", findings(&round.value));
        // The agents matter only if they wait, or if the round is behind them.
        let is_past = answer.value.job.is_live() && !round.value.job.is_live();
        let lacks_nodes = answer.json["rounds"].get(0).is_some();
        if round.value.stuck || !(answer.value.stuck || lacks_nodes || is_past) {
            headline = round.value.headline.or(headline);
        }
        if let Some(fields) = answer.json.as_object_mut() {
            fields.insert("round".into(), round.json);
        }
    }
    let headline = headline.map(|text| format!("{}\n\n", escape(&text))).unwrap_or_default();
    Ok(render(&answer, format, |_| format!("{headline}{report}")))
}

/// Under torchrun, a job has only the agents. Workers meet in a job for each round.
fn diagnose_newest_round(api: &Api, job: &Job) -> Result<Option<Answer<Diagnosis>>, Failure> {
    let Some(round) = newest_round(api, job)? else { return Ok(None) };
    match api.ask(|| api.why(Target::Attempt(&round))) {
        Err(failure) if failure.kind == Kind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn findings(diagnosis: &Diagnosis) -> String {
    let job = &diagnosis.job;
    let verdict = match (&job.ended_at, diagnosis.stuck) {
        (Some(time), _) => format!("{} at {time}", state(job)),
        (None, true) => "is stuck".into(),
        (None, false) => format!("is {}", job.state),
    };
    let heading = format!("{} {verdict}, on {}", job.name, job.address());
    let lines = diagnosis.lines.iter().map(|line| [format!("  {}", line.basis), line.text.clone()]);
    format!("{}\n{}", escape(&heading), table(lines))
}
