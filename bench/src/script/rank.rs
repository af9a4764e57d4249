//! One rank's way through a script: requests out, replies in and checked.

use anyhow::{Result, anyhow, ensure};
use muster_wire::pytorch::{Encoder, STOP_WAITING};

use super::state::{Stamp, State};
use super::{Condition, Pick, Script, Signal, Step};

/// A count, or the length of a value.
const NUMBER_BYTES: u8 = 8;

/// Call [`next`](Self::next) and do as it says. After each request, [`feed`](Self::feed) the rank
/// for as long as it [`is_waiting`](Self::is_waiting). Replies are compared as they stream by, so a
/// rank holds none of them, and it never allocates.
pub struct Rank<'a> {
    script: &'a Script,
    /// What the reply must still bring once its head is whole.
    tail: &'a [u8],
    /// The start of a reply, where that is not known beforehand.
    head: [u8; 16],
    head_bytes: u8,
    head_bytes_needed: u8,
    next_step: u16,
    number: u32,
    round: u32,
    /// The last count, or its low bits.
    count: u32,
    stamp: Stamp,
}

const _: () = assert!(size_of::<Rank>() <= 64, "a million ranks must fit in little memory");

pub enum Action<'a> {
    Send(Request<'a>),
    Signal(Signal),
    /// The script is over. The connection must stay silent.
    Done,
}

pub enum Request<'a> {
    Shared(&'a [u8]),
    /// In [`Scratch::request`], until the scratch is next used.
    InScratch,
}

/// Where requests are put together. One serves any number of ranks.
#[derive(Default)]
pub struct Scratch {
    encoder: Encoder,
    field: Vec<u8>,
}

impl Scratch {
    pub fn request(&self) -> &[u8] {
        self.encoder.bytes()
    }
}

impl<'a> Rank<'a> {
    pub fn new(script: &'a Script, number: u32) -> Self {
        Self {
            script,
            tail: &[],
            head: [0; 16],
            head_bytes: 0,
            head_bytes_needed: 0,
            next_step: 0,
            number,
            round: 0,
            count: 0,
            stamp: Stamp::MARKER,
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.head_bytes < self.head_bytes_needed || !self.tail.is_empty()
    }

    pub fn next(&mut self, scratch: &mut Scratch) -> Result<Action<'a>> {
        debug_assert!(!self.is_waiting());
        (self.head_bytes, self.head_bytes_needed) = (0, 0);
        scratch.encoder.clear(usize::MAX);
        while let Some(step) = self.script.steps.get(usize::from(self.next_step)) {
            self.next_step += 1;
            if let Some(action) = self.take(step, scratch)? {
                return Ok(action);
            }
        }
        Ok(Action::Done)
    }

    fn take(&mut self, step: &'a Step, scratch: &mut Scratch) -> Result<Option<Action<'a>>> {
        let Scratch { encoder, field } = scratch;
        let request = match step {
            Step::Fixed { request, reply, .. } => {
                self.tail = reply;
                Request::Shared(request)
            }
            Step::Add { request, .. } | Step::ReadState { request, .. } => {
                self.head_bytes_needed = NUMBER_BYTES;
                Request::Shared(request)
            }
            Step::Set(family, pick) => {
                let index = self.index(*pick, family.indices.end);
                encoder.set(family.key(index, field), family.value(index));
                Request::InScratch
            }
            Step::Wait(family, pick) => {
                encoder.wait(&[family.key(self.index(*pick, family.indices.end), field)]);
                self.tail = &[STOP_WAITING];
                Request::InScratch
            }
            Step::Park(family) => {
                encoder.wait(&[family.key(self.number, field)]);
                Request::InScratch
            }
            Step::Get(family, pick) => {
                encoder.get(family.key(self.index(*pick, family.indices.end), field));
                self.head_bytes_needed = NUMBER_BYTES;
                Request::InScratch
            }
            Step::SwapState(state) => {
                field.clear();
                state.append(self.stamp, field);
                let expected_bytes = field.len();
                state.append(Stamp { version: self.stamp.version + 1, writer: self.number }, field);
                let (expected, desired) = field.split_at(expected_bytes);
                encoder.compare_set(&state.key, expected, desired);
                self.head_bytes_needed = NUMBER_BYTES;
                Request::InScratch
            }
            Step::EnsureComplete(tally) => {
                ensure!(tally.has_reached_total(), "{} opened early", tally.subject);
                return Ok(None);
            }
            Step::JumpUnless { condition, to } => {
                if !self.meets(*condition) {
                    self.next_step = *to;
                }
                return Ok(None);
            }
            Step::Repeat { from, rounds } => {
                self.round = (self.round + 1) % rounds;
                if self.round > 0 {
                    self.next_step = *from;
                }
                return Ok(None);
            }
            Step::Jitter(longest) => {
                let share = fastrand::Rng::with_seed(self.number.into()).f64();
                return Ok(Some(Action::Signal(Signal::Sleep(longest.mul_f64(share)))));
            }
            Step::Signal(signal) => return Ok(Some(Action::Signal(*signal))),
        };
        Ok(Some(Action::Send(request)))
    }

    /// Checks the next bytes from the store, which may be cut anywhere.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<()> {
        while self.head_bytes < self.head_bytes_needed && !bytes.is_empty() {
            let gap = &mut self.head[self.head_bytes.into()..self.head_bytes_needed.into()];
            let (piece, rest) = bytes.split_at(gap.len().min(bytes.len()));
            gap[..piece.len()].copy_from_slice(piece);
            (self.head_bytes, bytes) = (self.head_bytes + piece.len() as u8, rest);
            if self.head_bytes == self.head_bytes_needed {
                self.read_head()?;
            }
        }
        let (piece, surplus) = bytes.split_at(self.tail.len().min(bytes.len()));
        self.tail = self.tail.strip_prefix(piece).ok_or_else(|| self.wrong_reply())?;
        ensure!(surplus.is_empty(), "the store sent bytes that answer no request");
        Ok(())
    }

