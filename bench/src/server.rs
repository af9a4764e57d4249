//! The server that bench starts when it has no target: this same binary, run again as `musterd`.
//! A process of its own has its own open-file limit, and shares nothing with the ranks.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, ChildStderr, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Deserialize;

use crate::arguments::{Driver, IoChoice, spelling};

/// Internal. It is followed by bench's process id, and then by `musterd`'s arguments.
const SERVE_FLAG: &str = "--serve-for-parent";

/// If this process was started by [`OwnServer::start`], runs the server.
pub fn serve_if_asked() -> Option<Result<ExitCode>> {
    let mut arguments = std::env::args_os().skip(1);
    (arguments.next()? == SERVE_FLAG).then(|| {
        // The kernel ends us however bench ends, unless it has ended already.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let parent = std::os::unix::process::parent_id().to_string();
        ensure!(arguments.next().is_some_and(|id| id == *parent), "bench has gone");
        Ok(musterd::main(std::iter::once("musterd".into()).chain(arguments)))
    })
}

/// A running server, which is killed on drop.
pub struct OwnServer {
    pub address: SocketAddr,
    pub driver: Driver,
    _process: KillOnDrop,
}

impl OwnServer {
    /// Call on the main thread: the server dies with the thread that started it.
    pub fn start(io: IoChoice, ranks: u32, timeout: Duration) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args([SERVE_FLAG, &std::process::id().to_string()])
            .args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"])
            .args(["--log-format", "json", "--log-level", "info"])
            .args(["--io", &spelling(io), "--expect-ranks", &ranks.to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start the server")?;
        let log = child.stderr.take().expect("stderr is piped");
        let process = KillOnDrop(child);

        let (announce, ready) = mpsc::channel();
        std::thread::spawn(move || follow_log(log, &announce));
        match ready.recv_timeout(timeout) {
            Ok((address, driver)) => Ok(Self { address, driver, _process: process }),
            Err(RecvTimeoutError::Timeout) => bail!("timed out while the server was starting"),
            Err(RecvTimeoutError::Disconnected) => bail!("the server ended before it was ready"),
        }
    }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // These fail only if it has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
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

/// Reads the log to its end, so that the pipe never fills, and passes on whatever is amiss.
fn follow_log(log: ChildStderr, announce: &mpsc::Sender<(SocketAddr, Driver)>) {
    let mut address = None;
    for text in BufReader::new(log).lines().map_while(Result::ok) {
        let Ok(line) = serde_json::from_str::<LogLine>(&text) else {
            eprintln!("server: {text}");
            continue;
        };
        match (line.level.as_str(), line.message.as_str()) {
            ("WARN" | "ERROR", _) => eprintln!("server: {}", line.for_people()),
            (_, "listening") => address = address.or(line.field("address")),
            (_, "ready") => {
                if let Some(found) = address.zip(line.field("io")) {
                    // Nobody is listening if start-up has timed out.
                    let _ = announce.send(found);
                }
            }
            _ => {}
        }
    }
}
