//! When the relay looks for waits that last, and when it tells the server of them.

use std::time::{Duration, Instant};

use muster_wire::relay::Stalls;

use super::launchers::Launchers;
use crate::Relay;

/// A wait is reported once it has lasted between one and two of these.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// The server keeps a report only in memory and for one link, so it is sent again.
const REPEAT_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct StallReports {
    next_look: Option<Instant>,
    /// What the server was last told, without its ages, and when. `None` if that was nothing.
    told: Option<(Stalls, Instant)>,
}

impl StallReports {
    pub fn deadline(&self) -> Option<Instant> {
        self.next_look
    }

    /// Call in each turn.
    pub fn advance(&mut self, relay: &mut Relay, launchers: &Launchers, now: Instant) {
        let has_looked = self.next_look.take_if(|at| *at <= now).is_some();
        // Reports would otherwise gather for as long as the server is away.
        if has_looked && !relay.has_unsent_stalls() {
            let agents = launchers.waiting_agents(LOOK_EVERY, now);
            let stalls = Stalls { agents, ..relay.look_for_stalls(now) };
            self.tell(stalls, relay, now);
        }
        if self.next_look.is_none()
            && (relay.may_stall() || self.told.is_some() || launchers.has_waiting_agent())
        {
            self.next_look = Some(now + LOOK_EVERY);
        }
    }

    fn tell(&mut self, stalls: Stalls, relay: &mut Relay, now: Instant) {
        let mut ageless = stalls.clone();
        ageless.polls.iter_mut().for_each(|it| it.seconds = 0);
        ageless.agents.iter_mut().for_each(|it| it.seconds = 0);
        let is_known = match &self.told {
            Some((told, at)) => *told == ageless && now < *at + REPEAT_EVERY,
            None => stalls.is_empty(),
        };
        if !is_known {
            self.told = (!stalls.is_empty()).then_some((ageless, now));
            relay.report_stalls(stalls);
        }
    }
}