    fn read_head(&mut self) -> Result<()> {
        let head = u128::from_le_bytes(self.head);
        let (number, stamp) = (head as u64, Stamp::from_bits((head >> 64) as u64));
        match self.last_step() {
            Step::Add { tally, .. } => {
                tally.note(number)?;
                let is_rising = self.round == 0 || number > self.count.into();
                ensure!(is_rising, "{} went back to {number}", tally.subject);
                self.count = number as u32;
            }
            Step::Get(family, pick) if number == family.value_bytes as u64 => {
                self.tail = family.value(self.index(*pick, family.indices.end));
            }
            Step::ReadState { .. } | Step::SwapState(_) if self.head_bytes == NUMBER_BYTES => {
                ensure!(number >= Stamp::BYTES as u64, self.wrong_reply());
                self.head_bytes_needed += Stamp::BYTES as u8;
            }
            Step::ReadState { state, .. } => {
                self.tail = state.check(number, stamp, self.stamp.version)?;
                self.stamp = stamp;
            }
            Step::SwapState(state) => {
                // Either this rank's write took, or another's had come first.
                self.tail = state.check(number, stamp, self.stamp.version + 1)?;
                self.stamp = stamp;
                if stamp.writer == self.number {
                    state.note_win(stamp.version)?;
                }
            }
            _ => return Err(self.wrong_reply()),
        }
        Ok(())
    }

    fn last_step(&self) -> &'a Step {
        &self.script.steps[usize::from(self.next_step) - 1]
    }

    #[cold]
    fn wrong_reply(&self) -> anyhow::Error {
        let subject = match self.last_step() {
            Step::Fixed { subject, .. } => (*subject).to_owned(),
            Step::Wait(family, _) => format!("the release of a wait for {}", family.subject),
            Step::Get(family, pick) => {
                format!("{} {}", family.subject, self.index(*pick, family.indices.end))
            }
            _ => State::SUBJECT.to_owned(),
        };
        anyhow!("{subject} came back wrong")
    }

    fn index(&self, pick: Pick, key_count: u32) -> u32 {
        match pick {
            Pick::Own => self.number,
            Pick::Next => (self.number + 1) % key_count,
            Pick::Round => self.round,
            Pick::Group(size) => self.number / size,
        }
    }

    fn meets(&self, condition: Condition) -> bool {
        match condition {
            Condition::FirstRank => self.number == 0,
            Condition::LaterRank => self.number > 0,
            Condition::GroupLeader(size) => self.number.is_multiple_of(size),
            Condition::Counted(count) => self.count == count,
            Condition::EveryRounds(rounds) => (self.round + 1).is_multiple_of(rounds),
            Condition::WroteState => self.stamp.writer == self.number,
            Condition::StateVersionBelow(version) => self.stamp.version < version,
            Condition::StateVersionReached(version) => self.stamp.version >= version,
        }
    }
}
