//! The admin address, as an operator sees it.

use std::net::SocketAddr;

use super::{Client, eventually};

#[derive(Clone, Copy, Debug)]
pub struct Admin(pub SocketAddr);

impl Admin {
    /// The status and the body.
    pub fn get(self, path: &str) -> (u16, String) {
        let mut client = Client::connect(self.0);
        let host = self.0;
        client.write(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"));
        let response = String::from_utf8(client.read_until_closed()).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    /// `series` is spelled as `/metrics` spells it, labels included.
    #[track_caller]
    pub fn metric(self, series: &str) -> u64 {
        let (_, text) = self.get("/metrics");
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("there is no {series} in:\n{text}")).parse().unwrap()
    }

    #[track_caller]
    pub fn await_metric(self, series: &str, expected: u64) {
        eventually(series, expected, || self.metric(series));
    }
}
