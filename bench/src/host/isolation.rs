//! A network namespace for bench and its servers, so that the host's settings neither limit a run
//! nor need changing.

use std::fs;

use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};

use crate::sys;

const SETTINGS: [(&str, &str); 3] = [
    ("net.core.somaxconn", "1048576"),
    ("net.ipv4.tcp_max_syn_backlog", "1048576"),
    // A session ends with an orderly close, so large runs would leave every port in TIME_WAIT.
    ("net.ipv4.tcp_max_tw_buckets", "0"),
];

/// Call before any thread is started.
pub fn isolate() -> Result<()> {
    if sys::enter_new_network(false).is_err() {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        sys::enter_new_network(true)
            .context("--isolate needs root, or a host that allows user namespaces")?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    sys::bring_up_loopback().context("cannot bring up loopback in the new network")?;
    for (name, value) in SETTINGS {
        fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value)
            .with_context(|| format!("cannot set {name} in the new network"))?;
    }
    Ok(())
}
