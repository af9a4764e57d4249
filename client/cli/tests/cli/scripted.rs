//! Servers that are full, hostile, or not Muster at all.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use musterd::Server;
use rustix::net::{AddressFamily, SocketType};
use serde_json::{Value, json};

use crate::support::{Expect, muster, muster_at, serve};

const HANG_UP: u16 = 0;

/// Gives the replies in order and repeats the last. Reports each request's first line.
fn script(replies: Vec<(u16, Value)>) -> (SocketAddr, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let (seen, requests) = mpsc::channel();
    thread::spawn(move || {
        for (index, stream) in listener.incoming().enumerate() {
            let mut stream = BufReader::new(stream.unwrap());
            let lines = stream.by_ref().lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = stream.by_ref().take(length.map_or(0, |text| text.parse().unwrap()));
            io::copy(&mut body, &mut io::sink()).unwrap();
            let _ = seen.send(head[0].clone());
            let (status, reply) = &replies[index.min(replies.len() - 1)];
            if *status != HANG_UP {
                write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{reply}")
                    .unwrap();
            }
        }
    });
    (address, requests)
}

fn a_real_job() -> Value {
    muster(&serve(), "job create a --json").json()
}

fn credential(server: &Server) -> Value {
    let mut admin = TcpStream::connect(server.admin_address()).unwrap();
    write!(admin, "GET /v1/jobs/a/credential HTTP/1.0\r\n\r\n").unwrap();
    let reply = io::read_to_string(admin).unwrap();
    let mut body: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    body["credential"].take()
}

fn error(status: u16, message: &str) -> (u16, Value) {
    (status, json!({"error": {"message": message}}))
}

#[test]
fn a_launch_retries_a_full_or_broken_server_and_a_person_does_not() {
    let (server, mut job) = (serve(), Value::Null);
    let replies =
        |job: &Value| vec![error(503, "full"), (HANG_UP, Value::Null), (201, job.clone())];
    for words in ["job create a", "job show a --retry-for 1m", "run --job a true"] {
        // The script is only the admin address. A link goes to the real job.
        job = muster(&server, "job create a --json").json();
        job["link"] = json!({"credential": credential(&server), "offers_tls": false});
        let (address, requests) = script(replies(&job));
        muster_at(address, words).succeeds();
        let requests: Vec<_> = requests.try_iter().collect();
        assert_eq!(requests[1..3], [requests[0].as_str(); 2]);
    }
    let (address, requests) = script(replies(&job));
    muster_at(address, "job list").fails(7, "full");
    assert_eq!(requests.try_iter().count(), 1);
}

#[test]
fn a_refusal_is_not_retried() {
    let (address, requests) = script(vec![error(429, "too many jobs")]);
    muster_at(address, "run --job a echo ran").fails(125, "too many jobs");
    assert_eq!(requests.try_iter().count(), 1);
}

#[test]
fn retries_of_a_dead_server_end() {
    // Bound but not listening, so that the port refuses and stays ours.
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
    let saying = format!("cannot reach musterd at {address}");
    muster_at(address, "job list").fails(7, &saying);
    muster_at(address, "run --retry-for 200ms echo ran").fails(125, &saying);
}

#[test]
fn another_kind_of_server_is_called_that() {
    for reply in
        [(200, json!("hello")), (200, json!({"jobs": 1})), (404, json!({})), (302, json!({}))]
    {
        muster_at(script(vec![reply]).0, "job list").fails(1, "Is it musterd's admin address");
    }
}

#[test]
fn a_proxy_in_the_environment_is_not_used() {
    let server = serve();
    let (proxy, requests) = script(vec![error(500, "proxied")]);
    let variables =
        ["ALL_PROXY", "HTTP_PROXY", "http_proxy"].map(|name| (name, format!("http://{proxy}")));
    muster(&server, "job list").envs(variables).succeeds();
    assert_eq!(requests.try_iter().count(), 0);
}

#[test]
fn what_the_server_says_stays_text() {
    let hostile = "é\u{1b}[2J\u{9b}\u{7f}\u{202e}\u{2066}\r\nforged";
    let escaped = r"é\u{1b}[2J\u{9b}\u{7f}\u{202e}\u{2066}\r\nforged";
    let mut job = a_real_job();
    for field in ["name", "tenant", "host", "state", "from_a_later_release"] {
        job[field] = hostile.into();
    }
    let lines = json!([{"basis": "known", "text": hostile}, {"basis": "inferred", "text": "b"}]);
    let mut reply = job.clone();
    (reply["jobs"], reply["job"]) = (json!([job]), job);
    (reply["stuck"], reply["lines"]) = (true.into(), lines);
    reply["headline"] = hostile.into();

    let (address, _) = script(vec![(200, reply.clone())]);
    let is_text = |output: &str| output.chars().all(|it| matches!(it, ' '..='~' | '\n' | 'é'));
    for words in ["job create a", "job show a", "job end a", "job list", "why a"] {
        let report = muster_at(address, words).succeeds();
        assert!(is_text(&report) && report.contains(escaped), "{report:?}");
        let json = muster_at(address, words).arg("--json").succeeds();
        assert!(is_text(&json), "{json:?}");
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), reply);
    }
    let why = muster_at(address, "why a").succeeds();
    assert!(why.starts_with(&format!("{escaped}\n\n{escaped} is stuck, on ")), "{why}");
    assert!(why.ends_with(&format!("\n  known     {escaped}\n  inferred  b\n")), "{why}");
    muster_at(script(vec![error(404, hostile)]).0, "why a").fails(3, escaped);
}
