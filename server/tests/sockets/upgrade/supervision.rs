//! What systemd hears, and where signals go.

use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;
use serde_json::json;

use super::site::{MUSTERD, ON_EPOLL, Site, await_exit};
use crate::faults::Bystander;
use crate::harness::{PATIENCE, eventually};

#[test]
fn systemd_is_told_the_new_main_process_which_feeds_the_watchdog() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let next = || {
        let mut bytes = [0; 256];
        let length = systemd.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    };
    // The watchdog's process is not the new one, as under systemd. Each is fed once as it starts.
    let mut site = Site::start_with(ON_EPOLL, "", |command| {
        command
            .env("NOTIFY_SOCKET", path)
            .envs([("WATCHDOG_USEC", "4000000000"), ("WATCHDOG_PID", "1")]);
    });
    assert!(next().starts_with("READY=1\n"));
    site.install_script("pause_jobs; exit 1");
    site.fail_to_upgrade("upgrade_failed", "ended");

    site.install(MUSTERD);
    for _ in 0..2 {
        let pid = site.upgrade()["to"]["pid"].take();
        let mut heard = [next(), next(), next()].map(|it| it.lines().next().unwrap().to_owned());
        heard.sort();
        assert_eq!(heard, [&format!("MAINPID={pid}"), "READY=1", "WATCHDOG=1"]);
    }
    assert!(site.first.exit_status().success());
    site.signal(Signal::TERM);
    assert_eq!(next(), "STOPPING=1\n");
}

#[test]
fn sighup_only_reloads_before_an_upgrade_and_after_one() {
    let mut site = Site::start(ON_EPOLL);
    let bystander = Bystander::join(site.address);
    for token in ["before", "after"] {
        site.install_script("touch $0.started");
        site.settings =
            format!("operator_token = 'operator'\n[tenants.{token}]\ntoken = '{token}'");
        site.save_settings();
        site.signal(Signal::HUP);
        let listed = format!("tenant=\"{token}\"");
        eventually("the tenant's being known", true, || site.operator.metrics().contains(&listed));
        assert!(!site.program().with_extension("started").exists());
        site.install(MUSTERD);
        site.upgrade();
    }
    bystander.lost_nothing();
}

#[test]
fn a_signal_during_the_pause_goes_on_to_the_new_process() {
    let mut site = Site::start(ON_EPOLL);
    site.install_script("pause_jobs; wait_for_the_test; run_musterd");
    for (signal, message) in [(Signal::HUP, "reloaded"), (Signal::TERM, "stopping")] {
        let asker = site.begin_upgrade(json!({}));
        site.while_the_script_waits(|| site.signal(signal));
        assert_eq!(site.finish_upgrade(asker).0, 200);
        site.first.logged(message);
    }
    await_exit(site.pid);
}
