//! This host: its limits, its cores, its counters, and a network of our own on it.

mod counters;
mod cpus;
mod isolation;
mod limits;

use std::str::FromStr;

pub use counters::{TcpCounters, ThreadTime, core_wait};
pub use cpus::Cpus;
pub use isolation::isolate;
pub use limits::Limits;

fn sysctl_path(name: &str) -> String {
    format!("/proc/sys/{}", name.replace('.', "/"))
}

/// `None` where a sandbox hides it.
pub fn sysctl<T: FromStr>(name: &str) -> Option<T> {
    std::fs::read_to_string(sysctl_path(name)).ok()?.trim().parse().ok()
}

/// The value in a file of /proc whose lines read `name: value`.
pub fn labelled<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    Some(fields.find(|(label, _)| label.trim() == name)?.1.trim())
}
