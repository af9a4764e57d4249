//! `muster job`: ask the server, and lay out its answer.

use std::process::ExitCode;

use bytesize::ByteSize;

use crate::api::{Answer, Api, Job, JobRequest, PATIENCE_OF_A_LAUNCH, Target};
use crate::arguments::{Format, JobAction};
use crate::failure::{Failure, Kind};
use crate::records::{self, or_dash};
use crate::terminal::{self, escape, table};

pub fn job(api: &Api, action: &JobAction, format: Format) -> Result<String, Failure> {
    match action {
        JobAction::Create { name, options } => {
            let request = JobRequest::from(options);
            let answer =
                api.retry(PATIENCE_OF_A_LAUNCH, || api.create(Target::Named(name), &request))?;
            Ok(render(&answer, format, details))
        }
        JobAction::List(filter) => {
            let answer = api.ask(|| api.select(&filter.query()))?;
            warn_of_gaps(answer.value.gaps.as_deref().unwrap_or_default());
            Ok(render(&answer, format, |list| listing(&list.jobs)))
        }
        JobAction::Show { name } => {
            Ok(render(&api.ask(|| api.show(Target::Named(name)))?, format, details))
        }
        JobAction::Roster { name, rank, filter } => {
            records::roster(api, name, (filter, *rank), format)
        }
        JobAction::Timeline { name } => records::timeline(api, name, format),
        JobAction::End { name } => {
            let answer = api.ask(|| api.end(Target::Named(name)))?;
            Ok(render(&answer, format, |job| format!("ended {}\n", escape(&job.name))))
        }
    }
}

pub fn print(report: String) -> Result<ExitCode, Failure> {
    match terminal::print(&report) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) => Err(Kind::Other.because(format!("cannot write the report: {error}"))),
    }
}

pub fn render<T>(answer: &Answer<T>, format: Format, for_people: impl Fn(&T) -> String) -> String {
    if format.json { terminal::json(&answer.json) } else { for_people(&answer.value) }
}

pub fn warn_of_gaps(gaps: &[String]) {
    gaps.iter().for_each(|gap| terminal::warn(format_args!("the list is incomplete: {gap}")));
}

pub fn listing(jobs: &[Job]) -> String {
    let heading = [
        "NAME",
        "TENANT",
        "STATE",
        "ADDRESS",
        "RANKS",
        "CONNECTED",
        "WAITING",
        "KEYS",
        "MEMORY",
        "CREATED",
        "PROTECTION",
        "USER",
        "SCHEDULER_ID",
        "CONDITION",
    ];
    let rows = jobs.iter().map(|job| {
        [
            job.full_name(),
            job.tenant.clone(),
            state(job),
            job.address(),
            ranks(job),
            job.connections.to_string(),
            job.waiters.to_string(),
            job.keys.to_string(),
            ByteSize(job.bytes).to_string(),
            job.created_at.to_string(),
            protection(job),
            or_dash(job.user.as_ref()),
            or_dash(job.scheduler_id.as_ref()),
            condition(job),
        ]
    });
    table([heading.map(String::from)].into_iter().chain(rows))
}

fn details(job: &Job) -> String {
    let yes_or_no = |yes| if yes { "yes" } else { "no" }.to_string();
    let closed = job.closed.then(|| "the hosts of the tenant's launches".into());
    let networks = Vec::from_iter(closed.into_iter().chain(job.options.networks.clone()));
    let networks = if networks.is_empty() { "any".into() } else { networks.join(", ") };
    let fields = [
        ("name", job.name.clone()),
        ("address", job.address()),
        ("state", state(job)),
        ("condition", condition(job)),
        ("kind", job.kind.clone()),
        ("tenant", job.tenant.clone()),
        ("id", job.id.clone()),
        ("launch", job.launch_id.clone().unwrap_or("-".into())),
        ("user", or_dash(job.user.as_ref())),
        ("scheduler", or_dash(job.scheduler_id.as_ref())),
        ("created", job.created_at.to_string()),
        ("ranks", ranks(job)),
        ("protocol", job.options.protocol.clone()),
        ("networks", networks),
        ("tls", yes_or_no(job.options.tls)),
        ("relays", if job.options.relay_only { "required" } else { "optional" }.into()),
        ("spread", yes_or_no(job.options.spread)),
        ("protection", protection(job)),
        ("holds", job.holds.to_string()),
        ("connected", format!("{} now, {} ever", job.connections, job.clients_seen)),
        ("waiting", job.waiters.to_string()),
        ("keys", job.keys.to_string()),
        ("memory", ByteSize(job.bytes).to_string()),
    ];
    table(fields.map(|(label, value)| [label.into(), value]))
}

pub fn state(job: &Job) -> String {
    match &job.end_reason {
        Some(reason) => format!("{} ({reason})", job.state),
        None => job.state.clone(),
    }
}

/// Apart from the state, so that a script that looks for `running` still finds a stuck job.
fn condition(job: &Job) -> String {
    or_dash(job.stuck.then_some("stuck").or(job.outcome.as_deref()))
}

fn protection(job: &Job) -> String {
    match job.recoveries {
        0 => job.protection.clone(),
        count => format!("{} (recovered {count}x)", job.protection),
    }
}

fn ranks(job: &Job) -> String {
    job.options.ranks.map_or("-".into(), |ranks| ranks.to_string())
}
