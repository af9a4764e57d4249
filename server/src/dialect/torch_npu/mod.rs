//! Ascend torch_npu's ParallelStore. A client is a connection and a tag, since one node's proxy
//! carries all its ranks. `docs/protocols/torch-npu.md` says where this differs from stock.

mod first_bytes;

use ahash::HashMap;
use muster_wire::fit::Fit;
use muster_wire::torch_npu::{
    DIRECT, Decoder, Header, Kind, Layout, NOT_READY, READY, Request, STARTUP_KEY,
};

use super::client::{Progress, StoreClient, finished};
use super::{Context, Dialect, Effect, Operation, Step};
use crate::jobs::{Job, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Satisfied, Saver, Swap, Value, Wait};

/// Waits that one connection may park, where a real node has one for each accelerator. It bounds
/// what a single step answers or abandons.
pub const TAGS_PARKED_MAX: usize = 4096;
/// The table of waits keeps this much room however few there are.
const TAGS_KEPT: usize = 8;

#[derive(Default)]
pub struct TorchNpu {
    decoder: Decoder,
    has_spoken: bool,
    /// Opened by the first request.
    client: Option<StoreClient>,
    waits: Waits,
}

#[derive(Default)]
struct Waits {
    pub parked: HashMap<u32, (Layout, Wait)>,
    /// Tags that have had a wake-up since the last step.
    pub woken: Vec<u32>,
}

impl Dialect for TorchNpu {
    const PINS: &[Protocol] = &[Protocol::TorchNpu];
    type Saved = saved::TorchNpu;

    fn recognise(first: &[u8]) -> Fit {
        first_bytes::is_a_set(first)
    }

    fn resemble(first: &[u8]) -> Fit {
        first_bytes::is_any_request(first)
    }

    fn refuse(_: &Refusal, cx: &mut Context<'_>) {
        cx.effects.socket.push(Effect::ResetOnClose);
    }

    fn open(_: &Context<'_>) -> Self {
        Self::default()
    }

    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        if !std::mem::replace(&mut self.has_spoken, true) {
            // The client takes an end of stream for "nothing yet", and spins on it for ever.
            cx.effects.socket.push(Effect::ResetOnClose);
        }
        let Some(((header, request), bytes)) = self.decoder.decode(input, cx.limits)? else {
            self.waits.answer_woken(cx);
            return Ok(Step::Idle);
        };
        // Tagged workers have no start-up request, but they connect only when they start.
        let starts_a_launch = header.layout == Layout::Tagged
            || request == Request::Add { key: STARTUP_KEY, delta: 1 };
        let client = self.client.get_or_insert_with(|| StoreClient::open(cx, starts_a_launch));

        // The caller has timed out or gone, and would take a late answer for this request's.
        if let Some((_, wait)) = self.waits.remove(header.tag) {
            client.cancel(wait, cx);
        }
        self.waits.answer_woken(cx);
        let Progress::Done(operation) = serve(header, request, client, &mut self.waits, cx)? else {
            return Ok(Step::Paused);
        };
        self.decoder.next_request();
        Ok(Step::served(operation, bytes))
    }

    fn wake(&mut self, tag: u32) {
        self.waits.woken.push(tag);
    }

    fn leave(&mut self, _: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()> {
        let Some(client) = &mut self.client else { return Progress::Done(()) };
        for (_, wait) in std::mem::take(&mut self.waits).parked.into_values() {
            client.abandon(wait, cx);
        }
        client.leave(cx)
    }

    fn save(&self, saver: &mut Saver) -> Result<saved::TorchNpu, Unfit> {
        let Self { decoder, has_spoken, client, waits: Waits { parked, woken: _ } } = self;
        let is_tagged = |layout| match layout {
            Layout::Tagged => true,
            Layout::Untagged => false,
        };
        Ok(saved::TorchNpu {
            is_tagged: decoder.layout().map(is_tagged),
            has_spoken: *has_spoken,
            has_store: StoreClient::save(client, saver)?,
            parked: (parked.iter())
                .map(|(&tag, (layout, wait))| saved::TaggedWait {
                    tag,
                    is_tagged: is_tagged(*layout),
                    wait: saver.wait(wait),
                })
                .collect(),
        })
    }

    fn restore(
        from: Self::Saved,
        _: &Job,
        address: Address,
        loader: &mut Loader,
    ) -> Result<Self, Unfit> {
        let saved::TorchNpu { is_tagged, has_spoken, has_store, parked } = from;
        let layout = |is_tagged| if is_tagged { Layout::Tagged } else { Layout::Untagged };
        let mut waits = Waits::default();
        for saved::TaggedWait { tag, is_tagged, wait } in parked {
            let wait = loader.wait(wait, Address { tag, ..address })?;
            waits.parked.insert(tag, (layout(is_tagged), wait));
            waits.woken.push(tag);
        }
        let decoder = Decoder::with_layout(is_tagged.map(layout));
        Ok(Self { decoder, has_spoken, client: StoreClient::restore(has_store, loader), waits })
    }
}

