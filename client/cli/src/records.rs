//! `muster job roster`, `muster job timeline` and `muster hosts`.

use muster_api::{
    AboutJob, CurvePoint, HostList, HostRecord, RankGroup, Roster, RosterHost, Timeline,
    split_round,
};
use serde::de::DeserializeOwned;

use crate::api::{Api, Job, Parameters, Target};
use crate::arguments::{Format, HostFilter, ListFilter};
use crate::failure::{Failure, Kind};
use crate::lookup;
use crate::reports::{render, warn_of_gaps};
use crate::terminal::{escape, table};

/// In one row. `--json` has more.
const RANGES_SHOWN_MAX: usize = 4;
const JOBS_SHOWN_MAX: usize = 3;

pub fn roster(
    api: &Api,
    name: &str,
    (filter, rank): (&HostFilter, Option<u32>),
    format: Format,
) -> Result<String, Failure> {
    let query = [&filter.query()[..], &[("rank", rank.map(|rank| rank.to_string()))]].concat();
    with_newest_round(api, name, ("/roster", &query), format, roster_table)
}

pub fn timeline(api: &Api, name: &str, format: Format) -> Result<String, Failure> {
    with_newest_round(api, name, ("/timeline", &[]), format, timeline_table)
}

pub fn hosts(api: &Api, filter: &HostFilter, format: Format) -> Result<String, Failure> {
    let answer = api.ask(|| api.overview::<HostList>("/v1/hosts", &filter.query()))?;
    warn_of_gaps(&answer.value.gaps);
    Ok(render(&answer, format, hosts_table))
}

/// Under torchrun a job has only the agents, and the ranks are in a job for each round.
fn with_newest_round<T: DeserializeOwned>(
    api: &Api,
    name: &str,
    (route, query): (&str, &Parameters),
    format: Format,
    for_people: fn(&T) -> String,
) -> Result<String, Failure> {
    let report = |target: Target| api.report::<AboutJob<T>>(target, route, query);
    let show = |it: &AboutJob<T>| format!("{}\n{}", heading(&it.job), for_people(&it.report));
    let (mut answer, mut of_round) = (lookup::ask_about(api, name, report)?, String::new());
    let round = newest_round(api, &answer.value.job)?;
    match round.as_ref().map(|round| api.ask(|| report(Target::Attempt(round)))).transpose() {
        Ok(Some(round)) => {
            of_round = format!("\nIts workers' newest round:\n{}", show(&round.value));
            answer.json["round_job"] = round.json;
        }
        Err(failure) if failure.kind != Kind::NotFound => return Err(failure),
        _ => {}
    }
    Ok(render(&answer, format, |it| show(it) + &of_round))
}

pub fn newest_round(api: &Api, job: &Job) -> Result<Option<Job>, Failure> {
    let name = job.id.get(..8).map(|id| format!(".{id}.round-"));
    let filter = ListFilter { ended: true, name, ..ListFilter::default() };
    let mut rounds = api.ask(|| api.select(&filter.query()))?.value.jobs;
    rounds.retain(|round| round.tenant == job.tenant && split_round(&round.name).is_some());
    Ok(rounds.into_iter().max_by_key(|it| split_round(&it.name).map(|(.., number)| number)))
}

fn heading(job: &Job) -> String {
    let state = job.outcome.as_deref().unwrap_or(if job.stuck { "stuck" } else { &job.state });
    escape(&format!("{} ({state}), created at {}", job.full_name(), job.created_at))
}

fn roster_table(roster: &Roster) -> String {
    if roster.hosts_by_state.is_empty() {
        return "No launcher or relay has come, so its hosts are unknown.\n".into();
    }
    let totals = [("hosts", &roster.hosts_by_state), ("ranks", &roster.ranks_by_state)];
    let totals =
        totals.into_iter().filter(|(_, counts)| !counts.is_empty()).map(|(what, counts)| {
            let counts =
                Vec::from_iter(counts.iter().map(|(state, count)| format!("{count} {state}")));
            [what.into(), counts.join(", ")]
        });
    let heading = ["RANKS", "HOST", "STATE", "STATUS", "ARRIVED", "LATE"].map(String::from);
    let rows = table([heading].into_iter().chain(roster.hosts.iter().flat_map(rows_of)));
    format!("{}\n{rows}{}", table(totals), more_hosts(roster.hosts_omitted))
}

