//! Whether the new process would be ended when this one exits.
//!
//! A container ends with its first process, and a systemd unit with its main one. Any ancestor
//! between that process and us may be waiting for just our exit, and pass it up. So under either,
//! an upgrade goes ahead only on evidence that somewhere the line of exits stops.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use super::VARIABLE;
use crate::host::Process;

/// The kernel gives the first PID namespace this number on every host.
const HOSTS_NAMESPACE: &str = "pid:[4026531836]";
/// What Docker, Podman and Kubernetes put in a container.
const CONTAINER_MARKS: [&str; 3] =
    ["/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io"];
const DRAIN_INSTEAD: &str = "start a new container, and stop this one once its jobs have finished";

/// Says why an upgrade could cost every job, if it could. `asker` finds the process that wants it.
pub fn objection(asker: impl Fn() -> Option<Process>) -> Option<String> {
    if process::id() == 1 {
        return Some(format!(
            "musterd is PID 1, so its container would end with it; {DRAIN_INSTEAD}"
        ));
    }
    // Whatever started the first process has been seen to outlive it.
    if env::var_os(VARIABLE).is_some() {
        return None;
    }
    let mut line = Process::this().map(Process::lineage).unwrap_or_default();
    // A container that has kept an outer /proc sees ancestors that cannot keep it alive.
    let sees_outside = line.first().is_some_and(|this| this.pid != process::id());
    if sees_outside {
        let inside = line.iter().take_while(|it| pid_namespace(it.pid) == pid_namespace("self"));
        line.truncate(inside.count());
    }
    let asker = || asker().map(Process::lineage).unwrap_or_default();
    let is_safe_below = |last: usize| exit_stops_within(&line[..=last], asker);

    let unit = env::var("SYSTEMD_EXEC_PID").ok().filter(|_| env::var_os("NOTIFY_SOCKET").is_none());
    let main = unit.and_then(|pid| line.iter().position(|it| pid.parse() == Ok(it.pid)));
    if main.is_some_and(|main| !is_safe_below(main)) {
        return Some("systemd cannot be told of a new main process, and would stop it; the unit needs Type=notify".into());
    }

    let is_with_pid_1 = cgroup("self") == cgroup("1");
    let Some(first) = line.last() else {
        return Some("/proc cannot be read, so musterd cannot tell what would end with it".into());
    };
    // As by `docker exec`. A pod's container that shares its PID namespace has a cgroup of its own.
    let has_entered = first.pid != 1 && first.parent == 0 && is_with_pid_1;
    let is_on_a_host = !sees_outside && !is_in_a_container(is_with_pid_1);
    if is_on_a_host || has_entered || is_safe_below(line.len() - 1) {
        return None;
    }
    Some(format!(
        "musterd is in a container that ends with {} (pid {}), which may exit when musterd does; {DRAIN_INSTEAD}",
        first.name, first.pid
    ))
}

/// One that systemd has booted is a host like any other.
fn is_in_a_container(is_with_pid_1: bool) -> bool {
    let exists = |path: &str| Path::new(path).exists();
    // A unit's sandbox may hide PID 1.
    let is_systemd = fs::read("/proc/1/comm").ok().is_none_or(|name| name == b"systemd\n");
    let has_hosts_pids = pid_namespace("self").is_some_and(|it| it == Path::new(HOSTS_NAMESPACE));
    // A machine that was booted from a container's image has the marks too.
    let is_marked = !is_with_pid_1 && CONTAINER_MARKS.into_iter().any(exists);
    !(is_systemd && exists("/run/systemd/system")) && (!has_hosts_pids || is_marked)
}

fn pid_namespace(process: impl Display) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{process}/ns/pid")).ok()
}

/// The last hierarchy listed is the one by which a service manager tells its charges apart.
fn cgroup(process: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?.lines().last()?.into())
}

/// `line` is this process and its ancestors, up to the one that must not exit.
fn exit_stops_within(line: &[Process], asker: impl Fn() -> Vec<Process>) -> bool {
    has_been_adopted(line)
        || line[1..].iter().any(Process::is_interactive_shell)
        || is_asked_by_its_starter(line, &asker())
}

/// A child of PID 1 is born in its session, and can leave only for one that it leads.
fn has_been_adopted(line: &[Process]) -> bool {
    matches!(line, [.., child, init] if init.pid == 1 && ![init.session, child.pid].contains(&child.session))
}

/// A program that starts the server and then upgrades it expects the exit. The last of the line
/// does not count, as it may be an init that has merely adopted the asker. Nor does an asker in
/// another session, such as a login through an sshd that the same script started.
fn is_asked_by_its_starter(line: &[Process], askers: &[Process]) -> bool {
    let [_, between @ .., _] = line else { return false };
    let has_started_both = |ancestor: &&Process| askers.iter().any(|it| it.pid == ancestor.pid);
    between.iter().find(has_started_both).is_some_and(|it| it.session == askers[0].session)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a pid and its session.
    fn line(processes: &[(u32, u32)]) -> Vec<Process> {
        processes
            .iter()
            .map(|&(pid, session)| Process { pid, session, ..Process::default() })
            .collect()
    }

    #[test]
    fn only_a_session_that_pid_1_cannot_have_given_shows_adoption() {
        for (child_session, init_session, is_adopted) in
            [(1, 1, false), (0, 0, false), (7, 1, false), (5, 1, true), (0, 1, true), (5, 0, true)]
        {
            let line = line(&[(7, child_session), (1, init_session)]);
            assert_eq!(has_been_adopted(&line), is_adopted, "{line:?}");
        }
    }

    #[test]
    fn an_asker_vouches_only_for_a_script_that_it_is_part_of() {
        let ours = line(&[(7, 0), (2, 0), (1, 0)]);
        assert!(is_asked_by_its_starter(&ours, &line(&[(9, 0), (2, 0), (1, 0)])));
        assert!(is_asked_by_its_starter(&ours, &ours[1..]));
        for askers in [&[][..], &[(9, 0)], &[(9, 0), (1, 0)], &[(9, 8), (8, 8), (2, 0), (1, 0)]] {
            assert!(!is_asked_by_its_starter(&ours, &line(askers)), "{askers:?}");
        }
    }
}
