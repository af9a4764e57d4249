//! The pool at a glance.

use maud::{Markup, html};
use muster_api::{HostList, Job, JobList, Status, Usage};

use super::View;
use super::client::Client;
use super::words::{ago, bytes, job_link, job_state, seconds, state, table};
use crate::admin::reply::Reply;

/// Rows of each table. A search finds the rest.
const LIVE_JOBS_MAX: &str = "100";
const ENDED_JOBS_MAX: &str = "20";
const HOSTS_MAX: &str = "10";

pub async fn show(client: &Client, view: &View) -> Result<Markup, Reply> {
    let (tenant, name) = (("tenant", view.tenant.as_deref()), ("name", view.find.as_deref()));
    let live = [tenant, name, ("sort", Some("stuck")), ("limit", Some(LIVE_JOBS_MAX))];
    let ended = [("state", Some("ended")), ("sort", Some("created"))];
    let ended = [tenant, name, ended[0], ended[1], ("limit", Some(ENDED_JOBS_MAX))];
    let status: Status = client.get(&["status"], &[tenant]).await?;
    let live: JobList = client.get(&["jobs"], &live).await?;
    let ended: JobList = client.get(&["jobs"], &ended).await?;
    let hosts: HostList = client.get(&["hosts"], &[tenant, ("limit", Some(HOSTS_MAX))]).await?;

    let total =
        |count: fn(&muster_api::ServerStatus) -> u64| status.servers.iter().map(count).sum();
    let (jobs, stuck): (u64, u64) = (total(|it| it.jobs), total(|it| it.stuck));
    let unlisted = jobs.saturating_sub(live.jobs.len() as u64);
    Ok(html! {
        h1 #headline.alarm[stuck > 0] {
            @match stuck {
                0 => "No job is stuck",
                1 => "1 job is stuck",
                _ => { (stuck) " jobs are stuck" }
            }
        }
        @for gap in &status.gaps { p.warning { (gap) } }
        h2 { "Live jobs: " (jobs) }
        (job_table("live", &live.jobs))
        @if unlisted > 0 && view.find.is_none() { p.note { (unlisted) " more. Find one by its name." } }
        h2 { "Slow and failing hosts" }
        (host_table(&hosts))
        h2 { "Recently ended" }
        (job_table("ended", &ended.jobs))
        h2 { "Servers" }
        (server_table(&status))
        h2 { "Tenants" }
        (tenant_table(&status))
    })
}

fn job_table(id: &str, jobs: &[Job]) -> Markup {
    if jobs.is_empty() {
        return html! { p.note id=(id) { "None." } };
    }
    let headings = ["Job", "State", "Tenant", "User", "Ranks", "Waiting", "Memory", "Created"];
    let rows = html! {
        @for job in jobs { tr {
            td.name { (job_link(&job.full_name(), &job.tenant, &job.id)) }
            td { (state(job_state(job))) }
            td { (job.tenant) }
            td.name { (job.user.as_deref().unwrap_or_default()) }
            td { @if let Some(ranks) = job.options.ranks { (ranks) } }
            td { (job.waiters) }
            td { (bytes(job.bytes)) }
            td { (ago(job.created_at)) }
        } }
    };
    table(id, &headings, rows)
}

fn host_table(list: &HostList) -> Markup {
    if list.hosts.is_empty() {
        return html! { p.note #hosts { "No host was late, lost or failed in a recent job." } };
    }
    let rows = html! {
        @for host in &list.hosts { tr {
            td.name { (host.host) }
            td { (host.launches) }
            td { (host.late) @if host.late > 0 { ", by up to " (seconds(host.late_seconds)) } }
            td { (host.lost) }
            td { (host.failed) }
            td.name { @if let Some(it) = host.faults.first() { (job_link(&it.job, &it.tenant, &it.id)) } }
        } }
    };
    html! {
        (table("hosts", &["Host", "Launches", "Late", "Lost", "Failed", "Latest job"], rows))
        @if list.hosts_omitted > 0 { p.note { (list.hosts_omitted) " more: see muster hosts." } }
    }
}

fn server_table(status: &Status) -> Markup {
    let rows = html! {
        @for server in &status.servers { tr {
            td.name { (server.url.as_deref().unwrap_or("this one")) }
            td { (state(&server.state)) }
            td { (server.version.as_deref().unwrap_or_default()) }
            td { (server.jobs) }
            td { (server.connections) }
            td { (bytes(server.bytes)) @if let Some(most) = server.memory_max { " of " (bytes(most)) } }
        } }
    };
    table("servers", &["Server", "State", "Version", "Jobs", "Connections", "Memory"], rows)
}

fn tenant_table(status: &Status) -> Markup {
    let usage = |usage: Usage, show: fn(u64) -> String| match usage.quota {
        Some(quota) => html! { (show(usage.counted)) " of " (show(quota)) },
        None => html! { (show(usage.used)) },
    };
    let rows = html! {
        @for tenant in &status.tenants { tr {
            td.name { (tenant.name) }
            @for count in [tenant.jobs, tenant.connections, tenant.keys] {
                td { (usage(count, |it| it.to_string())) }
            }
            td { (usage(tenant.bytes, bytes)) }
        } }
    };
    table("tenants", &["Tenant", "Jobs", "Connections", "Keys", "Memory"], rows)
}
