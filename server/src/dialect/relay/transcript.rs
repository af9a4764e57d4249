//! What a session has applied, and what it has sent that its relay may have missed.

use std::sync::Arc;

use muster_wire::Limits;
use muster_wire::pytorch::{Decoder, Request};
use muster_wire::relay::Frame;

use crate::accounts::{Account, Charge, OverQuota, Resource};
use crate::dialect::Context;
use crate::jobs::Refusal;
use crate::journal::{Entry, SessionChange};

/// Before each frame: a `u64` of twice its length, plus 1 if it is a request to read again.
const HEAD_BYTES: usize = 8;
/// The buffer of frames is never made smaller than this, nor charged less. So a full quota does
/// not refuse a small reply.
const SPARE_BYTES: usize = 2048;
/// Every link has a buffer of frames at once, so it grows by a quarter, in steps of this.
const GROWTH_BYTES: usize = 256;
/// A request that was served once is served again, even if the limits have since been lowered.
pub const NO_LIMITS: Limits = Limits {
    key_bytes_max: 1 << 31,
    value_bytes_max: 1 << 31,
    request_keys_max: 1 << 31,
    request_bytes_max: 1 << 31,
};
const GARBLED: Refusal = Refusal::Misuse("its session's saved frames are garbled");

/// The default keeps nothing, for a link that cannot resume.
#[derive(Default)]
pub struct Transcript(pub(super) Option<Kept>);

pub(super) struct Kept {
    pub id: u64,
    link_id: usize,
    /// Bytes of records.
    pub applied: u64,
    /// How many frames the relay has confirmed. The rest are in `frames`, from `start`.
    pub seen: u64,
    frames: Vec<u8>,
    start: usize,
    /// How many those are.
    unseen_frames: u64,
    /// How many bytes at the end the link has yet to be given again.
    pub unrepeated: usize,
    /// How many bytes at the end the journal lacks, and whether it lacks anything.
    unrecorded: usize,
    has_changed: bool,
    charge: Charge,
}

pub enum Repeat<'a> {
    Frame(&'a [u8]),
    Read(Request<'a>),
}

/// The first frame of `frames`, and whether it is a read.
fn first_frame(frames: &[u8]) -> Option<(&[u8], bool)> {
    let (head, rest) = frames.split_first_chunk()?;
    let head = u64::from_le_bytes(*head);
    Some((rest.get(..usize::try_from(head / 2).ok()?)?, head % 2 == 1))
}

impl Kept {
    pub fn unseen(&self) -> &[u8] {
        &self.frames[self.start..]
    }

    #[inline]
    fn keep<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]> + Clone, is_read: bool) {
        let length: usize = pieces.clone().map(<[u8]>::len).sum();
        if self.frames.capacity() - self.frames.len() < HEAD_BYTES + length {
            self.grow(HEAD_BYTES + length);
        }
        self.frames.extend_from_slice(&(2 * length as u64 + u64::from(is_read)).to_le_bytes());
        pieces.for_each(|piece| self.frames.extend_from_slice(piece));
        self.unrecorded += HEAD_BYTES + length;
        self.unseen_frames += 1;
        self.has_changed = true;
    }

    #[cold]
    fn grow(&mut self, more: usize) {
        let (length, capacity) = (self.frames.len(), self.frames.capacity());
        let capacity = (length + more).max(capacity + capacity / 4).next_multiple_of(GROWTH_BYTES);
        self.frames.reserve_exact(capacity - length);
    }

    /// Returns false if the relay cannot have had so many.
    fn forget_up_to(&mut self, frames: u64) -> bool {
        // The usual case, which need not read frames that have left the cache.
        if frames.checked_sub(self.seen) == Some(self.unseen_frames) {
            (self.seen, self.start, self.unseen_frames) = (frames, self.frames.len(), 0);
        }
        while self.seen < frames {
            let Some((frame, _)) = first_frame(self.unseen()) else { return false };
            (self.seen, self.start) = (self.seen + 1, self.start + HEAD_BYTES + frame.len());
            self.unseen_frames = self.unseen_frames.saturating_sub(1);
        }
        // The journal counts on frames that it has yet to be given.
        if 2 * self.start >= self.frames.len() && self.unrecorded == 0 {
            self.frames.drain(..std::mem::take(&mut self.start));
            if self.frames.capacity() > 8 * self.frames.len().max(SPARE_BYTES) {
                self.frames.shrink_to(SPARE_BYTES);
                self.charge.shrink_to(self.frames.capacity().max(SPARE_BYTES));
            }
        }
        true
    }
}

impl Transcript {
    pub fn keeping(id: u64, link_id: usize, account: &Arc<Account>) -> Result<Self, OverQuota> {
        Ok(Self(Some(Kept {
            id,
            link_id,
            applied: 0,
            seen: 0,
            frames: Vec::new(),
            start: 0,
            unseen_frames: 0,
            unrepeated: 0,
            unrecorded: 0,
            has_changed: false,
            charge: account.charge(Resource::Bytes, SPARE_BYTES)?,
        })))
    }

