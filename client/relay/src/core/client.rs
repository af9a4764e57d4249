//! What the relay keeps for one local connection.

use muster_wire::Limits;
use muster_wire::pytorch::{Decoder, MAGIC, Numbering, Opcode};

use super::Fault;

/// DELETE_KEY up to PyTorch 2.0, and APPEND in 2.1.
const AMBIGUOUS_OPCODE: u8 = 8;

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
    pub is_in_doubt: bool,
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
    pub waiting: Waiting,
    /// A ticket, from a release for a queue's item until its next request, a cancel aside.
    pub turn: Option<u32>,
    /// The batch that has its last request, or 0.
    pub last_batch: u64,
    /// How many replies that batch owes it.
    pub replies_in_batch: u32,
}

impl Client {
    pub fn new(rank: Option<u32>) -> Self {
        Self {
            rank,
            decoder: Decoder::default(),
            numbering: None,
            is_in_doubt: false,
            has_validated: false,
            has_joined: false,
            is_connected: true,
            is_refused: false,
            is_blocked: false,
            is_deferred: false,
            awaits_verdict: false,
            waiting: Waiting::No,
            turn: None,
            last_batch: 0,
            replies_in_batch: 0,
        }
    }

    /// The numbering that `input` is in, once there are enough bytes to tell. `old` is what the job
    /// says clients with no handshake speak.
    #[inline]
    pub fn numbering(
        &mut self,
        input: &[u8],
        old: Option<Numbering>,
        limits: &Limits,
    ) -> Result<Option<Numbering>, Fault> {
        if self.numbering.is_none() {
            let validate = [Opcode::Validate as u8].into_iter().chain(MAGIC.to_le_bytes());
            let numbering = match input.iter().zip(validate).all(|(&byte, wanted)| byte == wanted) {
                true if input.len() < 5 => return Ok(None),
                true => Numbering::Current,
                false => old.unwrap_or(Numbering::V2_1),
            };
            self.is_in_doubt = numbering != Numbering::Current && old.is_none();
            (self.numbering, self.decoder) = (Some(numbering), Decoder::new(numbering));
        }
        // A client that deletes sends nothing until it is answered, and one that appends sends the
        // value with the key.
        if self.is_in_doubt && input.first() == Some(&AMBIGUOUS_OPCODE) {
            match Decoder::new(Numbering::V2_0).decode(input, limits)? {
                None => return Ok(None),
                Some((_, key_end)) if input.len() > key_end => self.is_in_doubt = false,
                Some(_) => {
                    return Err(Fault::Misuse(
                        "opcode 8 is DELETE_KEY in PyTorch 1.13 and 2.0 but APPEND in 2.1; set the \
                         job's protocol to pytorch-2.0 or pytorch-2.1",
                    ));
                }
            }
        }
        Ok(self.numbering)
    }
}
