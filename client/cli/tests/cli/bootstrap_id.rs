//! `muster bootstrap-id`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use muster_wire::bootstrap::{self, CheckIn, Magic};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::support::{Expect, muster, serve};

#[test]
fn a_rank_that_follows_the_id_is_served() {
    let (server, directory) = (serve(), tempfile::tempdir().unwrap());
    let port = muster(&server, "job create j --json").json()["port"].as_u64().unwrap() as u16;
    let file = directory.path().join("id");
    assert_eq!(muster(&server, "bootstrap-id j --output").arg(&file).succeeds(), "");
    let id = std::fs::read(&file).unwrap();
    let magic = Magic(u64::from_le_bytes(*id.first_chunk().unwrap()));
    let root = SocketAddr::from(([127, 0, 0, 1], port));
    assert_eq!(id, bootstrap::unique_id(magic, root));

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    set_socket_timeout(&listener, Timeout::Recv, Some(Duration::from_secs(30))).unwrap();
    let (dial_back, contact) = (listener.local_addr().unwrap(), &[7; 28]);
    let check_in = CheckIn { magic, rank: 0, ranks: 1, is_ordinary: true, dial_back, contact };
    TcpStream::connect(root).unwrap().write_all(&check_in.encode()).unwrap();
    let mut told = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut told).unwrap();
    assert_eq!(told, bootstrap::message(magic, contact));
}

#[test]
fn every_form_has_the_same_address_and_a_fresh_magic() {
    let server = serve();
    muster(&server, "job create j --protocol bootstrap").succeeds();
    let mint = |flags| muster(&server, &format!("bootstrap-id j {flags}"));
    let as_hex = |base64: &str| -> String {
        let id = BASE64_STANDARD.decode(base64.trim_end()).unwrap();
        id.iter().map(|byte| format!("{byte:02x}")).collect()
    };
    let json = mint("--json").json();
    let first = json["hex"].as_str().unwrap();
    assert_eq!((first.len(), first), (256, &*as_hex(json["base64"].as_str().unwrap())));
    let magic = u64::from_str_radix(&first[..16], 16).unwrap().swap_bytes();
    assert_eq!(json["magic"], Magic(magic).to_string());

    for other in [mint("").succeeds().trim_end(), &as_hex(&mint("--base64").succeeds())] {
        assert_ne!(other[..16], first[..16]);
        assert_eq!(other[16..], first[16..]);
    }
}

#[test]
fn an_id_that_could_not_work_is_not_minted() {
    let server = serve();
    muster(&server, "bootstrap-id absent").fails(3, "no job named");
    muster(&server, "job create pinned --protocol xgboost").succeeds();
    muster(&server, "bootstrap-id pinned").fails(5, "serves only xgboost");
    muster(&server, "job create j").succeeds();
    let directory = tempfile::tempdir().unwrap();
    muster(&server, "bootstrap-id j --output").arg(directory.path()).fails(1, "cannot write");
}
