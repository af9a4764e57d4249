//! `/v1/hosts` and `/v1/status`: each server gives its part, and the one that was asked adds them up.

use std::collections::BTreeMap;

use axum::http::request::Parts;
use muster_api::{HostList, ServerStatus, Status, TenantStatus, Usage};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Connection, Cost};
use super::jobs::JobCall;
use super::pooled::for_another_server;
use super::reply::{Answer, Reply};
use crate::accounts::Resource;
use crate::jobs::{Caller, Summary, rank_hosts};
use crate::server::Jobs;

pub async fn hosts(connection: Connection, call: JobCall, head: Parts) -> Answer {
    let (limit, part) = (call.query.hosts_listed()?, call.query.host.clone().unwrap_or_default());
    let add_up = move |Gathered { parts, gaps, .. }: Gathered<Vec<_>>| {
        let mut hosts =
            rank_hosts(&Vec::from_iter(parts.into_iter().flat_map(|(_, faults)| faults)));
        hosts.retain(|record| record.host.contains(&part));
        let hosts_omitted = hosts.len().saturating_sub(limit) as u64;
        hosts.truncate(limit);
        Reply::ok(&HostList { hosts, hosts_omitted, gaps })
    };
    gather(&connection, call.caller, &head, Jobs::host_faults, add_up).await
}

pub async fn status(connection: Connection, call: JobCall, head: Parts) -> Answer {
    gather(&connection, call.caller, &head, own_status, |all| Reply::ok(&whole_status(all))).await
}

struct Gathered<T> {
    /// In a pool, each with its server's URL.
    parts: Vec<(Option<String>, T)>,
    silent: Vec<String>,
    gaps: Vec<String>,
}

/// Another server of the pool gets only this one's part.
async fn gather<T: Serialize + DeserializeOwned + Send + 'static>(
    connection: &Connection,
    caller: Caller,
    head: &Parts,
    own_part: fn(&Jobs, &Caller) -> T,
    add_up: impl FnOnce(Gathered<T>) -> Reply + Send + 'static,
) -> Answer {
    if connection.shared.is_from_pool(&head.headers) {
        let answer = move |jobs: &Jobs| Ok(Reply::ok(&own_part(jobs, &caller)));
        return connection.with_jobs(Cost::Survey, answer).await;
    }
    let _permit = connection.shared.overviews.acquire().await;
    let (mut answers, mut gaps, mut own_url) = (Vec::new(), Vec::new(), None);
    if let Some(member) = &connection.shared.member {
        let request = for_another_server(&head.uri, &head.headers);
        answers = member.ask_all(member.others().await, &request).join_all().await;
        gaps.extend(member.gap_before_joining());
        own_url = Some(member.me.url.to_string());
    }
    let work = connection.with_jobs(Cost::Survey, move |jobs| {
        let parts = vec![(own_url, own_part(jobs, &caller))];
        let mut all = Gathered { parts, silent: Vec::new(), gaps };
        for (server, answer) in answers {
            let parse = |it| Reply::relayed(it).parse().map_err(|cause| server.failed(cause));
            match answer.and_then(parse) {
                Ok(part) => all.parts.push((Some(server.url.to_string()), part)),
                Err(outage) => {
                    all.silent.push(server.url.to_string());
                    all.gaps.push(outage.to_string());
                }
            }
        }
        Ok(add_up(all))
    });
    work.await
}

fn own_status(jobs: &Jobs, caller: &Caller) -> Status {
    let (live, is_operator) = (jobs.live(caller), matches!(caller, Caller::Operator));
    let sum = |of: fn(&Summary) -> u64| live.iter().map(|(job, _)| of(job)).sum();
    let state = match jobs.runtime.health().check() {
        Err(_) => "unhealthy",
        Ok(()) if jobs.is_draining() => "draining",
        Ok(()) => "serving",
    };
    let server = ServerStatus {
        url: None,
        state: state.into(),
        version: Some(env!("CARGO_PKG_VERSION").into()),
        jobs: live.len() as u64,
        stuck: sum(|job| job.stuck.into()),
        connections: sum(|job| job.connections),
        bytes: sum(|job| job.bytes),
        memory_max: jobs.account.limit(Resource::Bytes).filter(|_| is_operator),
        free_ports: is_operator.then(|| jobs.free_ports() as u64),
    };
    let tenants = jobs.tenants.all().into_iter().filter(|tenant| caller.sees(&tenant.name));
    let tenants = tenants.map(|tenant| {
        let usage = |resource| {
            let used = tenant.account.used(resource);
            Usage { used, counted: used, quota: tenant.account.limit(resource) }
        };
        TenantStatus {
            name: tenant.name.clone(),
            jobs: usage(Resource::Jobs),
            connections: usage(Resource::Connections),
            keys: usage(Resource::Keys),
            bytes: usage(Resource::Bytes),
        }
    });
    Status { servers: vec![server], tenants: tenants.collect(), gaps: Vec::new() }
}

fn whole_status(Gathered { parts, silent, gaps }: Gathered<Status>) -> Status {
    let unreachable =
        |url| ServerStatus { url: Some(url), state: "unreachable".into(), ..Default::default() };
    let mut servers = Vec::from_iter(silent.into_iter().map(unreachable));
    let mut tenants = BTreeMap::<String, TenantStatus>::new();
    for (url, part) in parts {
        servers.extend(part.servers.into_iter().map(|it| ServerStatus { url: url.clone(), ..it }));
        for more in part.tenants {
            let Some(all) = tenants.get_mut(&more.name) else {
                tenants.insert(more.name.clone(), more);
                continue;
            };
            let pairs = [
                (&mut all.jobs, more.jobs),
                (&mut all.connections, more.connections),
                (&mut all.keys, more.keys),
                (&mut all.bytes, more.bytes),
            ];
            for (all, more) in pairs {
                all.used = all.used.saturating_add(more.used);
                all.counted = all.counted.max(more.counted);
            }
            // The one quota that counts the whole pool.
            all.jobs.counted = all.jobs.used;
        }
    }
    servers.sort_by(|a, b| a.url.cmp(&b.url));
    Status { servers, tenants: tenants.into_values().collect(), gaps }
}
