//! One job: its diagnosis, its ranks and hosts, and its start.

use maud::{Markup, html};
use muster_api::{AboutJob, Job, JobList, Line, Roster, Timeline};
use serde::Deserialize;

use super::View;
use super::charts::{grid, join_curve};
use super::client::Client;
use super::words::{ago, bytes, job_link, job_state, seconds, state, table};
use crate::admin::reply::Reply;
use crate::jobs::Ranges;

/// Rows of the table of hosts, the worst first. A search finds the rest.
const HOSTS_MAX: &str = "32";
const ROUNDS_MAX: &str = "8";

#[derive(Deserialize)]
struct Why {
    /// A job that ended under an earlier release has none.
    headline: Option<String>,
    lines: Vec<Line>,
}

pub async fn show(client: &Client, name: &str, view: &View) -> Result<Markup, Reply> {
    let asked = [("tenant", view.tenant.as_deref()), ("id", view.id.as_deref())];
    let AboutJob::<Why> { job, report: why } = client.get(&["jobs", name, "why"], &asked).await?;
    // The same attempt, even if a relaunch comes meanwhile.
    let (name, this) = (job.full_name(), [("tenant", Some(&*job.tenant)), ("id", Some(&*job.id))]);
    let hosts = [this[0], this[1], ("host", view.find.as_deref()), ("limit", Some(HOSTS_MAX))];
    let roster: Roster = client.get(&["jobs", &name, "roster"], &hosts).await?;
    let timeline: Timeline = client.get(&["jobs", &name, "timeline"], &this).await?;
    let part = format!(".{}.round-", job.id.get(..8).unwrap_or_default());
    let newest = [("ended", Some("true")), ("sort", Some("created")), ("limit", Some(ROUNDS_MAX))];
    let query = [&newest[..], &[this[0], ("name", Some(&part))]].concat();
    let rounds: JobList = client.get(&["jobs"], &query).await?;
    Ok(html! {
        h1 { span.name { (name) } " " (state(job_state(&job))) }
        (facts(&job))
        @if let Some(headline) = &why.headline { p #headline.alarm[job.stuck] { (headline) } }
        ul #diagnosis {
            @for line in &why.lines { li { small { (line.basis) } " " (line.text) } }
        }
        @if !rounds.jobs.is_empty() {
            h2 { "Its workers' rounds" }
            ul #rounds { @for it in &rounds.jobs {
                li { (job_link(&it.full_name(), &it.tenant, &it.id)) " " (state(job_state(it))) }
            } }
        }
        div.columns {
            section {
                h2 { "Ranks" }
                @if roster.ranks_by_state.is_empty() {
                    p.note { "No relay has reported a rank." }
                } @else {
                    (grid("rank", &roster.rank_grid, &roster.ranks_by_state))
                }
                @if !roster.hosts_by_state.is_empty() {
                    h2 { "Hosts" }
                    (grid("host", &roster.host_grid, &roster.hosts_by_state))
                }
            }
            section {
                h2 { "Start" }
                (join_curve(&timeline.curve, job.options.ranks))
                (slowest(&timeline))
            }
        }
        (host_table(&roster))
    })
}

fn facts(job: &Job) -> Markup {
    let fact =
        |name: &str, value: &dyn maud::Render| html! { div { dt { (name) } dd { (value) } } };
    html! {
        dl #facts {
            (fact("Tenant", &job.tenant))
            @if let Some(user) = &job.user { (fact("User", user)) }
            @if let Some(id) = &job.scheduler_id { (fact("Scheduler's id", id)) }
            (fact("Created", &ago(job.created_at)))
            @if let Some(at) = job.ended_at { (fact("Ended", &ago(at))) }
            @if let Some(reason) = &job.end_reason { (fact("End reason", reason)) }
            (fact("Keys", &job.keys))
            (fact("Memory", &bytes(job.bytes)))
            @if job.is_live() { (fact("Protection", &job.protection)) }
        }
    }
}

fn slowest(timeline: &Timeline) -> Markup {
    html! {
        ul #slowest {
            @for host in &timeline.slowest { li {
                span.name { (host.host) }
                (if host.is_awaited { " is " } else { " was " }) (seconds(host.late_seconds)) " behind."
            } }
            @if timeline.longest_wait_seconds > 0.0 {
                li { "The longest wait: " (seconds(timeline.longest_wait_seconds)) "." }
            }
        }
    }
}

fn host_table(roster: &Roster) -> Markup {
    let rows = html! {
        @for host in &roster.hosts { tr {
            td.name { (host.host) }
            td { (state(&host.state)) }
            td { @if let Some(arrived) = host.arrived_seconds { (seconds(arrived)) } }
            td { @for group in &host.ranks { div {
                (Ranges(group.ranges.clone())) ": " (group.state.replace('_', " "))
                @if let Some(status) = group.status.filter(|&it| it != 0) { ", status " (status) }
            } } }
        } }
    };
    html! {
        @if !roster.hosts.is_empty() {
            h2 { "Hosts, the worst first" }
            (table("hosts", &["Host", "State", "Came after", "Ranks"], rows))
        }
        @if roster.hosts_omitted > 0 { p.note { (roster.hosts_omitted) " more hosts are not listed." } }
    }
}
