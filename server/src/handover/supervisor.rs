//! Whether whatever started this process would end the new one when this one exits.

use std::{env, fs, process};

use rustix::process::{Pid, getppid};

use super::VARIABLE;

/// Containers' inits, which exit with their first child. `docker run --init` adds one.
const CONTAINER_INITS: [&str; 6] =
    ["docker-init", "podman-init", "tini", "tini-static", "dumb-init", "catatonit"];
const DRAIN_INSTEAD: &str = "start a new container, and stop this one once its jobs have finished";

/// Says why an upgrade would cost every job, if it would.
pub fn objection() -> Option<String> {
    if process::id() == 1 {
        return Some(format!(
            "musterd is PID 1, so its container would end with it; {DRAIN_INSTEAD}"
        ));
    }
    let init = fs::read_to_string("/proc/1/comm").unwrap_or_default();
    let init = init.trim_end();
    // A successor has only been adopted, by an init that outlived the process before it.
    let is_a_successor = env::var_os(VARIABLE).is_some();
    if !is_a_successor && getppid() == Some(Pid::INIT) && CONTAINER_INITS.contains(&init) {
        return Some(format!(
            "musterd runs under {init} as PID 1, so its container would end with it; {DRAIN_INSTEAD}"
        ));
    }
    let is_a_units_own =
        env::var("SYSTEMD_EXEC_PID").is_ok_and(|pid| pid.parse() == Ok(process::id()));
    (is_a_units_own && env::var_os("NOTIFY_SOCKET").is_none()).then(|| {
        "systemd cannot be told of a new main process, and would stop it; the unit needs Type=notify".into()
    })
}
