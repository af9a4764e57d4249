//! Upgrades that the server will not begin.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::site::{MUSTERD, ON_EPOLL, Site};
use crate::faults::Bystander;
use crate::harness::{Client, Musterd, Setup, eventually, json_reply, musterd, port_of, request};
use crate::tls::{ask, authority, connect, issue, save};

on_both_drivers!(tls_connections_are_named_and_dropped_only_by_force);

fn tls_connections_are_named_and_dropped_only_by_force(setup: Setup) {
    let (files, authority) = (tempfile::tempdir().unwrap(), authority("site"));
    let (certificate, key) = issue(&authority);
    let [cert, key, ca] =
        [("cert", certificate.pem()), ("key", key.serialize_pem()), ("ca", authority.pem())]
            .map(|(name, pem)| save(files.path(), name, &pem));
    let settings = format!(
        "operator_token = 'operator'\ntls_cert = {cert:?}\ntls_key = {key:?}\n[tenants.a]\ntoken = 'a'\nclient_ca = {ca:?}"
    );
    let mut site = Site::start_with(setup, &settings, |_| {});
    let (tenant, bystander) = (site.admin.api(Some("a")), Bystander::join(site.address));
    let address = port_of(&tenant.create("private", json!({})));
    let (mut rank, ping) =
        (connect(address, &authority, Some(&authority)), request().ping(*b"ping").take());
    let parks = request().validate().set("k", "v").wait(&["never"]).ping(*b"ping").take();
    ask(&mut rank, &parks, 4).unwrap();

    site.fail_to_upgrade("conflict", "private of the tenant a has 1");
    site.install_script("pause_jobs; exit 1");
    assert_eq!(site.finish_upgrade(site.begin_upgrade(json!({"force": true}))).0, 500);
    assert_eq!(ask(&mut rank, &ping, 4).unwrap(), b"ping");

    site.install(MUSTERD);
    let upgraded = site.upgrade_with(json!({"force": true}));
    assert_eq!(upgraded["dropped"], json!([{"tenant": "a", "job": "private", "connections": 1}]));
    assert_eq!(upgraded["connections"], 2);
    assert!(ask(&mut rank, &ping, 4).is_err());
    assert!(tenant.why("private").contains("an upgrade was forced"));
    site.admin.await_metric("muster_waiters", 1);

    let mut again = connect(address, &authority, Some(&authority));
    assert_eq!(ask(&mut again, request().validate().get("k").bytes(), 9).unwrap()[8..], *b"v");
    bystander.lost_nothing();
}

#[test]
fn only_the_operator_may_ask_and_only_in_so_many_words() {
    let settings = "operator_token = 'operator'\n[tenants.a]\ntoken = 'a'";
    let mut site = Site::start_with(ON_EPOLL, settings, |_| {});
    for (token, status) in [(None, 401), (Some("guess"), 401), (Some("a"), 403)] {
        assert_eq!(site.admin.api(token).call("POST", "/v1/upgrade", json!({})).0, status);
    }
    for (method, path, body, status) in [
        ("GET", "/v1/upgrade", json!({}), 405),
        ("POST", "/v1/upgrade?force=true", json!({}), 400),
        ("POST", "/v1/upgrade", json!({"force": "yes"}), 400),
        ("POST", "/v1/upgrade", json!({"program": "other"}), 400),
    ] {
        assert_eq!(site.operator.call(method, path, body).0, status);
    }
    // This also shows that it was the first process that answered all of those.
    site.upgrade();
}

#[test]
fn a_web_page_cannot_upgrade_a_server_that_has_no_tokens() {
    let site = Site::start(ON_EPOLL);
    let mut browser = Client::connect(site.admin.0);
    browser.write("POST /v1/upgrade HTTP/1.1\r\nHost: localhost\r\nOrigin: null\r\n\r\n");
    assert_eq!(json_reply(&mut browser).0, 403);
}

#[test]
fn one_upgrade_runs_at_a_time_and_jobs_are_served_while_the_new_program_starts() {
    let mut site = Site::start(ON_EPOLL);
    let mut bystander = Bystander::join(site.address);
    site.install_script("wait_for_the_test; run_musterd");
    let asker = site.begin_upgrade(json!({}));
    site.while_the_script_waits(|| {
        assert_eq!(site.operator.call("POST", "/v1/upgrade", json!({})).0, 409);
        bystander.works();
    });
    assert_eq!(site.finish_upgrade(asker).0, 200);
    bystander.lost_nothing();
}

const CONTAINER: [&str; 6] =
    ["unshare", "--user", "--map-root-user", "--pid", "--mount-proc", "--kill-child"];

/// Returns a shell that goes by the name of a container's init.
fn init_in(directory: &Path) -> String {
    let init = directory.join("docker-init");
    std::os::unix::fs::symlink("/bin/bash", &init).unwrap();
    init.to_str().unwrap().into()
}

fn start_under(wrapper: &[&str]) -> Musterd {
    let (plain, mut command) = (musterd(&[]), Command::new(wrapper[0]));
    let variables = plain.get_envs().filter_map(|(name, value)| Some((name, value?)));
    Musterd::spawn(command.args(&wrapper[1..]).arg(MUSTERD).env_clear().envs(variables))
}

#[test]
fn it_is_refused_where_the_new_process_would_be_ended_with_the_old() {
    let directory = tempfile::tempdir().unwrap();
    let init = init_in(directory.path());
    let under_an_init = [&CONTAINER[..], &[&init, "-c", "$0; exit"]].concat();
    for (wrapper, saying) in [
        (&CONTAINER[..], "musterd is PID 1"),
        (&under_an_init, "runs under docker-init"),
        (&["bash", "-c", "SYSTEMD_EXEC_PID=$$ exec $0"], "needs Type=notify"),
    ] {
        let mut server = start_under(wrapper);
        let bystander = Bystander::join(server.address());
        let (status, reply) =
            server.admin().api(None).call("POST", "/v1/upgrade", json!({"force": true}));
        assert!(status == 409 && reply.to_string().contains(saying), "{reply}");
        bystander.lost_nothing();
    }
}

#[test]
fn a_successor_that_an_init_has_adopted_is_not_refused() {
    let directory = tempfile::tempdir().unwrap();
    let (init, exited) = (init_in(directory.path()), directory.path().join("exited"));
    let in_a_shell = format!("($0; touch {exited:?}; sleep 600); exit");
    let mut server = start_under(&[&CONTAINER[..], &[&init, "-c", &in_a_shell]].concat());
    let (bystander, operator) = (Bystander::join(server.address()), server.admin().api(None));
    for _ in 0..2 {
        let (status, reply) = operator.call("POST", "/v1/upgrade", json!({}));
        assert_eq!(status, 200, "{reply}");
        eventually("the first process's exit", true, || exited.exists());
    }
    bystander.lost_nothing();
}
