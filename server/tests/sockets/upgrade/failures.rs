//! Whatever is wrong with the new program, the old one carries on and says why.

use std::fs;

use rustix::process::Pid;
use serde_json::json;

use super::site::{MUSTERD, ON_EPOLL, Site, await_exit};
use crate::faults::Bystander;
use crate::harness::{Client, PATIENCE, Setup, eventually, noise, request};

in_every_setup!(a_new_program_that_fails_costs_nothing_and_the_next_can_succeed);

const FAILED: &str = "upgrade_failed";

fn a_new_program_that_fails_costs_nothing_and_the_next_can_succeed(setup: Setup) {
    let mut site = Site::start(setup);
    let (mut bystander, mut crowd) =
        (Bystander::join(site.address), [site.address; 40].map(Client::join));
    let (mut slow, value) = (Client::join(site.address), noise(1, 8 << 20));
    slow.send(request().set("large", &value).get("large")).number();

    for (program, saying) in [("/no/such/file", "No such file"), ("/dev/null", "Permission denied")]
    {
        site.install(program);
        site.fail_to_upgrade(FAILED, saying);
        bystander.works();
    }
    for (script, saying) in [
        ("exit 3", "ended (exit status: 3)"),
        ("run_musterd --no-such-flag", "ended (exit status: 2)"),
        ("run_musterd --reactors 0", "failed: --reactors"),
        ("say hello; exec sleep 60", "does not answer as musterd does"),
        (
            r#"say '{"ready": {"version": "9", "formats": [8, 9]}}'; exec sleep 60"#,
            "formats [8, 9]",
        ),
        ("pause_jobs; kill -KILL $$", "ended (signal: 9"),
        // It takes the magic away, so the real program rejects the state.
        ("pause_jobs; read -r; run_musterd", "no format that this release reads"),
        ("ulimit -n 40; run_musterd", "do not fit its limit on open files"),
        // These two fail with everything restored.
        ("run_musterd --admin 127.0.0.2:0", "--admin has changed"),
        (&format!("run_musterd --listen {}", site.admin.0), "cannot listen on"),
    ] {
        site.install_script(script);
        site.fail_to_upgrade(FAILED, saying);
        bystander.works();
    }
    let children = fs::read_dir(format!("/proc/{}/task", site.pid.as_raw_pid())).unwrap().flatten();
    let children: String =
        children.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
    assert_eq!(children, "");

    site.install(MUSTERD);
    assert_eq!(site.upgrade()["connections"], 43);
    crowd.iter_mut().for_each(Client::sync);
    assert!(slow.read(value.len()) == value);
    bystander.lost_nothing();
}

/// It takes the server's own time-outs, so the cases wait side by side.
#[test]
fn a_new_program_that_hangs_is_killed() {
    let hang = |script: &str, stored_bytes| {
        let mut site = Site::start(ON_EPOLL);
        let mut bystander = Bystander::join(site.address);
        bystander.worker.send(request().set("ballast", noise(1, stored_bytes))).sync();
        site.install_script(&format!("echo $$ >$0.pid; {script}; exec sleep 60"));
        site.fail_to_upgrade(FAILED, "did not answer in time");
        let pid = fs::read_to_string(site.program().with_extension("pid")).unwrap();
        await_exit(Pid::from_raw(pid.trim().parse().unwrap()).unwrap());
        bystander.lost_nothing();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| hang("true", 0));
        scope.spawn(|| hang("pause_jobs", 0));
        // More than the socket between them holds.
        scope.spawn(|| hang("pause_jobs", 4 << 20));
        scope
            .spawn(|| hang(r#"pause_jobs; while say '{"still_busy": {}}'; do sleep 0.5; done"#, 0));
    });
}

#[test]
fn a_wedged_reactor_fails_the_upgrade_and_the_others_go_on() {
    let mut site = Site::start(ON_EPOLL);
    let mut on_reactor_0 = Bystander::join(site.address);
    let on_reactor_1 = Bystander::join(site.admin.lease("job", json!({})));
    let Some(wedged) = site.first.stop_thread("reactor-1") else { return };
    site.fail_to_upgrade(FAILED, "does not answer");
    on_reactor_0.works();

    drop(wedged);
    eventually("the health check", 200, || site.admin.get("/healthz").0);
    site.upgrade();
    [on_reactor_0, on_reactor_1].into_iter().for_each(Bystander::lost_nothing);
}

#[test]
fn a_new_program_that_fails_after_the_commit_is_not_called_a_success() {
    let mut site = Site::start(ON_EPOLL);

    site.install_script(
        r#"pause_jobs; say '{"accepted": {"notes": []}}'; say '{"failed": {"cause": "too late"}}'
        exec cat >/dev/null"#,
    );
    site.fail_to_upgrade("upgrade_unconfirmed", "too late, after it had been given every job");
    site.first.exit_status();
}

#[test]
#[ignore = "it must outlast the 30 s that any other admin connection gets"]
fn the_outcome_of_a_slow_upgrade_reaches_whoever_asked() {
    let mut site = Site::start(ON_EPOLL);
    let mut bystander = Bystander::join(site.address);
    bystander.worker.send(request().set("ballast", noise(1, 4 << 20))).sync();
    // Taking the state slowly earns it the time to restore it slowly.
    site.install_script(
        r#"pause_jobs; for _ in 1 2 3; do sleep 3; head -c 1M >/dev/null; done
        timeout 24 cat >/dev/null; say '{"failed": {"cause": "at long last"}}'"#,
    );
    let asker = site.begin_upgrade(json!({}));
    asker.socket.set_read_timeout(Some(3 * PATIENCE)).unwrap();
    let (status, reply) = site.finish_upgrade(asker);
    assert!(status == 500 && reply.to_string().contains("at long last"), "{reply}");
    bystander.lost_nothing();
}
