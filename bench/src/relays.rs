//! Real relay processes, one for each node, as `muster run` starts them.
//!
//! Each node is a process namespace. That gives it a relay of its own, which looks for its ranks
//! only among its own node's processes. On a shared /proc, each would search every other's.

use std::io::{self, BufRead, BufReader, PipeWriter};
use std::net::SocketAddr;
use std::ops::Range;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use muster_cli::JobApi;
use procfs::process::Process;

use crate::generator::TimedOut;
use crate::host::Cpus;
use crate::meter::{self, Meter};
use crate::{built_in, sys};

/// Each launcher's command. It holds its relay until its input ends.
const HOLD: &str = r#"echo "$RANK $MUSTER_RELAY"; exec cat"#;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The relays of one job. They are killed on drop.
pub struct Relays {
    /// In the order of their ranks.
    pub addresses: Vec<SocketAddr>,
    meters: Vec<Meter>,
    nodes: Vec<Child>,
    input: Option<PipeWriter>,
}

/// A job, and the part of it that is played here.
pub struct Launch<'a> {
    pub api: &'a JobApi,
    /// Another `muster` than the one inside bench.
    pub muster: Option<&'a Path>,
    pub name: &'a str,
    pub job_ranks: u32,
    pub ranks: Range<u32>,
    pub ranks_per_node: u32,
}

impl Relays {
    /// Returns once every launcher has joined the job. Call on the main thread, with which they die.
    pub fn start(launch: &Launch, deadline: Instant) -> Result<Self> {
        // All share two pipes, since the ranks need our descriptors.
        let ((their_input, input), (output, their_output)) = (io::pipe()?, io::pipe()?);
        let (addresses, meters, nodes) = Default::default();
        let mut relays = Self { addresses, meters, nodes, input: Some(input) };
        let (tell, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|it| tell.send(it))
        });
        for rank in launch.ranks.clone().step_by(launch.ranks_per_node as usize) {
            let mut command = node(launch, rank)?;
            command.stdin(their_input.try_clone()?).stdout(their_output.try_clone()?);
            let node = command.spawn().context("cannot run unshare, which is in util-linux")?;
            relays.nodes.push(node);
        }
        relays.addresses = relays.hear_addresses(&lines, deadline)?;
        relays.meters = relays.nodes.iter().map(relay_of).collect::<Result<_>>()?;
        relays.settle(deadline)?;
        Ok(relays)
    }

    fn hear_addresses(
        &mut self,
        lines: &Receiver<String>,
        deadline: Instant,
    ) -> Result<Vec<SocketAddr>> {
        let mut found = Vec::new();
        while found.len() < self.nodes.len() {
            if let Ok(line) = lines.recv_timeout(POLL_INTERVAL) {
                let parse = |(rank, address): (&str, &str)| {
                    rank.parse::<u32>().ok().zip(address.parse::<SocketAddr>().ok())
                };
                let relay = line.split_once(' ').and_then(parse);
                found.push(relay.with_context(|| format!("a launcher has no relay: {line:?}"))?);
            } else if let Some(status) = self.nodes.iter_mut().find_map(|it| it.try_wait().ok()?) {
                bail!("a node's `unshare ... muster run` ended before the storm, with {status}");
            } else if Instant::now() >= deadline {
                let started = format!("with {} of {} relays up", found.len(), self.nodes.len());
                bail!(TimedOut(started));
            }
        }
        found.sort_unstable();
        Ok(found.into_iter().map(|(_, address)| address).collect())
    }

    /// Of them all, since they started.
    pub fn cpu_time(&self) -> Result<Duration> {
        self.meters.iter().map(Meter::cpu_time).sum::<Result<_>>().context("a relay has died")
    }

    pub fn settle(&self, deadline: Instant) -> Result<()> {
        let are_asleep = || self.meters.iter().try_fold(true, |all, it| Ok(all && it.is_asleep()?));
        meter::await_calm(are_asleep, deadline, "while the relays were still busy")
    }

    /// Lets the launchers exit, so that the job finishes as a real one does.
    pub fn finish(mut self, deadline: Instant) -> Result<()> {
        self.input = None;
        for node in &mut self.nodes {
            let status = loop {
                match node.try_wait()? {
                    Some(status) => break status,
                    None if Instant::now() >= deadline => {
                        bail!(TimedOut("as launchers left".into()))
                    }
                    None => std::thread::sleep(POLL_INTERVAL),
                }
            };
            anyhow::ensure!(status.success(), "a launcher ended with {status}");
        }
        Ok(())
    }
}

impl Drop for Relays {
    fn drop(&mut self) {
        // These fail only if it has gone already. Its namespace ends with it.
        self.nodes.iter_mut().for_each(|node| _ = node.kill());
        self.nodes.iter_mut().for_each(|node| _ = node.wait());
    }
}

fn node(launch: &Launch, rank: u32) -> Result<Command> {
    let mut command = Command::new("unshare");
    // A scheduler's variables would make it part of the job that bench itself runs in.
    let kept = ["PATH", "HOME", "XDG_CACHE_HOME", "TMPDIR"];
    command.env_clear().envs(kept.iter().filter_map(|it| Some((it, std::env::var_os(it)?))));
    command.envs(launch.api.variables()).env("RANK", rank.to_string());
    // The user's settings files are in those variables already, or are about another server.
    command.env("XDG_CONFIG_HOME", "/dev/null").env("MUSTER_SERVER", launch.api.address().url(""));
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--pid", "--mount-proc", "--kill-child"]);
    built_in::add_muster(&mut command, launch.muster)?;
    command.args(["run", "--relay", "--job", launch.name]);
    command.args(["--ranks", &launch.job_ranks.to_string(), "--", "sh", "-c", HOLD]);
    sys::tie_to_this_thread(&mut command, Cpus::of_this_thread()?.0);
    Ok(command)
}

/// `unshare` starts the launcher, which starts the relay.
fn relay_of(node: &Child) -> Result<Meter> {
    let children = |pid: u32| {
        let threads = Process::new(pid.cast_signed()).and_then(|it| it.tasks());
        threads.into_iter().flatten().flatten().flat_map(|it| it.children().unwrap_or_default())
    };
    let is_relay = |&pid: &u32| {
        let words = Process::new(pid.cast_signed()).and_then(|it| it.cmdline());
        words.is_ok_and(|words| words.get(1).is_some_and(|word| word == "relay"))
    };
    let relay = children(node.id()).flat_map(children).find(is_relay);
    relay.map(Meter).context("cannot find a launcher's relay in /proc")
}
