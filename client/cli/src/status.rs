//! `muster status`.

use bytesize::ByteSize;
use muster_api::{ServerStatus, Status, TenantStatus, Usage};

use crate::api::Api;
use crate::arguments::Format;
use crate::failure::Failure;
use crate::records::or_dash;
use crate::reports::{render, warn_of_gaps};
use crate::terminal::table;

pub fn status(api: &Api, format: Format) -> Result<String, Failure> {
    let answer = api.ask(|| api.overview::<Status>("/v1/status", &[]))?;
    warn_of_gaps(&answer.value.gaps);
    Ok(render(&answer, format, |Status { servers, tenants, .. }| {
        let heading =
            ["SERVER", "STATE", "VERSION", "JOBS", "STUCK", "CONNECTED", "MEMORY", "FREE_PORTS"];
        let servers = servers.iter().map(|server| server_row(server, api));
        let servers = table([heading.map(String::from)].into_iter().chain(servers));
        let heading = ["TENANT", "JOBS", "CONNECTED", "KEYS", "MEMORY"].map(String::from);
        format!("{servers}\n{}", table([heading].into_iter().chain(tenants.iter().map(tenant_row))))
    }))
}

fn server_row(server: &ServerStatus, api: &Api) -> [String; 8] {
    // One that did not answer has no counts, which is not the same as none.
    let known = |text: String| or_dash(server.version.as_ref().map(|_| text));
    let memory = Usage { used: server.bytes, counted: server.bytes, quota: server.memory_max };
    [
        server.url.clone().unwrap_or_else(|| api.address().to_string()),
        server.state.clone(),
        or_dash(server.version.as_ref()),
        known(server.jobs.to_string()),
        known(server.stuck.to_string()),
        known(server.connections.to_string()),
        known(usage(memory, ByteSize)),
        or_dash(server.free_ports),
    ]
}

fn tenant_row(tenant: &TenantStatus) -> [String; 5] {
    let [jobs, connections, keys] =
        [tenant.jobs, tenant.connections, tenant.keys].map(|it| usage(it, u64::from));
    [tenant.name.clone(), jobs, connections, keys, usage(tenant.bytes, ByteSize)]
}

fn usage<T: std::fmt::Display>(
    Usage { used, counted, quota }: Usage,
    show: fn(u64) -> T,
) -> String {
    match quota.map(show) {
        None => show(used).to_string(),
        Some(quota) if counted == used => format!("{} of {quota}", show(used)),
        Some(quota) => format!("{} ({} of {quota} on one server)", show(used), show(counted)),
    }
}
