//! PyTorch's TCPStore. `docs/protocols/pytorch.md` says where this differs from the stock server.

mod old;

use std::ops::ControlFlow;
use std::time::Instant;

use muster_wire::fit::{Fit, all, bytes_at};
use muster_wire::pytorch::{
    Decoder, MAGIC, NOT_READY, Numbering, Opcode, READY, Request, STARTUP_KEY, STOP_WAITING,
    WAIT_CANCELED,
};
use muster_wire::relay::{is_barrier_counter, is_exit_barrier};

use super::client::{Progress, StoreClient, finished};
use super::{Context, Dialect, Operation, Step};
use crate::jobs::{Job, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Arrival, Key, Loader, Saver, Store, Swap, Wait};
pub use old::OldPyTorch;

/// An ADD on it empties the store, but for [`OWN_KEYS`]. Rank 0's shim sends one where stock
/// PyTorch would start a new server, since every release can send that request and awaits its reply.
pub const CLEAR_KEY: &[u8] = b"/muster/clear";
const OWN_KEYS: &[u8] = b"/muster/";
/// In place of a PING's echo, it makes a plaintext PyTorch client fail at once.
const TLS_REQUIRED: [u8; 4] = 0x7F4C_5352_u32.to_le_bytes();
/// PyTorch polls every 10 ms, so the job hears of a rank that does about once a second.
const POLLS_PER_NOTE: u8 = 100;

#[derive(Default)]
pub struct PyTorch {
    decoder: Decoder,
    validated: bool,
    /// ADDs of 0 since one was last looked at.
    polls: u8,
    /// Opened by the first request that is not part of the handshake.
    client: Option<StoreClient>,
    waits: Waits,
}

/// Replies carry no request id, so a connection can park only one wait.
#[derive(Default)]
struct Waits {
    pub parked: Option<Wait>,
    /// A key of the wait that was cancelled last, and when that wait began. Some clients wait in
    /// ten-second slices, and an operator wants to know how long they have been at it in all.
    pub cancelled: Option<Box<(Key, Instant)>>,
    /// The key that ended the last wait, until the client acts on it. It may be a queue.
    pub woken_by: Option<Key>,
}

impl Dialect for PyTorch {
    const PINS: &[Protocol] = &[Protocol::PyTorch];
    type Saved = saved::PyTorch;

    fn recognise(first: &[u8]) -> Fit {
        all([
            bytes_at(first, 0, &[Opcode::Validate as u8]),
            bytes_at(first, 1, &MAGIC.to_le_bytes()),
        ])
    }

    fn refuse(refusal: &Refusal, cx: &mut Context<'_>) {
        if let Refusal::Tls(_) = refusal {
            cx.outbox.put(&TLS_REQUIRED);
        }
    }

    fn open(_: &Context<'_>) -> Self {
        Self::default()
    }

    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        if let Some(client) = &mut self.client {
            if let Progress::Paused = client.withdraw(cx) {
                return Ok(Step::Paused);
            }
            if !client.is_mid_request() {
                self.waits.answer_if_released(cx);
            }
        }
        let Some((request, bytes)) = self.decoder.decode(input, cx.limits)? else {
            return Ok(Step::Idle);
        };
        let Progress::Done(operation) = self.serve(request, cx)? else { return Ok(Step::Paused) };
        self.decoder.next_request();
        self.waits.woken_by.take_if(|_| operation != Operation::CancelWait);
        Ok(Step::served(operation, bytes))
    }

    fn leave(&mut self, _: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()> {
        let Some(client) = &mut self.client else { return Progress::Done(()) };
        if !client.is_mid_request() {
            self.waits.answer_if_released(cx);
        }
        if let Some(wait) = self.waits.parked.take() {
            let key = sole_key(&wait).cloned();
            if !client.abandon(wait, cx) {
                self.waits.woken_by = key;
            }
        }
        if let Some(key) = self.waits.woken_by.take() {
            client.store.offer_again(&key, &mut cx.effects.wakes);
        }
        client.leave(cx)
    }

    fn save(&self, saver: &mut Saver) -> Result<saved::PyTorch, Unfit> {
        let Self { decoder: _, polls: _, validated, client, waits } = self;
        let Waits { parked, cancelled, woken_by } = waits;
        Ok(saved::PyTorch {
            validated: *validated,
            has_store: StoreClient::save(client, saver)?,
            parked: parked.as_ref().map(|wait| saver.wait(wait)),
            cancelled: saver.retry(&cancelled.as_deref().cloned()),
            woken_by: woken_by.as_ref().map(|key| saver.key(key)),
        })
    }

    fn restore(
        from: Self::Saved,
        _: &Job,
        address: Address,
        loader: &mut Loader,
    ) -> Result<Self, Unfit> {
        let saved::PyTorch { validated, has_store, parked, cancelled, woken_by } = from;
        let waits = Waits {
            parked: parked
                .map(|wait| loader.wait(wait, address).map(excuse_if_finished))
                .transpose()?,
            cancelled: loader.retry(cancelled)?.map(Box::new),
            woken_by: woken_by.map(|key| loader.key(key)).transpose()?,
        };
        let client = StoreClient::restore(has_store, loader);
        Ok(Self { validated, client, waits, ..Self::default() })
    }
}

