//! Back-pressure on a whole job.
//!
//! Collecting is far quicker than serving. When a thousand ranks each send a long list of keys, all
//! of it would pile up in their inboxes, though each is within its own bound. So a large job that
//! falls behind has its receives stopped, and started again a few at a time as it catches up. The
//! rest of its input waits in the sockets, where TCP slows the senders.
//!
//! A small job is left alone, because it is promised service in the order of arrival.

use std::collections::VecDeque;

use super::Reactor;
use super::connection::{Phase, Receiving};
use super::driver::Driver;
use super::token::Token;
use crate::dialect::Budget;

/// A job is behind once this much is waiting for its turn, on one reactor.
const BEHIND_BYTES_MIN: usize = 4 << 20;
/// Or this much for each connection if that is more, so that stopping them all is worth its cost.
const BEHIND_BYTES_PER_CONNECTION: usize = 2 << 10;
const CAUGHT_UP_BYTES: usize = 512 << 10;
const RESTARTS_PER_TURN: usize = 16;
/// What the kernel's search for a receive costs, in the budget's steps.
const STOP_STEPS: usize = 10;

#[derive(Default)]
pub struct Intake {
    /// Bytes that have come since their connections were last visited.
    pub backlog: usize,
    is_behind: bool,
    to_stop: Vec<usize>,
    /// Connections that are waiting to receive again, oldest first.
    held: VecDeque<Token>,
}

impl Intake {
    /// Whether a new receive must wait in line. The lane needs turns for as long as this holds.
    #[inline]
    pub fn is_rationed(&self) -> bool {
        self.is_behind || !self.held.is_empty()
    }

    pub fn hold(&mut self, token: Token) {
        self.held.push_back(token);
    }
}

impl Reactor {
    pub(super) fn regulate_intake(
        &mut self,
        driver: &mut impl Driver,
        index: usize,
        budget: &mut Budget,
    ) {
        let lane = &mut self.lanes[index];
        let intake = &mut lane.intake;
        if intake.backlog <= CAUGHT_UP_BYTES {
            (intake.is_behind, intake.to_stop) = (false, Vec::new());
            for _ in 0..RESTARTS_PER_TURN {
                let Some(token) = self.lanes[index].intake.held.pop_front() else { break };
                self.restart_receiving(driver, token);
            }
            return;
        }
        let bound = BEHIND_BYTES_MIN.max(lane.members.len() * BEHIND_BYTES_PER_CONNECTION);
        if !intake.is_behind && intake.backlog > bound && self.shared.is_spread(&lane.job) {
            (intake.is_behind, intake.to_stop) = (true, lane.members.iter().copied().collect());
        }
        while !budget.is_spent()
            && let Some(member) = intake.to_stop.pop()
        {
            budget.spend(STOP_STEPS);
            // It may have closed since, and its place may be another job's.
            let connection = self.connections.get(member).filter(|it| it.lane == index);
            connection
                .filter(|it| it.receiving == Receiving::Yes && it.phase == Phase::Serving)
                .into_iter()
                .for_each(|connection| driver.stop_receiving(connection.token));
        }
    }

    /// Starts the connection's next receive if it is time for one, or puts it in line.
    #[inline]
    pub(super) fn receive(&mut self, driver: &mut impl Driver, index: usize) {
        let connection = &mut self.connections[index];
        let Some(mode) = connection.next_receive() else { return };
        let intake = &mut self.lanes[connection.lane].intake;
        if intake.is_rationed() {
            connection.receiving = Receiving::InLine;
            return intake.hold(connection.token);
        }
        connection.start_receiving(driver, mode);
    }

    /// For a connection that has come to the front of a line.
    pub(super) fn restart_receiving(&mut self, driver: &mut impl Driver, token: Token) {
        let Some(connection) = Self::find(&mut self.connections, token) else { return };
        connection.receiving = Receiving::No;
        if let Some(mode) = connection.next_receive() {
            connection.start_receiving(driver, mode);
        }
    }
}
