//! What a session does next, and how much of its job that needs.
//!
//! A node's ranks act together, so a batch is mostly records of one kind on neighbouring keys.
//! Those are served in one step, which pays once for the locks, the clock and the journal's commit.

use muster_wire::pytorch::Request;
use muster_wire::relay::{Control, Frame, Record, RecordDecoder};

use super::launch;
use super::session::{NodeSession, open};
use super::transcript::Repeat;
use crate::dialect::client::{Progress, StoreClient};
use crate::dialect::{Context, Operation, Step, pytorch};
use crate::jobs::Refusal;
use crate::store::{Address, stem};

/// A step takes no more records once so many replies are unsent, so that back-pressure still works.
const STEP_REPLY_BYTES_MAX: usize = 32 << 10;
/// A longer record has the whole turn, under which the journal copies it once less.
const SHARED_RECORD_BYTES_MAX: usize = 64 << 10;
/// A record is copied to the store, the journal and its file.
const BYTES_PER_STEP: usize = 32;

/// What a record reads or changes, besides its own session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach<'a> {
    /// Only counts, whose order does not matter.
    Session,
    /// One key, which has this stem.
    Key(&'a [u8]),
    /// Only these can pause.
    Job,
}

impl<'a> Reach<'a> {
    #[inline(always)]
    fn of(record: &Record<'a>, bytes: usize) -> Self {
        use Control::{End, Expect, Join, Leave, Seen};
        let key = match *record {
            _ if bytes > SHARED_RECORD_BYTES_MAX => None,
            Record::Control(End | Seen { .. } | Expect { .. } | Join { .. } | Leave { .. })
            | Record::Request(Request::Ping { .. }) => return Reach::Session,
            Record::Request(Request::Add { key: pytorch::CLEAR_KEY, .. }) => None,
            Record::Request(
                Request::Set { key, .. }
                | Request::Get { key }
                | Request::Add { key, .. }
                | Request::Append { key, .. }
                | Request::CompareSet { key, .. }
                | Request::DeleteKey { key },
            )
            | Record::Barrier { key, .. } => Some(key),
            Record::Wait { mut keys, .. } | Record::Request(Request::Check { mut keys }) => {
                keys.next().filter(|_| keys.is_empty())
            }
            _ => None,
        };
        key.map_or(Reach::Job, |key| Reach::Key(stem(key)))
    }
}

impl NodeSession {
    pub fn step(
        &mut self,
        decoder: &mut RecordDecoder,
        input: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let is_shared = cx.job.journal.is_shared();
        if is_shared && self.has_work_on_job() {
            return Ok(Step::NeedsWholeTurn);
        }
        if self.transcript.is_repeating() {
            return self.repeat_a_frame(cx);
        }
        if let Some(Progress::Paused) = self.client.as_mut().map(|client| client.withdraw(cx)) {
            return Ok(Step::Paused);
        }
        // Nothing can go in the middle of a reply.
        if !self.is_mid_request() {
            if let Some(stop) = self.announce_releases(cx)? {
                return Ok(stop);
            }
            if std::mem::take(&mut self.has_notices) {
                launch::send_notices(self.link_id, &mut self.transcript, cx);
            }
        }
        let Some((record, bytes)) = decoder.decode(input, cx.limits)? else {
            return self.transcript.pay().map(|()| Step::Idle);
        };
        match Reach::of(&record, bytes) {
            reach @ Reach::Key(stem) if is_shared => {
                if self.client.is_none() && cx.job.is_reset_armed() {
                    return Ok(Step::NeedsWholeTurn);
                }
                self.in_key_turn(stem, cx, |it, cx| it.serve_alike(reach, decoder, input, cx))
            }
            Reach::Job if is_shared => Ok(Step::NeedsWholeTurn),
            reach => self.counting_joins(cx.job, |it| it.serve_alike(reach, decoder, input, cx)),
        }
    }

    fn has_work_on_job(&self) -> bool {
        self.has_notices
            || self.transcript.is_repeating()
            || self.waits.tickets.is_in_use()
            || self.client.as_ref().is_some_and(StoreClient::has_work_left)
    }

    #[inline]
    fn in_key_turn<T>(
        &mut self,
        stem: &[u8],
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Self, &mut Context<'_>) -> T,
    ) -> T {
        let turn = cx.job.journal.take_key_turn(stem);
        let outcome = work(self, cx);
        if let Some(turn) = turn {
            self.record_progress(cx);
            turn.commit();
        }
        outcome
    }