fn serve(
    header: Header,
    request: Request<'_>,
    client: &mut StoreClient,
    waits: &mut Waits,
    cx: &mut Context<'_>,
) -> Result<Progress<Operation>, Refusal> {
    finished!(client.withdraw(cx));
    Ok(Progress::Done(match request {
        Request::Set { key, value } => {
            waits.release(client.store.set(key, value)?, cx);
            reply_with_value(header, None, cx);
            Operation::Set
        }
        Request::CompareSet { key, expected, desired } => {
            let value = match client.store.compare_set(key, expected, desired)? {
                Swap::Stored(value, satisfied) => {
                    waits.release(satisfied, cx);
                    Some(value)
                }
                Swap::Differs(current) => Some(current),
                Swap::Absent => None,
            };
            reply_with_value(header, value.as_ref(), cx);
            Operation::CompareSet
        }
        Request::Get { key } => {
            client.store.read(key, |found| reply_with_value(header, found.map(|it| it.0), cx));
            Operation::Get
        }
        Request::Add { key, delta } => {
            let (total, satisfied) = client.store.add(key, delta)?;
            waits.release(satisfied, cx);
            reply(header, &total.to_le_bytes(), cx);
            Operation::Add
        }
        Request::Check { keys } => {
            let ready = finished!(client.check(keys, cx));
            reply(header, &[if ready { READY } else { NOT_READY }], cx);
            Operation::Check
        }
        Request::Wait { .. } if waits.parked.len() >= TAGS_PARKED_MAX => {
            return Err(Refusal::Misuse("more than 4096 tags waited on one connection"));
        }
        Request::Wait { keys } => {
            let address = Address { tag: header.tag, ..cx.address };
            match finished!(client.wait(keys, address, cx.now, 1, cx)?) {
                Some(wait) => waits.park(header, wait, cx),
                None => reply(header, &[READY], cx),
            }
            Operation::Wait
        }
        Request::NumKeys => {
            reply(header, &(client.store.value_count() as u64).to_le_bytes(), cx);
            Operation::NumKeys
        }
        Request::DeleteKey { key } => {
            reply(header, &[client.store.delete(key).into()], cx);
            Operation::DeleteKey
        }
    }))
}

fn reply(header: Header, value: &[u8], cx: &mut Context<'_>) {
    header.begin_reply(Some(value.len()), |bytes| cx.outbox.put(bytes));
    cx.outbox.put_blob(value);
}

fn reply_with_value(header: Header, value: Option<&Value>, cx: &mut Context<'_>) {
    header.begin_reply(value.map(|value| value.len()), |bytes| cx.outbox.put(bytes));
    value.into_iter().for_each(|value| cx.outbox.put_value(value));
}

impl Waits {
    fn park(&mut self, header: Header, wait: Wait, cx: &mut Context<'_>) {
        self.parked.insert(header.tag, (header.layout, wait));
        // With no reply to carry an ACK, Nagle's algorithm would hold the proxy's next request.
        if header.tag != DIRECT && cx.effects.socket.last() != Some(&Effect::QuickAck) {
            cx.effects.socket.push(Effect::QuickAck);
        }
    }

    fn remove(&mut self, tag: u32) -> Option<(Layout, Wait)> {
        let removed = self.parked.remove(&tag)?;
        // Only parked waits are paid for, so the table must not outgrow them by much.
        let needed = self.parked.len().max(TAGS_KEPT);
        if self.parked.capacity() > 4 * needed {
            self.parked.shrink_to(2 * needed);
        }
        Some(removed)
    }

    /// Wakes a write's waiters. Those on this connection are answered ahead of the write itself,
    /// as the stock server does.
    fn release(&mut self, satisfied: Satisfied, cx: &mut Context<'_>) {
        let (earlier, here) = (cx.effects.wakes.len(), cx.address);
        cx.wake(satisfied);
        let is_here = |address: &mut Address| Address { tag: here.tag, ..*address } == here;
        self.woken.extend(cx.effects.wakes.extract_if(earlier.., is_here).map(|it| it.tag));
        self.answer_woken(cx);
    }

    /// The wait's own state decides, since a wake-up may be meant for the tag's previous wait.
    fn answer_woken(&mut self, cx: &mut Context<'_>) {
        for tag in std::mem::take(&mut self.woken) {
            cx.budget.spend(1);
            if self.parked.get(&tag).is_some_and(|(_, wait)| wait.is_released())
                && let Some((layout, wait)) = self.remove(tag)
            {
                reply(Header { layout, kind: Kind::Wait, tag }, &[READY], cx);
                cx.note_waits_ended(&wait, 1);
            }
        }
    }
}
