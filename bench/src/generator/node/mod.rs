//! One simulated node: its ranks talk to the real relay core in memory, and the core talks to the
//! server over one real connection.

mod launcher;
mod leased;
mod link;
mod plain;
mod ranks;

use std::io;
use std::time::Duration;

use anyhow::Result;
use muster_relay::driver::redial_pauses;
use muster_relay::{LinkError, Relay};

use self::launcher::Launcher;
pub use self::leased::LeasedLink;
use self::link::NodeLink;
pub use self::plain::PlainLink;
use self::ranks::LocalRanks;
use super::Dialer;
use super::task::ThreadState;
use super::timings::Stopwatch;

/// In a launch, what each node does before its ranks start.
pub const LAUNCH_PHASES: [&str; 2] = ["lease", "claim"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Its ranks have yet to start.
    Joining,
    Playing,
    /// Its ranks are done, and other nodes' may not be.
    Done,
    Leaving,
    Left,
}

struct Node<'a, L> {
    thread: &'a ThreadState,
    link: L,
    relay: Relay,
    ranks: LocalRanks<'a>,
    launcher: Option<Launcher>,
    stage: Stage,
    /// For the [`LAUNCH_PHASES`].
    stopwatch: &'a mut Stopwatch,
    is_resuming: bool,
}

/// Plays a node until the storm is over, and returns its link.
pub async fn play<L: NodeLink>(thread: &ThreadState, dialer: Dialer) -> Result<L> {
    let (load, stopwatch) = (&thread.load, &mut Stopwatch::default());
    let mut due = thread.reach(dialer.arrival).await;
    let enter = |stopwatch: &mut _, phase, at| {
        if let Some(first) = load.first_launch_phase() {
            thread.timings.borrow_mut().enter(stopwatch, first + phase, at);
        }
    };
    loop {
        enter(stopwatch, 0, due);
        let (link, relay) = L::open(thread, dialer).await?;
        enter(stopwatch, 1, thread.start.elapsed());
        let (ranks, stage) = (LocalRanks::new(thread, dialer), Stage::Joining);
        let launcher = load.is_launch().then(|| Launcher::new(dialer.rank));
        let mut node =
            Node { thread, link, relay, ranks, launcher, stage, stopwatch, is_resuming: false };
        match node.run().await {
            // The server died before it had the session. A real launcher then starts a new relay.
            Err(error) if error.is::<LinkError>() && node.has_lost_only_its_session() => {}
            outcome => return outcome.map(|()| node.link),
        }
        due = thread.start.elapsed();
    }
}

impl<L: NodeLink> Node<'_, L> {
    fn has_lost_only_its_session(&self) -> bool {
        self.is_resuming && self.stage == Stage::Joining
    }

    async fn run(&mut self) -> Result<()> {
        let was_killed = || self.thread.load.kill.as_ref().is_some_and(|it| it.has_happened());
        while self.stage != Stage::Left {
            let outcome = self.turn().await;
            self.ranks.check()?;
            match outcome {
                Err(error) if error.is::<io::Error>() && was_killed() => self.come_back().await?,
                // The last release ends the job, so the close can come with its answer.
                Err(error) if error.is::<io::Error>() && self.is_released()? => break,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn is_released(&mut self) -> Result<bool> {
        let Some(launcher) = &mut self.launcher else { return Ok(false) };
        launcher.advance(&mut self.relay, self.thread.start.elapsed())?;
        Ok(launcher.is_released())
    }

    async fn turn(&mut self) -> Result<()> {
        // One reading of the clock serves all the node's ranks.
        let (thread, now) = (self.thread, self.thread.start.elapsed());
        if self.is_resuming && !self.relay.is_resuming() {
            self.is_resuming = false;
            thread.load.kill.iter().for_each(|kill| kill.note_resumed());
        }
        self.launcher.iter_mut().try_for_each(|it| it.advance(&mut self.relay, now))?;
        if self.stage == Stage::Joining && self.has_joined() {
            self.start_ranks(now)?;
        }
        self.ranks.run(&mut self.relay, now)?;
        while self.link.send(&mut self.relay)? {
            self.ranks.run(&mut self.relay, now)?;
        }

        let is_settled = self.relay.is_drained() && !self.is_resuming;
        match self.stage {
            Stage::Playing if is_settled && self.ranks.are_done() => {
                self.stage = Stage::Done;
                thread.note_done();
            }
            Stage::Done if thread.is_over() => return self.leave(),
            Stage::Leaving if is_settled && self.launcher.iter().all(Launcher::is_released) => {
                self.stage = Stage::Left;
                return Ok(());
            }
            _ => {}
        }
        self.wait().await
    }

    /// Ranks start only on a session that the server has, if it is to be killed.
    fn has_joined(&self) -> bool {
        match &self.launcher {
            Some(launcher) => launcher.is_running(),
            None => self.thread.load.kill.is_none() || self.relay.is_drained(),
        }
    }

    fn start_ranks(&mut self, now: Duration) -> Result<()> {
        self.stage = Stage::Playing;
        self.thread.timings.borrow_mut().leave(self.stopwatch, now);
        // With no launch phases, the time to link counts in the ranks' first.
        let earliest = if self.launcher.is_some() { now } else { Duration::ZERO };
        self.ranks.start(&mut self.relay, earliest)
    }

    fn leave(&mut self) -> Result<()> {
        // Whatever has come unasked fails here.
        self.link.receive_now(self.thread, &mut self.relay, &mut self.ranks)?;
        if let Some(launcher) = &mut self.launcher {
            self.ranks.disconnect(&mut self.relay);
            launcher.release(&mut self.relay);
        }
        self.stage = Stage::Leaving;
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        let thread = self.thread;
        let claim = self.launcher.as_ref().and_then(Launcher::deadline);
        let alarm = self.ranks.deadline().into_iter().chain(claim).min();
        let receive = self.link.receive(thread, &mut self.relay, &mut self.ranks);
        match alarm {
            Some(at) => {
                let at = (thread.start + at).into();
                tokio::time::timeout_at(at, receive).await.unwrap_or(Ok(()))
            }
            None if self.stage == Stage::Done => tokio::select! {
                outcome = receive => outcome,
                () = thread.until_over() => Ok(()),
            },
            None => receive.await,
        }
    }

    async fn come_back(&mut self) -> Result<()> {
        for pause in redial_pauses() {
            tokio::time::sleep(pause).await;
            if self.link.replace(self.thread, &mut self.relay, &mut self.ranks).await? {
                break;
            }
        }
        self.is_resuming = true;
        Ok(())
    }
}