    /// The session's, if it can resume.
    pub fn id(&self) -> Option<u64> {
        self.0.as_ref().map(|kept| kept.id)
    }

    #[inline]
    pub fn say(&mut self, frame: &[u8], cx: &mut Context<'_>) {
        cx.outbox.put(frame);
        self.0.iter_mut().for_each(|kept| kept.keep([frame].into_iter(), false));
    }

    /// For a reply that is in the outbox. `answer` is what follows its first byte.
    #[inline]
    pub fn keep_reply<'a>(&mut self, answer: impl Iterator<Item = &'a [u8]> + Clone) {
        if let Some(kept) = &mut self.0 {
            kept.keep([&Frame::REPLY[..]].into_iter().chain(answer), false);
        }
    }

    /// Keeps a request in place of its reply.
    #[inline]
    pub fn keep_read(&mut self, request: &[u8]) {
        self.0.iter_mut().for_each(|kept| kept.keep([request].into_iter(), true));
    }

    #[inline]
    pub fn count_applied(&mut self, bytes: usize) -> Result<(), Refusal> {
        if let Some(kept) = &mut self.0 {
            (kept.applied, kept.has_changed) = (kept.applied.wrapping_add(bytes as u64), true);
        }
        self.pay()
    }

    #[inline]
    pub fn pay(&mut self) -> Result<(), Refusal> {
        match &mut self.0 {
            Some(Kept { frames, charge, .. }) if frames.capacity() > charge.amount() => {
                Ok(charge.resize(frames.capacity())?)
            }
            _ => Ok(()),
        }
    }

    pub fn forget_up_to(&mut self, frames: u64) -> Result<(), Refusal> {
        let is_possible = self.0.as_mut().is_some_and(|kept| kept.forget_up_to(frames));
        is_possible.then_some(()).ok_or(Refusal::Misuse("it confirms frames that it was not sent"))
    }

    /// Has every frame after the first `seen` sent again. Returns false if there were not so many.
    pub fn rewind(&mut self, seen: u64) -> bool {
        let Some(kept) = &mut self.0 else { return false };
        kept.unrepeated = 0;
        let is_possible = kept.forget_up_to(seen);
        kept.unrepeated = kept.unseen().len();
        is_possible
    }

    #[inline]
    pub fn is_repeating(&self) -> bool {
        self.0.as_ref().is_some_and(|kept| kept.unrepeated > 0)
    }

    fn unrepeated_frame(&self) -> Option<(&[u8], bool)> {
        let kept = self.0.as_ref()?;
        first_frame(&kept.frames[kept.frames.len() - kept.unrepeated..])
    }

    pub fn next_repeat(&self) -> Result<Repeat<'_>, Refusal> {
        match self.unrepeated_frame().ok_or(GARBLED)? {
            (frame, false) => Ok(Repeat::Frame(frame)),
            (read, true) => match Decoder::default().decode(read, &NO_LIMITS) {
                Ok(Some((request, _))) => Ok(Repeat::Read(request)),
                _ => Err(GARBLED),
            },
        }
    }

    pub fn finish_repeat(&mut self) {
        let bytes = self.unrepeated_frame().map_or(0, |(frame, _)| HEAD_BYTES + frame.len());
        self.0.iter_mut().for_each(|kept| kept.unrepeated -= bytes);
    }

    #[inline]
    pub fn record(&self, change: SessionChange<'_>, cx: &Context<'_>) {
        if let Some(Kept { link_id, .. }) = self.0 {
            cx.job.journal.record(Entry::Session { link_id, change });
        }
    }

    /// Call before the journal's commit, and before any of the frames is sent.
    pub fn record_progress(&mut self, is_using_ticket: bool, cx: &Context<'_>) {
        let Some(kept) = self.0.as_mut().filter(|kept| kept.has_changed) else { return };
        let frames = &kept.frames[kept.frames.len() - kept.unrecorded..];
        let Kept { link_id, applied, seen, .. } = *kept;
        let change = SessionChange::Progress { applied, seen, frames, is_using_ticket };
        cx.job.journal.record(Entry::Session { link_id, change });
        (kept.unrecorded, kept.has_changed) = (0, false);
    }

    /// For a session that is being restored.
    pub fn restore_progress(&mut self, applied: u64, frames: &[u8]) -> Result<(), Refusal> {
        if let Some(kept) = &mut self.0 {
            kept.applied = applied;
            kept.frames.extend_from_slice(frames);
            let mut rest = frames;
            let skip = || first_frame(rest).map(|(it, _)| rest = &rest[HEAD_BYTES + it.len()..]);
            kept.unseen_frames += std::iter::from_fn(skip).count() as u64;
        }
        self.pay()
    }
}
