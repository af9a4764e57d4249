//! What systemd hears, from a server that is well and from one with a wedged reactor.

use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};

use rustix::process::Signal;
use serde_json::json;

use super::Bystander;
use crate::harness::{Client, Musterd, PATIENCE, Setup, eventually, musterd};

on_both_drivers!(a_wedged_reactor_fails_the_health_check_and_the_watchdog_and_gets_no_work);

const FED: &str = "WATCHDOG=1\nSTATUS=serving\n";

struct Systemd {
    messages: Receiver<String>,
    _directory: tempfile::TempDir,
}

impl Systemd {
    fn supervise(command: &mut Command) -> (Self, Musterd) {
        let _directory = tempfile::tempdir().unwrap();
        let path = _directory.path().join("notify");
        let (socket, (sender, messages)) = (UnixDatagram::bind(&path).unwrap(), mpsc::channel());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        std::thread::spawn(move || {
            let mut bytes = [0; 256];
            while let Ok(length) = socket.recv(&mut bytes) {
                sender.send(String::from_utf8_lossy(&bytes[..length]).into_owned()).ok();
            }
        });
        (Self { messages, _directory }, Musterd::spawn(command.env("NOTIFY_SOCKET", path)))
    }

    fn next(&self) -> String {
        self.messages.recv_timeout(PATIENCE).unwrap()
    }
}

#[test]
fn systemd_hears_of_the_start_of_every_reload_and_of_the_stop() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let (systemd, mut server) = Systemd::supervise(musterd(&["--config"]).arg(config.path()));
    assert!(systemd.next().starts_with("READY=1\n"));
    Client::join(server.address());

    for text in ["memory_max = '1GiB'", "not a setting"] {
        std::fs::write(&config, text).unwrap();
        server.signal(Signal::HUP);
        assert!(systemd.next().starts_with("RELOADING=1\nMONOTONIC_USEC="));
        assert!(systemd.next().starts_with("READY=1\n"));
    }
    server.signal(Signal::TERM);
    assert_eq!(systemd.next(), "STOPPING=1\n");
    assert!(server.exit_status().success());
}

fn a_wedged_reactor_fails_the_health_check_and_the_watchdog_and_gets_no_work(setup: Setup) {
    let mut command = setup.command(&["--spread-after", "2"]);
    let (systemd, mut server) = Systemd::supervise(command.env("WATCHDOG_USEC", "200000"));
    let (admin, mut bystander) = (server.admin(), Bystander::join(server.address()));
    let on_reactor_1 = Bystander::lease(admin);
    admin.await_metric("muster_reactor_connections{reactor=\"1\"}", 2);
    eventually("the message", FED.into(), || systemd.next());

    let Some(wedged) = server.stop_thread("reactor-1") else { return };
    eventually("the message", "STATUS=reactor 1 does not answer\n".into(), || systemd.next());
    assert_eq!(admin.get("/healthz"), (503, "reactor 1 does not answer\n".into()));
    assert_eq!(admin.metric("muster_reactor_up{reactor=\"1\"}"), 0);
    // A diagnosis takes nothing of a reactor's time, so it is made even now.
    let (status, why) = admin.get("/v1/jobs/bystander/why");
    assert!(status == 200 && why.contains(r#""key":"end""#), "{why}");
    for name in ["a", "b", "c"] {
        let _ranks = [admin.lease(name, json!({})); 6].map(Client::join);
        bystander.works();
    }
    admin.end("a");
    assert_ne!(systemd.next(), FED);
    assert!(systemd.messages.try_iter().all(|message| message != FED));

    drop(wedged);
    eventually("the message", FED.into(), || systemd.next());
    assert_eq!(admin.get("/healthz").0, 200);
    [bystander, on_reactor_1].into_iter().for_each(Bystander::lost_nothing);
}