fn rows_of(host: &RosterHost) -> Vec<[String; 6]> {
    let row = |ranks, state: &String, status| {
        let (arrived, late) = (or_dash(host.arrived_seconds.map(time)), late(host.late_seconds));
        [ranks, host.host.clone(), state.clone(), or_dash(status), arrived, late]
    };
    let mut rows =
        Vec::from_iter(host.ranks.iter().map(|it| row(ranges(it), &it.state, it.status)));
    // Its launchers may be all that is known, or may have fared worse than its ranks.
    if host.ranks.iter().all(|group| group.state != host.state) {
        rows.insert(0, row("-".into(), &host.state, host.status));
    }
    rows
}

fn ranges(group: &RankGroup) -> String {
    let (mut words, mut left) = (Vec::new(), group.count);
    for &[first, last] in group.ranges.iter().take(RANGES_SHOWN_MAX) {
        words.push(if first == last { first.to_string() } else { format!("{first}-{last}") });
        left = left.saturating_sub(u64::from(last.saturating_sub(first)) + 1);
    }
    words.extend((left > 0).then(|| format!("+{left}")));
    words.join(",")
}

fn timeline_table(timeline: &Timeline) -> String {
    let after = |at: Option<f64>| or_dash(at.map(|at| format!("after {}", time(at))));
    let half =
        |point: &&CurvePoint| point.ranks > 0 && point.ranks >= timeline.ranks_joined.div_ceil(2);
    let mut rows = vec![
        ["hosts".into(), timeline.hosts.to_string()],
        ["ranks joined".into(), timeline.ranks_joined.to_string()],
        ["first arrival".into(), after(timeline.first_arrival_seconds)],
        ["half the ranks".into(), after(timeline.curve.iter().find(half).map(|it| it.seconds))],
        ["last arrival".into(), after(timeline.last_arrival_seconds)],
        ["longest wait".into(), time(timeline.longest_wait_seconds)],
        ["server restarts".into(), timeline.restarts.to_string()],
        ["failovers".into(), timeline.failovers.to_string()],
    ];
    rows.extend(timeline.round.map(|round| ["earlier rounds".into(), round.to_string()]));
    rows.extend(timeline.slowest.iter().map(|slow| {
        let rest = if slow.is_awaited { ", and not all of its ranks have come" } else { "" };
        ["slow host".into(), format!("{}, {} behind{rest}", slow.host, time(slow.late_seconds))]
    }));
    table(rows)
}

fn hosts_table(list: &HostList) -> String {
    if list.hosts.is_empty() && list.hosts_omitted == 0 {
        return "No host was late, lost or failed in a recent job.\n".into();
    }
    let heading = ["HOST", "LAUNCHES", "LATE", "LOST", "FAILED", "LATE_BY", "LAST", "JOBS"];
    let row = |host: &HostRecord| {
        let mut jobs = Vec::from_iter(host.faults.iter().map(|fault| &*fault.job));
        jobs.dedup();
        jobs.truncate(JOBS_SHOWN_MAX);
        let [launches, late_in, lost, failed] =
            [host.launches, host.late, host.lost, host.failed].map(|count| count.to_string());
        let (late_by, last) =
            (late(host.late_seconds), or_dash(host.faults.first().map(|it| it.at)));
        [host.host.clone(), launches, late_in, lost, failed, late_by, last, jobs.join(",")]
    };
    let rows = table([heading.map(String::from)].into_iter().chain(list.hosts.iter().map(row)));
    rows + &more_hosts(list.hosts_omitted)
}

fn more_hosts(omitted: u64) -> String {
    if omitted == 0 { String::new() } else { format!("Hosts not listed: {omitted}\n") }
}

fn time(seconds: f64) -> String {
    format!("{seconds:.1}s")
}

/// Less than a second is the ordinary spread of a start.
fn late(seconds: f64) -> String {
    or_dash((seconds >= 1.0).then(|| time(seconds)))
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