impl PyTorch {
    fn with_numbering(numbering: Numbering) -> Self {
        Self { decoder: Decoder::new(numbering), ..Self::default() }
    }

    fn count_poll(&mut self, key: &[u8], cx: &Context<'_>) {
        self.polls = (self.polls + 1) % POLLS_PER_NOTE;
        if self.polls == 0 && is_barrier_counter(key) {
            cx.job.stalls().note_direct_poll(key, cx.now);
        }
    }

    /// Ends the parked wait with no reply, for a client that has stopped listening for one.
    fn forget_wait(&mut self, cx: &mut Context<'_>) {
        if let Some((client, wait)) = self.client.as_mut().zip(self.waits.parked.take()) {
            client.cancel(wait, cx);
        }
    }

    fn serve(
        &mut self,
        request: Request<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Progress<Operation>, Refusal> {
        if let Request::Add { key, delta: 0 } = request {
            self.count_poll(key, cx);
        }
        let Self { validated, client, waits, .. } = self;
        macro_rules! client {
            () => {
                client.get_or_insert_with(|| StoreClient::open(cx, starts_a_launch(&request)))
            };
        }

        Ok(Progress::Done(match request {
            Request::Validate if *validated => return Err(Refusal::Misuse("a second VALIDATE")),
            Request::Validate => {
                *validated = true;
                Operation::Validate
            }
            Request::Ping { nonce } => {
                cx.outbox.put(&nonce);
                Operation::Ping
            }
            Request::Wait { keys } => {
                let since = waits.begin(keys, cx)?;
                let wait = finished!(client!().wait(keys, cx.address, since, 1, cx)?);
                waits.park(wait, cx);
                Operation::Wait
            }
            Request::Barrier { key, world_size } => {
                let since = waits.begin([key], cx)?;
                match client!().store.arrive(key, world_size, cx.address, since)? {
                    Arrival::Parked(wait) => waits.park(Some(wait), cx),
                    Arrival::Passed(satisfied) => {
                        waits.park(None, cx);
                        cx.wake(satisfied);
                    }
                }
                Operation::Barrier
            }
            Request::CancelWait => {
                waits.cancel(client!(), cx);
                Operation::CancelWait
            }
            request => finished!(serve_at_once(request, client!(), cx)?),
        }))
    }
}

pub fn starts_a_launch(request: &Request<'_>) -> bool {
    matches!(request, Request::Add { key: STARTUP_KEY, delta: 1 })
}

/// Serves a request that never parks. If it is refused, no reply has been written.
#[inline]
pub fn serve_at_once(
    request: Request<'_>,
    client: &mut StoreClient,
    cx: &mut Context<'_>,
) -> Result<Progress<Operation>, Refusal> {
    Ok(Progress::Done(match request {
        Request::Set { key, value } => {
            let satisfied = client.store.set(key, value)?;
            cx.wake(satisfied);
            Operation::Set
        }
        Request::Append { key, value } => {
            let satisfied = client.store.append(key, value, cx.limits.value_bytes_max)?;
            cx.wake(satisfied);
            Operation::Append
        }
        Request::MultiSet { pairs } => {
            finished!(client.set_all(pairs, cx)?);
            Operation::MultiSet
        }
        Request::CompareSet { key, expected, desired } => {
            match client.store.compare_set(key, expected, desired)? {
                Swap::Stored(value, satisfied) => {
                    cx.outbox.put_value(&value);
                    cx.wake(satisfied);
                }
                Swap::Differs(current) => cx.outbox.put_value(&current),
                // Odd, but clients and PyTorch's own tests count on it.
                Swap::Absent => cx.outbox.put_blob(expected),
            }
            Operation::CompareSet
        }
        Request::Add { key: CLEAR_KEY, .. } => {
            finished!(client.clear(OWN_KEYS, cx));
            cx.outbox.put_u64(0);
            Operation::Add
        }
        Request::Add { key, delta } => {
            let (total, satisfied) = client.store.add(key, delta)?;
            cx.outbox.put(&total.to_le_bytes());
            cx.wake(satisfied);
            Operation::Add
        }
        Request::Get { key } => {
            reply_with_value(&client.store, key, cx);
            Operation::Get
        }
        Request::MultiGet { keys } => {
            finished!(client.read_each(keys, cx, |store, key, cx| {
                reply_with_value(store, key, cx);
                ControlFlow::Continue(())
            }));
            Operation::MultiGet
        }
        Request::Check { keys } => {
            let ready = finished!(client.check(keys, cx));
            cx.outbox.put(&[if ready { READY } else { NOT_READY }]);
            Operation::Check
        }
        Request::NumKeys => {
            let count = client.store.value_count();
            cx.budget.spend(client.store.shard_count() / 4);
            cx.outbox.put_u64(count as u64);
            Operation::NumKeys
        }
        Request::ListKeys => {
            finished!(client.list_keys(cx));
            Operation::ListKeys
        }
        Request::DeleteKey { key } => {
            let removed = client.store.delete(key);
            cx.outbox.put_u64(removed.into());
            Operation::DeleteKey
        }
        Request::QueuePush { key, value } => {
            client.store.push(key, value, &mut cx.effects.wakes)?;
            Operation::QueuePush
        }
        Request::QueuePop { key } => {
            match client.store.pop(key) {
                Some((item, length_before)) => {
                    cx.outbox.put_u64(length_before as u64);
                    cx.outbox.put_value(&item);
                }
                None => cx.outbox.put_u64(0),
            }
            Operation::QueuePop
        }
        Request::QueueLen { key } => {
            let length = client.store.queue_len(key);
            cx.outbox.put_u64(length as u64);
            Operation::QueueLen
        }

        Request::Ping { nonce } => {
            cx.outbox.put(&nonce);
            Operation::Ping
        }
        Request::Validate
        | Request::Wait { .. }
        | Request::Barrier { .. }
        | Request::CancelWait => {
            return Err(Refusal::Misuse("that request needs a connection of its own"));
        }
    }))
}

/// A key with no value reads as an empty one.
#[inline]
fn reply_with_value(store: &Store, key: &[u8], cx: &mut Context<'_>) {
    store.read(key, |found| match found {
        Some((value, _)) => cx.outbox.put_value(value),
        None => cx.outbox.put_blob(&[]),
    });
}

pub fn sole_key(wait: &Wait) -> Option<&Key> {
    wait.keys().first().filter(|_| wait.keys().len() == 1)
}

/// A node that has finished may wait long for one that saves a last checkpoint.
pub fn excuse_if_finished(mut wait: Wait) -> Wait {
    if sole_key(&wait).is_some_and(|key| is_exit_barrier(key)) {
        wait.set_expected();
    }
    wait
}

impl Waits {
    /// Checks that a wait may begin, and returns the time that it counts from.
    fn begin<'k>(
        &mut self,
        keys: impl IntoIterator<Item = &'k [u8]>,
        cx: &Context<'_>,
    ) -> Result<Instant, Refusal> {
        if self.parked.is_some() {
            return Err(Refusal::Misuse("a second WAIT or BARRIER while one is parked"));
        }
        let cancelled = self.cancelled.take().map(|boxed| *boxed);
        let retried = cancelled.filter(|(key, _)| keys.into_iter().next() == Some(key));
        Ok(retried.map_or(cx.now, |(_, since)| since))
    }