    /// Returns the step to end with, if it could not announce them all.
    #[inline]
    fn announce_releases(&mut self, cx: &mut Context<'_>) -> Result<Option<Step>, Refusal> {
        while let Some((id, wait)) = self.waits.next_woken() {
            // The write that released it may not have been committed until its key is let go.
            let key = pytorch::sole_key(wait).cloned();
            if key.is_none() && cx.job.journal.is_shared() {
                return Ok(Some(Step::NeedsWholeTurn));
            }
            self.in_key_turn(key.as_deref().map_or(&[], stem), cx, |it, cx| {
                let client = open(&mut it.client, it.joined, false, cx)?;
                it.waits.announce(id, key.as_ref(), &client.store, &mut it.transcript, cx)
            })?;
            if cx.budget.is_spent() {
                return Ok(Some(Step::Paused));
            }
        }
        Ok(None)
    }

    /// Serves the first record, which has this reach, and those behind it that are like it.
    fn serve_alike(
        &mut self,
        reach: Reach<'_>,
        decoder: &mut RecordDecoder,
        input: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let (mut operation, mut served, mut requests) = (Operation::Relay, 0, 0);
        // One that is malformed is refused in a step of its own.
        while let Ok(Some((record, bytes))) = &decoder.decode(&input[served..], cx.limits) {
            let (rest, earlier_wakes) = (&input[served..], cx.effects.wakes.len());
            let is_alike = || {
                matches!(record, Record::Barrier { .. }) == (operation == Operation::Barrier)
                    && Reach::of(record, *bytes) == reach
            };
            if served > 0 && !is_alike() {
                break;
            }
            let added = match *record {
                Record::Request(request @ Request::Add { .. }) if reach != Reach::Job => {
                    self.add_together(request, *bytes, rest, cx)
                }
                _ => None,
            };
            let records = added.unwrap_or(1);
            operation = match added {
                Some(_) => Operation::Add,
                None => match self.serve(record, &rest[..*bytes], cx)? {
                    Progress::Done(operation) => operation,
                    Progress::Paused => return Ok(Step::Paused),
                },
            };
            decoder.next_record();
            self.transcript.count_applied(records * bytes)?;
            (served, requests) = (served + records * bytes, requests + records as u32);
            if !matches!(record, Record::Control(Control::Use { .. })) {
                self.waits.tickets.end_use();
            }
            if self.take_own_wakes(earlier_wakes, cx)
                || reach == Reach::Job
                || input.get(served) != input.first()
                || cx.budget.is_spent()
                || cx.outbox.unsent() >= STEP_REPLY_BYTES_MAX
            {
                break;
            }
            cx.budget.spend(2 + bytes / BYTES_PER_STEP);
        }
        Ok(Step::Served { operation, bytes: served, requests })
    }

    /// Makes one write of ADDs that are the same, and deals out the totals. Returns how many there
    /// were, or `None` if they must be served one by one.
    fn add_together(
        &mut self,
        request: Request<'_>,
        bytes: usize,
        input: &[u8],
        cx: &mut Context<'_>,
    ) -> Option<usize> {
        let Request::Add { key, delta } = request else { return None };
        let same = input.chunks_exact(bytes).take_while(|it| *it == &input[..bytes]);
        let records = same.take(cx.budget.left() / 2).count();
        cx.budget.spend(records);
        if records < 2 {
            return None;
        }
        let client = open(&mut self.client, self.joined, pytorch::starts_a_launch(&request), cx);
        let (mut total, satisfied) =
            client.ok()?.store.add_repeatedly(key, delta, records as u32)?;
        let mut reply = [Frame::REPLY[0]; 9];
        for _ in 0..records {
            total += delta;
            reply[1..].copy_from_slice(&total.to_le_bytes());
            self.transcript.say(&reply, cx);
        }
        cx.wake(satisfied);
        Some(records)
    }

    /// Its own ranks hear of their release before the reply to whatever is next, as they would on
    /// a connection of their own. Returns whether any was woken.
    #[inline]
    fn take_own_wakes(&mut self, from: usize, cx: &mut Context<'_>) -> bool {
        let own = (self.address.reactor, self.address.connection);
        let is_own = |it: &mut Address| (it.reactor, it.connection) == own;
        cx.effects.wakes.len() > from
            && cx.effects.wakes.extract_if(from.., is_own).map(|it| self.wake(it.tag)).count() > 0
    }

    fn repeat_a_frame(&mut self, cx: &mut Context<'_>) -> Result<Step, Refusal> {
        match self.transcript.next_repeat()? {
            Repeat::Frame(frame) => cx.outbox.put(frame),
            Repeat::Read(request) => {
                let client = self.client.get_or_insert_with(|| StoreClient::open(cx, false));
                if !client.is_mid_request() {
                    cx.outbox.put(&Frame::REPLY);
                }
                if let Progress::Paused = pytorch::serve_at_once(request, client, cx)? {
                    return Ok(Step::Paused);
                }
                self.client.take_if(|_| self.joined == 0);
            }
        }
        self.transcript.finish_repeat();
        Ok(Step::served(Operation::Relay, 0))
    }
}
