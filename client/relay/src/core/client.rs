//! What the relay keeps for one local connection.

use muster_wire::Limits;
use muster_wire::pytorch::old::{self, Evidence};
use muster_wire::pytorch::{Decoder, MAGIC, Numbering, Opcode};

use super::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    No,
    Parked(usize),
    /// A cancel or an abandon is on its way. The client stays on the wait's list until that is
    /// answered, so that the list always has as many as the server is counting.
    Withdrawing {
        id: usize,
        is_cancel: bool,
        is_released: bool,
    },
}

#[derive(Debug)]
pub struct Client {
    pub rank: Option<u32>,
    pub decoder: Decoder,
    /// `None` until its first bytes have shown it.
    pub numbering: Option<Numbering>,
    /// Its numbering is a guess between PyTorch 2.0's and 2.1's.
    is_in_doubt: bool,
    has_spoken: bool,
    /// It has sent a key that only a value would show to be an APPEND's.
    pub owes_a_value: bool,
    pub has_validated: bool,
    /// The server has been told of it.
    pub has_joined: bool,
    pub is_connected: bool,
    pub is_refused: bool,
    pub is_blocked: bool,
    /// Its last request is among those that go at the end of the batch.
    pub is_deferred: bool,
    /// Its last request may be refused, and then nothing after it may be applied.
    pub awaits_verdict: bool,
    /// Its last request is read again if the session resumes, so it must not see a later one's effect.
    pub may_be_read_again: bool,
    pub waiting: Waiting,
    /// Its right to a queue's item, from a release until its next request, a cancel aside.
    pub ticket: Option<u32>,
    /// The batch that has its last request, or 0.
    pub last_batch: u64,
    /// How many replies that batch owes it.
    pub replies_in_batch: u32,
    /// How many of its latest requests could be polls.
    pub polls_in_a_row: u8,
}

impl Client {
    pub fn new(rank: Option<u32>) -> Self {
        Self {
            rank,
            decoder: Decoder::default(),
            numbering: None,
            is_in_doubt: false,
            has_spoken: false,
            owes_a_value: false,
            has_validated: false,
            has_joined: false,
            is_connected: true,
            is_refused: false,
            is_blocked: false,
            is_deferred: false,
            awaits_verdict: false,
            may_be_read_again: false,
            waiting: Waiting::No,
            ticket: None,
            last_batch: 0,
            replies_in_batch: 0,
            polls_in_a_row: 0,
        }
    }

    /// The numbering that `input` is in, once there are enough bytes to tell. `pin` is what the job
    /// says clients with no handshake speak.
    #[inline]
    pub fn numbering(
        &mut self,
        input: &[u8],
        pin: Option<Numbering>,
        limits: &Limits,
    ) -> Result<Option<Numbering>, Fault> {
        if self.numbering.is_none() {
            let validate = [Opcode::Validate as u8].into_iter().chain(MAGIC.to_le_bytes());
            let numbering = match input.iter().zip(validate).all(|(&byte, wanted)| byte == wanted) {
                true if input.len() < 5 => return Ok(None),
                true => Numbering::Current,
                false => pin.unwrap_or(Numbering::V2_1),
            };
            self.is_in_doubt = numbering != Numbering::Current && pin.is_none();
            (self.numbering, self.decoder) = (Some(numbering), Decoder::new(numbering));
        }
        if self.is_in_doubt {
            let evidence = old::weigh(input, &mut self.has_spoken, limits)?;
            self.owes_a_value = evidence == Evidence::ValueAwaited;
            match evidence {
                Evidence::None => {}
                Evidence::Proves21 => self.is_in_doubt = false,
                Evidence::KeyAwaited | Evidence::ValueAwaited => return Ok(None),
                Evidence::Ambiguous(cause) => return Err(Fault::Misuse(cause)),
            }
        }
        Ok(self.numbering)
    }
}
