//! What a node's one launcher and the server say to each other, as when it starts torchrun: from
//! its claim, by way of rank 0's address, to its release.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, bail};
use muster_relay::Relay;
use muster_relay::driver::claim_pause;
use muster_wire::relay::{Claim, Exit, Master, Notice, Report, Verdict};

/// Its number on the link.
const LAUNCHER: u32 = 0;
/// Nobody dials it, since every rank has a relay.
const MASTER_PORT: u16 = 29500;

pub struct Launcher {
    /// The node's first.
    rank: u32,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// With no time, the claim is with the server.
    Claiming {
        asks: u32,
        at: Option<Duration>,
    },
    AwaitingMaster,
    Running,
    Releasing,
    Released,
}

impl Launcher {
    pub fn new(rank: u32) -> Self {
        Self { rank, stage: Stage::Claiming { asks: 0, at: Some(Duration::ZERO) } }
    }

    pub fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub fn is_released(&self) -> bool {
        self.stage == Stage::Released
    }

    /// When [`Launcher::advance`] is next due.
    pub fn deadline(&self) -> Option<Duration> {
        match self.stage {
            Stage::Claiming { at, .. } => at,
            _ => None,
        }
    }

    pub fn advance(&mut self, relay: &mut Relay, now: Duration) -> Result<()> {
        while let Some(notice) = relay.poll_notice() {
            self.stage = self.after(notice, relay, now)?;
        }
        if let Stage::Claiming { asks, at } = &mut self.stage
            && at.take_if(|at| *at <= now).is_some()
        {
            let claim = Claim { rank: Some(self.rank), ..Claim::default() };
            relay.report(&Report::Claim { launcher: LAUNCHER, claim, asks: *asks });
        }
        Ok(())
    }

    pub fn release(&mut self, relay: &mut Relay) {
        let exit = Exit { status: Some(0), may_have_connected: true };
        relay.report(&Report::Release { launcher: LAUNCHER, exit });
        self.stage = Stage::Releasing;
    }

    fn after(&self, notice: Notice, relay: &mut Relay, now: Duration) -> Result<Stage> {
        Ok(match (notice, self.stage) {
            (Notice::Probe(probe), stage) => {
                relay.report(&Report::Alive(probe));
                stage
            }
            (Notice::Verdict { verdict: Verdict::Pending, .. }, Stage::Claiming { asks, .. }) => {
                Stage::Claiming { asks: asks + 1, at: Some(now + claim_pause(asks)) }
            }
            (Notice::Verdict { verdict: Verdict::Granted(master), .. }, Stage::Claiming { .. }) => {
                self.start(master, relay)
            }
            (Notice::Master(_), Stage::AwaitingMaster) => Stage::Running,
            // A server that has restarted tells it again.
            (Notice::Master(_), stage) => stage,
            (Notice::Stuck(_), stage) => stage,
            (Notice::Released { .. }, Stage::Releasing) => Stage::Released,
            (notice, stage) => bail!("the server said {notice:?} to a launcher that was {stage:?}"),
        })
    }

    fn start(&self, master: Option<Master>, relay: &mut Relay) -> Stage {
        if self.rank == 0 {
            let (host, address) = ("localhost".into(), Ipv4Addr::LOCALHOST.into());
            relay.report(&Report::Master(Master { host, port: MASTER_PORT, address }));
        } else if master.is_none() {
            relay.report(&Report::AskMaster);
            return Stage::AwaitingMaster;
        }
        Stage::Running
    }
}
