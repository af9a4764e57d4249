//! The log of a server that bench started: where it listens, and whatever is amiss.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::ChildStderr;
use std::sync::{Mutex, mpsc};

use serde::Deserialize;

use crate::driver::Driver;

/// Each run starts a server anew, so a line is shown once, and only so many are.
const LINES_SHOWN_MAX: usize = 100;

pub struct Announcement {
    pub address: SocketAddr,
    pub admin: Option<SocketAddr>,
    pub driver: Option<Driver>,
}

#[derive(Deserialize)]
struct LogLine {
    level: String,
    message: String,
    #[serde(flatten)]
    fields: serde_json::Map<String, serde_json::Value>,
}

impl LogLine {
    fn field<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        T::deserialize(self.fields.get(name)?).ok()
    }

    fn for_people(&self) -> String {
        let finding = ["subject", "found", "needed", "fix"].map(|name| self.field::<&str>(name));
        if let [Some(subject), Some(found), Some(needed), Some(fix)] = finding {
            return format!("{subject}: found {found}, needs {needed}; fix: {fix}");
        }
        let details = self.fields.iter().filter(|(name, _)| *name != "timestamp");
        details.fold(self.message.clone(), |text, (name, value)| format!("{text} {name}={value}"))
    }
}

/// Reads the log to its end, so that the pipe never fills.
pub fn follow(log: ChildStderr, announce: &mpsc::Sender<Announcement>) {
    let mut address = None;
    for bytes in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let Ok(line) = serde_json::from_slice::<LogLine>(&bytes) else {
            show(String::from_utf8_lossy(&bytes).into());
            continue;
        };
        match (line.level.as_str(), line.message.as_str(), address) {
            ("WARN" | "ERROR", ..) => show(line.for_people()),
            (_, "listening", None) => address = line.field("address"),
            (_, "ready", Some(address)) => {
                let (admin, driver) = (line.field("admin"), line.field("io"));
                // Nobody is listening if start-up has timed out.
                announce.send(Announcement { address, admin, driver }).ok();
            }
            _ => {}
        }
    }
}

fn show(line: String) {
    static SHOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut shown = SHOWN.lock().expect("no holder panics");
    if shown.len() < LINES_SHOWN_MAX && !shown.contains(&line) {
        eprintln!("server: {line}");
        shown.insert(line);
        if shown.len() == LINES_SHOWN_MAX {
            eprintln!("bench: further lines from servers are not shown");
        }
    }
}
