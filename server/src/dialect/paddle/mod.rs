//! PaddlePaddle's TCPStore. `docs/protocols/paddle.md` explains the delay that quick
//! acknowledgements remove, and the races that it was hiding.

mod fetched;
mod gloo;
mod handover;

use std::time::{Duration, Instant};

use muster_wire::fit::{Fit, all, byte_at, bytes_at};
use muster_wire::paddle::{NOT_READY, Numbering, READY, Request, STARTUP_KEY, STOP_WAIT, decode};

use super::client::{Progress, StoreClient};
use super::{Context, Dialect, Effect, Operation, Step};
use crate::jobs::{Job, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Filing, Loader, Saver, Wait};
use fetched::Fetched;
use gloo::Meeting;

/// How long a WAIT is held for a new value. It is the delayed acknowledgement that each request
/// meets at the stock server, so nothing is slower here than there.
const HOLD: Duration = Duration::from_millis(40);

pub struct Paddle {
    generation: Generation,
    /// Opened by the first request.
    client: Option<StoreClient>,
    parked: Option<Parked>,
    /// `None` serves at the stock server's pace.
    guard: Option<Guard>,
    /// The last request had no reply to carry its acknowledgement.
    owes_acknowledgement: bool,
}

#[derive(Clone, Copy)]
enum Generation {
    /// Every generation begins with the same ADD.
    BeforeStartup,
    AfterStartup,
    Known(Numbering),
}

struct Parked {
    wait: Wait,
    /// When to answer anyway, if the key is present and only a new value is awaited.
    held_until: Option<Instant>,
}

/// What makes it safe to be quick.
#[derive(Default)]
struct Guard {
    meeting: Meeting,
    fetched: Fetched,
}

impl Dialect for Paddle {
    const PINS: &[Protocol] = &[Protocol::Paddle, Protocol::PaddleLegacy];
    type Saved = saved::Paddle;

    /// A small opcode as a `u32`. Nagle's algorithm holds back the rest until we acknowledge it.
    fn recognise(first: &[u8]) -> Fit {
        all([byte_at(first, 0, 0..=4), bytes_at(first, 1, &[0; 3])])
    }

    fn open(cx: &Context<'_>) -> Self {
        let options = &cx.job.spec.options;
        let generation = match options.protocol {
            Protocol::Paddle => Generation::Known(Numbering::Current),
            Protocol::PaddleLegacy => Generation::Known(Numbering::Legacy),
            _ => Generation::BeforeStartup,
        };
        let guard = options.paddle_quick_ack.then(Guard::default);
        Self { generation, client: None, parked: None, guard, owes_acknowledgement: false }
    }

    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        if let Some(client) = &mut self.client {
            if let Some(parked) = self.parked.take_if(|parked| parked.is_over(input, cx.now)) {
                client.end_quietly(parked.wait, cx);
                cx.outbox.put(&STOP_WAIT);
            }
            if let Progress::Paused = client.withdraw(cx) {
                return Ok(Step::Paused);
            }
        }
        let decoded = self.generation.numbering(input).map(|it| decode(input, it, cx.limits));
        let Some((request, bytes)) = decoded.transpose()?.flatten() else {
            let is_owed = std::mem::take(&mut self.owes_acknowledgement) || !input.is_empty();
            if is_owed && self.is_quick() {
                cx.effects.socket.push(Effect::QuickAck);
            }
            return Ok(Step::Idle);
        };
        let operation = self.serve(request, cx)?;
        self.owes_acknowledgement = operation == Operation::Set;
        Ok(Step::served(operation, bytes))
    }

    fn leave(&mut self, _: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()> {
        let Some(client) = &mut self.client else { return Progress::Done(()) };
        match self.parked.take() {
            Some(Parked { wait, held_until: None }) => _ = client.abandon(wait, cx),
            Some(Parked { wait, .. }) => client.end_quietly(wait, cx),
            None => {}
        }
        client.leave(cx)
    }

    fn save(&self, saver: &mut Saver) -> Result<Self::Saved, Unfit> {
        handover::save(self, saver)
    }

    fn restore(
        from: Self::Saved,
        job: &Job,
        address: Address,
        loader: &mut Loader,
    ) -> Result<Self, Unfit> {
        handover::restore(from, job, address, loader)
    }
}

