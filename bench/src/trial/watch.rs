//! The server during a storm: what it uses, and its kill and restart if there is to be one.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::bystander::Bystander;
use crate::generator::{Kill, News, Played, Storm};
use crate::meter::{Baseline, Usage};
use crate::report::Pause;
use crate::server::Server;

/// We cannot see when a target has caught up, so it gets this long.
const TARGET_GRACE: Duration = Duration::from_millis(250);
const PROGRESS_STEPS: u64 = 1000;

pub struct Watch<'a> {
    pub server: &'a mut Server,
    pinger: &'a Bystander,
    /// `None` for a target.
    baseline: Option<Baseline>,
    kill: Option<Arc<Kill>>,
    /// From the kill until the next server was ready.
    restart: Duration,
    deadline: Instant,
}

impl<'a> Watch<'a> {
    /// What the server uses is counted from now.
    pub fn new(
        server: &'a mut Server,
        pinger: &'a Bystander,
        kill: Option<Arc<Kill>>,
        deadline: Instant,
    ) -> Result<Self> {
        let baseline = server.meter().map(|meter| meter.baseline()).transpose()?;
        Ok(Self { server, pinger, baseline, kill, restart: Duration::ZERO, deadline })
    }

    pub fn play(&mut self, storm: &Storm, title: String) -> Result<Played> {
        // Drawn only if stderr is a terminal.
        let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}% {elapsed}");
        let bar = ProgressBar::new(PROGRESS_STEPS)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_message(title)
            .with_finish(ProgressFinish::AndClear);
        storm.play(self.deadline, |news| match news {
            News::KillIsDue(held) => self.kill_and_restart(held),
            News::Progress(progress) => {
                bar.set_position((progress * PROGRESS_STEPS as f64) as u64);
                // Ranks that are still connecting would try a dead server until the deadline.
                let is_served = !self.pinger.has_failed();
                ensure!(is_served, "the server dropped or misanswered the bystander");
                Ok(())
            }
        })
    }

    fn kill_and_restart(&mut self, held: mpsc::Sender<()>) -> Result<()> {
        let used = self.usage()?;
        let (Some(kill), Some(process), Some(baseline), Some(used)) =
            (&self.kill, &mut self.server.process, &mut self.baseline, used)
        else {
            anyhow::bail!("only a server that bench started can be killed");
        };
        baseline.carry_over(used);
        self.pinger.excuse();
        kill.note_signal();
        process.kill()?;
        drop(held);
        self.server.start_again()?;
        self.restart = kill.since_kill();
        Ok(())
    }

    pub fn await_idle_server(&self) -> Result<()> {
        self.settle(None)
    }

    pub fn await_closed_connections(&self) -> Result<()> {
        self.settle(self.baseline.as_ref())
    }

    fn settle(&self, baseline: Option<&Baseline>) -> Result<()> {
        match self.server.meter() {
            Some(meter) => meter.settle(baseline, self.deadline),
            None => {
                std::thread::sleep(TARGET_GRACE);
                Ok(())
            }
        }
    }

    pub fn usage(&self) -> Result<Option<Usage>> {
        let meter = self.server.meter().zip(self.baseline.as_ref());
        meter.map(|(meter, baseline)| meter.usage_since(baseline)).transpose()
    }

    pub fn pause(&self) -> Result<Option<Pause>> {
        let pause = |kill: &Arc<Kill>| kill.pause(self.restart).context("no session was resumed");
        self.kill.as_ref().map(pause).transpose()
    }
}
