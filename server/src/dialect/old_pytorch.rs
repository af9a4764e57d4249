//! PyTorch 1.13 to 2.1: today's requests under other opcodes, with no handshake.

use std::time::{Duration, Instant};

use muster_wire::pytorch::{Decoder, Numbering, Opcode};

use super::client::Progress;
use super::detect::{Detection, Opening, detect};
use super::pytorch::PyTorch;
use super::{Context, Effect, Step};
use crate::jobs::Refusal;
use crate::settings::Protocol;

/// DELETE_KEY up to 2.0, and APPEND in 2.1.
const AMBIGUOUS: u8 = 8;
/// WATCH_KEY up to 2.0, which only ever opens a connection of its own, and DELETE_KEY in 2.1.
const WATCH_OR_DELETE: u8 = 7;
/// How long an APPEND's value may lag behind its key. It allows for several retransmissions.
const VALUE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct OldPyTorch {
    pub(super) session: PyTorch,
    pub(super) numbering: Numbering,
    /// Present until the job's setting or the client's own requests have settled the numbering.
    pub(super) doubt: Option<Doubt>,
}

#[derive(Default)]
pub(super) struct Doubt {
    pub has_spoken: bool,
    pub value_due: Option<Instant>,
}

enum Evidence {
    /// The request means the same in every release.
    None,
    Proves21,
    Awaited,
}

impl OldPyTorch {
    pub fn new(cx: &Context<'_>) -> Self {
        let (numbering, doubt) = match cx.job.charter.options.protocol {
            Protocol::PyTorch20 => (Numbering::V2_0, None),
            Protocol::PyTorch21 => (Numbering::V2_1, None),
            _ => (Numbering::V2_1, Some(Doubt::default())),
        };
        Self { session: PyTorch::with_numbering(numbering), numbering, doubt }
    }

    pub fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        // Up to 2.0 a client that times out just sends its next request, and would take a late
        // release for the start of that request's reply.
        if input.first().is_some_and(|&it| self.numbering.opcode(it) != Some(Opcode::CancelWait)) {
            self.session.forget_wait(cx);
        }
        if let Some(doubt) = &mut self.doubt {
            match doubt.weigh(input, cx)? {
                Evidence::None => {}
                Evidence::Proves21 => self.doubt = None,
                Evidence::Awaited => return Ok(Step::Idle),
            }
        }
        self.session.step(input, cx)
    }

    pub fn leave(&mut self, cx: &mut Context<'_>) -> Progress<()> {
        self.session.leave(cx)
    }
}

impl Doubt {
    fn weigh(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Evidence, Refusal> {
        match input.first() {
            None => Ok(Evidence::None),
            Some(..WATCH_OR_DELETE) => {
                self.has_spoken = true;
                Ok(Evidence::None)
            }
            Some(&WATCH_OR_DELETE) if !self.has_spoken => Err(Refusal::Protocol(
                "it began with opcode 7, which is DELETE_KEY in PyTorch 2.1 but WATCH_KEY, which \
                 is not served, before that; for 2.1, set the job's protocol to pytorch-2.1",
            )),
            Some(&AMBIGUOUS) => self.await_value(input, cx),
            Some(_) => Ok(Evidence::Proves21),
        }
    }

    /// A client that deletes sends nothing until it is answered or times out, so a value after the
    /// key proves an APPEND. Silence proves nothing, and a wrong guess would delete a key and garble
    /// the stream.
    fn await_value(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Evidence, Refusal> {
        let as_delete = Decoder::new(Numbering::V2_0).decode(input, cx.limits)?;
        let Some((_, key_end)) = as_delete else { return Ok(Evidence::Awaited) };
        let due = *self.value_due.get_or_insert(cx.now + VALUE_TIMEOUT);
        match is_a_value(&input[key_end..]) {
            Some(true) => Ok(Evidence::Proves21),
            None if cx.now < due => {
                cx.effects.socket.push(Effect::Timer(due));
                Ok(Evidence::Awaited)
            }
            _ => Err(Refusal::Protocol(
                "it sent opcode 8, which is DELETE_KEY in PyTorch 1.13 and 2.0 but APPEND in 2.1; \
                 set the job's protocol to pytorch-2.0 or pytorch-2.1",
            )),
        }
    }
}

/// Whether `bytes` start a value, and cannot be the next request of a client that timed out.
fn is_a_value(bytes: &[u8]) -> Option<bool> {
    match bytes.get(1..8)? {
        // As a request it would have a key of no bytes.
        [0, 0, 0, 0, 0, 0, 0] => Some(true),
        _ => match detect(bytes, Protocol::PyTorch20) {
            Detection::Sure(opening) => Some(opening != Opening::OldPyTorch),
            Detection::Leaning(_) | Detection::Incomplete => None,
        },
    }
}