    fn park(&mut self, wait: Option<Wait>, cx: &mut Context<'_>) {
        self.parked = wait.map(excuse_if_finished);
        match &mut self.parked {
            Some(wait) => wait.set_parked_at(cx.now),
            None => cx.outbox.put(&[STOP_WAITING]),
        }
    }

    /// The wait's own state decides, not the wake-up, so a late or repeated wake-up does nothing.
    #[inline]
    fn answer_if_released(&mut self, cx: &mut Context<'_>) {
        if let Some(wait) = self.parked.take_if(|wait| wait.is_released()) {
            cx.outbox.put(&[STOP_WAITING]);
            cx.note_waits_ended(&wait, 1);
            self.woken_by = sole_key(&wait).cloned();
        }
    }

    fn cancel(&mut self, client: &mut StoreClient, cx: &mut Context<'_>) {
        if let Some(wait) = self.parked.take() {
            let retry = wait.keys().first().map(|key| (key.clone(), wait.since()));
            let key = sole_key(&wait).cloned();
            if client.cancel(wait, cx) {
                self.cancelled = retry.map(Box::new);
            } else {
                cx.outbox.put(&[STOP_WAITING]);
                self.woken_by = key;
            }
        }
        cx.outbox.put(&[WAIT_CANCELED]);
    }
}