impl Paddle {
    /// A connection that the guard can no longer cover goes back to the stock pace.
    fn is_quick(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.fetched.is_complete())
    }

    fn serve(&mut self, request: Request<'_>, cx: &mut Context<'_>) -> Result<Operation, Refusal> {
        let Self { generation, client, parked, guard, .. } = self;
        let starts_a_launch = request == Request::Add { key: STARTUP_KEY, delta: 1 };
        if let Generation::BeforeStartup = generation {
            *generation = match starts_a_launch {
                true => Generation::AfterStartup,
                false => Generation::Known(Numbering::Current),
            };
        }
        let store = &client.get_or_insert_with(|| StoreClient::open(cx, starts_a_launch)).store;

        Ok(match request {
            Request::Add { key, delta } => {
                let (total, satisfied) = store.add(key, delta)?;
                cx.outbox.put(&total.to_le_bytes());
                cx.wake(satisfied);
                Operation::Add
            }
            Request::Set { key, value } => {
                cx.wake(store.set(key, value)?);
                if let Some(copy) = guard.as_mut().and_then(|guard| guard.meeting.note_set(key)) {
                    cx.wake(store.set(&copy, value)?);
                }
                Operation::Set
            }
            Request::Get { key } => {
                let copy = guard.as_mut().and_then(|guard| guard.meeting.note_get(key));
                let key = copy.as_deref().unwrap_or(key);
                let version = store.read(key, |found| {
                    match found {
                        Some((value, _)) => cx.outbox.put_value(value),
                        None => cx.outbox.put_blob(&[]),
                    }
                    found.map(|(_, version)| version)
                });
                if let Some((guard, version)) = guard.as_mut().zip(version) {
                    guard.fetched.remember(key, version, &cx.job.account);
                }
                Operation::Get
            }
            Request::Check { key } => {
                cx.outbox.put(if store.contains(key) { &READY } else { &NOT_READY });
                Operation::Check
            }
            Request::Wait { .. } if parked.is_some() => {
                return Err(Refusal::Misuse("a second WAIT while one is parked"));
            }
            Request::Wait { key } => {
                let copy = guard.as_ref().and_then(|guard| guard.meeting.copy_of(key));
                let key = copy.as_deref().unwrap_or(key);
                let seen = guard.as_ref().and_then(|guard| guard.fetched.version(key));
                let stale = seen.filter(|&seen| store.read(key, |it| Some(it?.1)) == Some(seen));
                let mut filing = Filing::new(cx.address, cx.now, 1);
                match stale {
                    Some(version) => store.file_past(&mut filing, key, version)?,
                    None => store.file(&mut filing, key)?,
                }
                let held_until = stale.map(|_| cx.now + HOLD);
                *parked = filing.finish().map(|wait| Parked { wait, held_until });
                match parked {
                    Some(_) => cx.effects.socket.extend(held_until.map(Effect::Timer)),
                    None => cx.outbox.put(&STOP_WAIT),
                }
                Operation::Wait
            }
            // It asks the stock server to exit, which is not for one job to ask here.
            Request::Stop => {
                cx.outbox.put(&STOP_WAIT);
                Operation::Stop
            }
        })
    }
}

impl Generation {
    /// How to read the request at the start of `input`, if that can be said yet.
    fn numbering(&mut self, input: &[u8]) -> Option<Numbering> {
        match *self {
            Self::BeforeStartup => Some(Numbering::Current),
            Self::AfterStartup => {
                Numbering::of_second_request(input).inspect(|it| *self = Self::Known(*it))
            }
            Self::Known(numbering) => Some(numbering),
        }
    }
}

impl Parked {
    /// More input ends a hold, so that replies stay in the order that the stock server gives.
    fn is_over(&self, input: &[u8], now: Instant) -> bool {
        self.wait.is_released()
            || self.held_until.is_some_and(|until| now >= until || !input.is_empty())
    }
}
