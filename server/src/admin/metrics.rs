//! What `/metrics` says. `docs/reference/metrics.md` lists it all.
//!
//! The `metrics` crate carries the few process-wide counters. The rest is written from live state
//! at each scrape, which costs a request nothing and lets a finished job's series vanish.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;
use axum::http::request::Parts;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use super::connection::{Connection, Cost, Shared};
use super::exposition::{Exposition, Family};
use super::reply::{Answer, Reply};
use super::{auth, job_metrics, refusals};
use crate::accounts::Resource;
use crate::dialect::Operation;
use crate::host;
use crate::jobs::{Caller, Reason};
use crate::pool::Member;
use crate::reactor::{Durations, Stats};
use crate::server::ServerState;

/// In microseconds, from 10 µs to 2.5 s.
const SERVED_BOUNDS: [u64; 17] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    500_000, 1_000_000, 2_500_000,
];
/// In microseconds, from 1 ms to the half hour after which PyTorch gives up on a process group.
const PARKED_BOUNDS: [u64; 13] = [
    1_000,
    10_000,
    100_000,
    500_000,
    1_000_000,
    5_000_000,
    10_000_000,
    30_000_000,
    60_000_000,
    120_000_000,
    300_000_000,
    600_000_000,
    1_800_000_000,
];

static RECORDER: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

/// Does nothing if the process has a recorder already.
pub fn install_recorder() {
    RECORDER.get_or_init(|| PrometheusBuilder::new().install_recorder().ok());
}

pub async fn scrape(connection: Connection, head: Parts) -> Answer {
    let caller = auth::metrics_reader(&head)?;
    let shared = connection.shared.clone();
    let work = connection.on_worker(Cost::Survey, move |server| {
        Ok(Reply::text(StatusCode::OK, render(server, &shared, caller.as_ref())))
    });
    work.await
}

/// With no `caller`, the series that name a job or a tenant are left out.
fn render(server: &ServerState, shared: &Shared, caller: Option<&Caller>) -> String {
    let recorded = RECORDER.get().and_then(Option::as_ref).map(PrometheusHandle::render);
    let mut out = Exposition(recorded.unwrap_or_default());
    let labels =
        [("version", env!("CARGO_PKG_VERSION")), ("io", server.jobs.runtime.kind().label())];
    out.gauge("muster_build_info", "The version and the I/O driver in use").series(&labels, 1);

    let reports = server.jobs.runtime.reports();
    reactors(&mut out, &reports);
    // A sum that left out a silent reactor would look like a counter going back.
    if let Some(reports) = reports.into_iter().collect::<Option<Vec<_>>>() {
        traffic(&mut out, &reports);
    }
    holdings(&mut out, server);
    job_metrics::render(&mut out, server, caller);
    let help = "Requests that the admin address refused";
    let mut refusals = out.counter("muster_api_refusals_total", help);
    for &reason in refusals::Reason::ALL {
        refusals.series(&[("reason", reason.label())], shared.refusals.count(reason));
    }
    shared.member.iter().for_each(|member| pool(&mut out, member));
    process(&mut out);
    out.0
}

fn reactors(out: &mut Exposition, reports: &[Option<Stats>]) {
    let mut up = out.gauge("muster_reactor_up", "Whether the reactor answered this scrape");
    for (index, report) in reports.iter().enumerate() {
        up.series(&[("reactor", &index.to_string())], u8::from(report.is_some()));
    }
    let each = |mut family: Family<'_>, value: fn(&Stats) -> f64| {
        for (index, report) in reports.iter().enumerate() {
            report
                .iter()
                .for_each(|it| family.series(&[("reactor", &index.to_string())], value(it)));
        }
    };
    each(
        out.counter("muster_reactor_cpu_seconds_total", "CPU time of the reactor's thread"),
        |it| it.cpu.as_secs_f64(),
    );
    each(out.gauge("muster_reactor_connections", "Connections on the reactor"), |it| {
        it.connections as f64
    });
    each(out.counter("muster_reactor_requests_total", "Requests that the reactor served"), |it| {
        it.served.iter().map(Durations::count).sum::<u64>() as f64
    });
}

