//! `muster upgrade`.

use crate::api::{Api, Upgraded};
use crate::arguments::Format;
use crate::failure::Failure;
use crate::reports::render;
use crate::terminal::escape;

/// It is never retried: a request whose answer was lost may have been carried out.
pub fn upgrade(api: &Api, force: bool, format: Format) -> Result<String, Failure> {
    Ok(render(&api.upgrade(force)?, format, describe))
}

fn describe(upgraded: &Upgraded) -> String {
    let Upgraded { from, to, jobs, connections, pause_seconds, dropped, notes } = upgraded;
    let mut lines = vec![
        format!(
            "upgraded musterd {} (pid {}) to {} (pid {})",
            from.version, from.pid, to.version, to.pid
        ),
        format!(
            "jobs kept: {jobs}, connections kept: {connections}, pause: {:.0} ms",
            pause_seconds * 1e3
        ),
    ];
    lines.extend(dropped.iter().map(|it| {
        format!(
            "TLS connections dropped: {} of the job {} (tenant {})",
            it.connections, it.job, it.tenant
        )
    }));
    lines.extend(notes.iter().map(|note| format!("note: {note}")));
    lines.iter().map(|line| format!("{}\n", escape(line))).collect()
}
