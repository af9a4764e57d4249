//! One state machine per protocol: request bytes in, store calls, reply bytes and effects out.
//! Nothing here does I/O or reads the clock.

mod budget;
mod client;
mod context;
mod detect;
mod outbox;
mod pytorch;
#[cfg(test)]
mod tests;
mod tls;

pub use budget::Budget;
use client::Progress;
pub use context::{Context, Dial, Effect, Effects, Operation, Step};
use detect::Opening;
pub use outbox::Outbox;
use pytorch::PyTorch;

use crate::jobs::{Parting, Refusal};

/// The protocol state of one connection.
///
/// Call [`Session::step`] whenever bytes, a wake-up or a timer arrive, until it is idle. When the
/// connection ends or is refused, call [`Session::leave`] until it returns true.
#[derive(Default)]
pub struct Session(Option<Dialect>);

enum Dialect {
    PyTorch(PyTorch),
}

impl Session {
    /// Serves at most one request. `input` is every byte that has not been served yet.
    #[inline]
    pub fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        let dialect = match &mut self.0 {
            Some(dialect) => dialect,
            None => match Dialect::recognise(input, cx)? {
                Some(dialect) => self.0.insert(dialect),
                None => return Ok(Step::Idle),
            },
        };
        match dialect {
            Dialect::PyTorch(session) => session.step(input, cx),
        }
    }

    /// Whether the connection has yet to show what protocol it speaks.
    pub fn is_silent(&self) -> bool {
        self.0.is_none()
    }

    /// Gives up the connection's waits. `parting` is how the client left, unless it was sent away.
    /// Returns false if the budget ran out first.
    pub fn leave(&mut self, parting: Option<Parting>, cx: &mut Context<'_>) -> bool {
        let progress = match &mut self.0 {
            Some(Dialect::PyTorch(session)) => session.leave(cx),
            None => return true,
        };
        if let Progress::Paused = progress {
            return false;
        }
        self.0 = None;
        if let Some(parting) = parting {
            cx.job.incidents().partings.record((cx.peer.ip(), parting), (), cx.now);
        }
        cx.job.client_left(cx.now);
        true
    }
}

impl Dialect {
    fn recognise(first: &[u8], cx: &mut Context<'_>) -> Result<Option<Self>, Refusal> {
        let dialect = match detect::detect(first) {
            None => return Ok(None),
            Some(Opening::PyTorch) => {
                tls::require(&tls::PYTORCH_TLS_REQUIRED, cx)?;
                Self::PyTorch(PyTorch::default())
            }
            Some(Opening::Http) => return Err(Refusal::Http),
            Some(Opening::Unknown) => return Err(Refusal::UnknownProtocol),
            Some(Opening::Tls) => return tls::answer_hello(first, cx).map(|()| None),
        };
        cx.job.client_arrived();
        Ok(Some(dialect))
    }
}