fn traffic(out: &mut Exposition, reports: &[Stats]) {
    let merged = |pick: &dyn Fn(&Stats) -> &Durations| {
        let mut all = Durations::default();
        reports.iter().for_each(|report| all.merge(pick(report)));
        all
    };
    let sum = |pick: &dyn Fn(&Stats) -> u64| reports.iter().map(pick).sum::<u64>();

    let help = "Time from a request's arrival until it was answered, applied or parked";
    let mut served = out.histogram("muster_request_duration_seconds", help);
    for &operation in Operation::ALL {
        let durations = merged(&|it| &it.served[operation as usize]);
        served.distribution(&[("operation", operation.label())], &SERVED_BOUNDS, &durations);
    }
    out.histogram("muster_parked_duration_seconds", "Time that waits spent parked").distribution(
        &[],
        &PARKED_BOUNDS,
        &merged(&|it| &it.parked),
    );

    let mut refusals = out.counter("muster_refusals_total", "Connections that were turned away");
    for &reason in Reason::ALL {
        refusals.series(&[("reason", reason.label())], sum(&|it| it.refusals[reason as usize]));
    }
    out.counter("muster_panics_total", "Panics that were caught while serving a connection")
        .value(sum(&|it| it.panics));
    out.counter("muster_connections_accepted_total", "Connections accepted on jobs' ports")
        .value(sum(&|it| it.accepted));
    out.counter("muster_received_bytes_total", "Bytes received on jobs' ports")
        .value(sum(&|it| it.bytes_received));
    out.counter("muster_sent_bytes_total", "Bytes sent on jobs' ports")
        .value(sum(&|it| it.bytes_sent));
}

fn holdings(out: &mut Exposition, server: &ServerState) {
    let account = &server.jobs.account;
    for (name, help, resource) in [
        ("muster_connections", "Open connections on jobs' ports", Resource::Connections),
        ("muster_waiters", "Parked waits", Resource::Waits),
        ("muster_keys", "Values and queues", Resource::Keys),
        ("muster_memory_bytes", "Bytes charged to jobs", Resource::Bytes),
    ] {
        out.gauge(name, help).value(account.used(resource));
    }
    for (name, help, resource) in [
        (
            "muster_connections_limit",
            "Connections that the open-file limit allows",
            Resource::Connections,
        ),
        ("muster_memory_limit_bytes", "The memory_max setting", Resource::Bytes),
    ] {
        account.limit(resource).into_iter().for_each(|limit| out.gauge(name, help).value(limit));
    }
}

fn pool(out: &mut Exposition, member: &Member) {
    let server_counts = member.server_counts();
    out.gauge(
        "muster_pool_etcd_up",
        "Whether etcd was reached and had room, at the last heartbeat",
    )
    .value(u8::from(server_counts.reaches_etcd));
    let mut servers =
        out.gauge("muster_pool_servers", "The pool's servers, as this one last saw them");
    servers.series(&[("state", "ready")], server_counts.ready);
    servers.series(&[("state", "unready")], server_counts.unready);
    servers.series(&[("state", "lapsed")], server_counts.lapsed);
    out.counter("muster_pool_forwarded_total", "Requests that were passed on to another server")
        .value(member.forwarded.load(Relaxed));
    out.counter("muster_pool_jobs_lost_total", "Other servers' jobs that this one found lost")
        .value(member.jobs_lost.load(Relaxed));
    out.gauge("muster_pool_copies", "Other servers' jobs that this one is the standby of")
        .value(member.copies());
}

fn process(out: &mut Exposition) {
    if let Some(listen) = host::listen_overflows() {
        let help = "Times that an accept queue in this network namespace was full";
        out.counter("muster_listen_overflows_total", help).value(listen.overflows);
        let help = "Connection attempts that listeners in this network namespace dropped";
        out.counter("muster_listen_drops_total", help).value(listen.drops);
    }
    if let Some(usage) = host::process_usage() {
        out.counter("process_cpu_seconds_total", "User and system CPU time")
            .value(usage.cpu_seconds);
        out.gauge("process_resident_memory_bytes", "Resident memory").value(usage.resident_bytes);
        out.gauge("process_open_fds", "Open descriptors").value(usage.open_fds);
        out.gauge("process_max_fds", "The open-file limit").value(usage.max_fds);
        out.gauge("process_start_time_seconds", "When the process started, in Unix time")
            .value(usage.start_time_seconds);
    }
}
