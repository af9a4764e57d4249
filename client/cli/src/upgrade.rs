//! `muster upgrade`.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::api::{Api, Upgraded};
use crate::arguments::Format;
use crate::failure::{Failure, Kind};
use crate::reports::render;
use crate::terminal::{escape, tell};

/// After this long, a person wonders whether the command has hung.
const REASSURE_AFTER: Duration = Duration::from_secs(10);
const IN_THE_LOG: &str = r#"the server's log says "handed over" or "not upgraded""#;

/// It is never retried: a request whose answer was lost may have been carried out.
pub fn upgrade(api: &Api, force: bool, format: Format) -> Result<String, Failure> {
    let (_waiting, answered) = mpsc::channel::<()>();
    thread::spawn(move || {
        if answered.recv_timeout(REASSURE_AFTER) == Err(RecvTimeoutError::Timeout) {
            tell(format!(
                "still waiting; an upgrade goes on if this is interrupted, and in the end {IN_THE_LOG}"
            ));
        }
    });
    let upgraded = api.upgrade(force).map_err(|failure| match failure.kind {
        Kind::Unavailable => {
            failure.kind.because(format!("{failure}. If the request got there, {IN_THE_LOG}"))
        }
        _ => failure,
    })?;
    Ok(render(&upgraded, format, describe))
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
