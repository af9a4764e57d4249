//! Those who share the server with a storm, and measure what it does to them.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_wire::pytorch::Encoder;

use crate::driver::Driver;
use crate::generator::{Load, Storm, TimedOut};
use crate::latency::Latencies;
use crate::scenario::Scenario;
use crate::script::Job;

const PING_INTERVAL: Duration = Duration::from_millis(1);
const BOOT_INTERVAL: Duration = Duration::from_millis(50);
const NICE_HIGHEST: i32 = -20;

/// A thread that does one thing at a steady pace, and times it.
pub struct Bystander {
    is_dismissed: Arc<AtomicBool>,
    is_excused: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<Observed>>>,
}

#[derive(Default)]
pub struct Observed {
    pub latencies: Latencies,
    /// The longest that the thread overslept. A stall below this may be this host's own doing.
    pub own_delay_max: Duration,
}

impl Bystander {
    /// One connection that PINGs. It has shaken hands by the time this returns.
    pub fn pinging(address: SocketAddr, deadline: Instant) -> Result<Self> {
        let patience = deadline.saturating_duration_since(Instant::now()).max(PING_INTERVAL);
        let mut stream = TcpStream::connect_timeout(&address, patience)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(Encoder::default().validate().bytes())?;
        ping(&mut stream).context(
            "the server does not answer as a TCPStore does (it may not admit this host, and an \
             admin address needs http:// or https:// in front)",
        )?;
        Ok(Self::start(PING_INTERVAL, move || ping(&mut stream).context("the bystander failed")))
    }

    /// A small job that boots again and again, on new connections.
    pub fn booting(address: SocketAddr, ranks: u32, driver: Driver, deadline: Instant) -> Self {
        let boot = move || {
            // It may share its store, and so `init/`, with the storm.
            let job =
                Job { ranks, seed: fastrand::u64(..), is_whole: true, check_ins: None, ticks: 0 };
            let load = Load::direct(address, Scenario::Boot.script(job), ranks);
            let storm = Storm::prepare(load, driver, 1)?;
            let played = storm.play(deadline, |_| Ok(()))?;
            storm.leave(deadline).map(|()| played.timings.last_ready_at)
        };
        Self::start(BOOT_INTERVAL, move || boot().context("the quiet job failed"))
    }

    fn start(
        interval: Duration,
        mut probe: impl FnMut() -> Result<Duration> + Send + 'static,
    ) -> Self {
        let is_dismissed = Arc::new(AtomicBool::new(false));
        let must_stop = is_dismissed.clone();
        let is_excused = Arc::new(AtomicBool::new(false));
        let may_fail = is_excused.clone();
        let thread = thread::spawn(move || {
            // Where we may, go ahead of the ranks' threads, which may be on the same core.
            rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICE_HIGHEST).ok();
            let mut observed = Observed::default();
            loop {
                let due = Instant::now() + interval;
                match probe() {
                    Err(_) if may_fail.load(SeqCst) => return Ok(observed),
                    latency => observed.latencies.record_with_omitted(latency?, interval),
                }
                if must_stop.load(SeqCst) {
                    return Ok(observed);
                }
                if let Some(pause) = due.checked_duration_since(Instant::now()) {
                    thread::sleep(pause);
                    observed.own_delay_max = observed.own_delay_max.max(due.elapsed());
                }
            }
        });
        Self { is_dismissed, is_excused, thread: Some(thread) }
    }

    /// The server is about to be killed, which ends the bystander and is no failure.
    pub fn excuse(&self) {
        self.is_excused.store(true, SeqCst);
    }

    pub fn has_failed(&self) -> bool {
        !self.is_excused.load(SeqCst) && self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Waits for the probe that is under way, so that a last stall counts in full.
    pub fn finish(mut self) -> Result<Observed> {
        self.is_dismissed.store(true, SeqCst);
        let thread = self.thread.take().expect("only this takes it");
        thread.join().map_err(|_| anyhow!("a bystander's thread panicked"))?
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        self.is_dismissed.store(true, SeqCst);
    }
}

fn ping(stream: &mut TcpStream) -> Result<Duration> {
    let (nonce, mut echo) = (fastrand::u32(..).to_le_bytes(), [0; 4]);
    let request = Encoder::default().ping(nonce).take();
    let start = Instant::now();
    stream.write_all(&request)?;
    match stream.read_exact(&mut echo) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!(TimedOut("on a PING".into())),
        outcome => outcome?,
    }
    ensure!(echo == nonce, "the echo of PING came back wrong");
    Ok(start.elapsed())
}
