//! One state machine per protocol: request bytes in, store calls, reply bytes and effects out.
//! Nothing here does I/O or reads the clock.

mod budget;
mod client;
mod context;
mod detect;
mod doorstep;
mod outbox;
mod pytorch;
#[cfg(test)]
mod tests;
mod tls;
mod xgboost;

pub use budget::Budget;
use client::Progress;
pub use context::{Context, Dial, Effect, Effects, Operation, Step};
use detect::Opening;
use doorstep::Doorstep;
pub use outbox::Outbox;
use pytorch::PyTorch;
use xgboost::XgBoost;

use crate::jobs::{Parting, Refusal};

/// The protocol state of one connection.
///
/// Call [`Session::step`] whenever bytes, a wake-up or a timer arrive, until it is idle. When the
/// connection ends or is refused, call [`Session::leave`] until it returns true.
pub struct Session(State);

enum State {
    Doorstep(Doorstep),
    PyTorch(PyTorch),
    XgBoost(XgBoost),
    Gone,
}

impl Default for Session {
    fn default() -> Self {
        Self(State::Doorstep(Doorstep::default()))
    }
}

impl Session {
    /// Serves at most one request. `input` is every byte that has not been served yet.
    #[inline]
    pub fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        match &mut self.0 {
            State::Doorstep(doorstep) => {
                let Some(opening) = doorstep.step(input, cx)? else { return Ok(Step::Idle) };
                self.0 = State::speaking(opening)?;
                cx.job.client_arrived();
                self.step(input, cx)
            }
            State::PyTorch(session) => session.step(input, cx),
            State::XgBoost(session) => session.step(input, cx),
            State::Gone => Ok(Step::Idle),
        }
    }

    /// Gives up the connection's waits. `parting` is how the client left, unless it was sent away.
    /// Returns false if the budget ran out first.
    pub fn leave(&mut self, parting: Option<Parting>, cx: &mut Context<'_>) -> bool {
        let progress = match &mut self.0 {
            State::Doorstep(_) | State::Gone => return true,
            State::PyTorch(session) => session.leave(cx),
            State::XgBoost(session) => session.leave(cx),
        };
        if let Progress::Paused = progress {
            return false;
        }
        self.0 = State::Gone;
        if let Some(parting) = parting {
            cx.job.incidents().partings.record((cx.peer.ip(), parting), (), cx.now);
        }
        cx.job.client_left(cx.now);
        true
    }
}

impl State {
    fn speaking(opening: Opening) -> Result<Self, Refusal> {
        match opening {
            Opening::PyTorch => Ok(Self::PyTorch(PyTorch::default())),
            Opening::XgBoost => Ok(Self::XgBoost(XgBoost::default())),
            _ => Err(Refusal::UnknownProtocol),
        }
    }
}
