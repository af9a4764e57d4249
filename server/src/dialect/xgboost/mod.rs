//! XGBoost's tracker. A connection carries one command; the roster is the job's.
//! `docs/protocols/xgboost.md` says where this differs from the stock tracker.

mod handover;
mod state;
pub mod tracker;

use std::net::SocketAddr;
use std::time::Instant;

use muster_wire::fit::{Fit, all, bytes_at, not};
use muster_wire::xgboost::{
    Command, MAGIC, Request, STOP, Text, decode, next_worker_frame, world_size_frame,
};
use parking_lot::Mutex;

use super::client::Progress;
use super::{Context, Dial, Dialect, Effect, Operation, Step};
use crate::jobs::{Job, ProtocolState, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Saver};
use tracker::{Identity, Ticket, Tracker, Worker};

/// How much of a printed message or an error is logged and remembered.
const MESSAGE_BYTES_MAX: usize = 1024;
/// What sorting and placing one worker costs, in the budget's steps.
const PLACING_STEPS: usize = 10;

#[derive(Clone, Copy)]
pub enum XgBoost {
    /// The input starts with the magic, which is how the protocol was recognised.
    Greeting,
    Listening,
    Parked {
        ticket: Ticket,
        since: Instant,
    },
    Done,
}

impl Dialect for XgBoost {
    const PINS: &[Protocol] = &[Protocol::XgBoost];
    type Saved = saved::XgBoost;

    /// A worker sends its magic and waits for ours. Followed by zeros it is a torch_npu size.
    fn recognise(first: &[u8]) -> Fit {
        let magic = bytes_at(first, 0, &MAGIC);
        if first.len() <= 4 { magic } else { all([magic, not(bytes_at(first, 4, &[0; 4]))]) }
    }

    fn job_state() -> Option<Box<dyn ProtocolState>> {
        Some(Box::<Mutex<Tracker>>::default())
    }

    fn open(_: &Context<'_>) -> Self {
        Self::Greeting
    }

    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        match *self {
            Self::Greeting => {
                cx.outbox.put(&MAGIC);
                *self = Self::Listening;
                Ok(Step::served(Operation::Validate, MAGIC.len()))
            }
            Self::Listening => {
                let Some((request, bytes)) = decode(input)? else { return Ok(Step::Idle) };
                Ok(Step::served(self.serve(request, cx)?, bytes))
            }
            Self::Parked { .. } if !input.is_empty() => {
                Err(Refusal::Misuse("an XGBoost worker sent more after its start"))
            }
            Self::Parked { ticket, since } => {
                let successor = cx.job.state::<Tracker>().collect(ticket);
                if let Some(next) = successor {
                    cx.outbox.put(&next_worker_frame(next.rank, next.listener));
                    cx.effects.parked.push((cx.now - since, 1));
                    self.finish(cx);
                }
                Ok(Step::Idle)
            }
            Self::Done => Ok(Step::Idle),
        }
    }

    fn leave(&mut self, _: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()> {
        if let Self::Parked { ticket, since } = std::mem::replace(self, Self::Done) {
            cx.job.state::<Tracker>().withdraw(ticket);
            cx.effects.parked.push((cx.now - since, 1));
        }
        Progress::Done(())
    }

    fn save(&self, saver: &mut Saver) -> Result<Self::Saved, Unfit> {
        Ok(match *self {
            Self::Greeting => saved::XgBoost::Greeting,
            Self::Listening => saved::XgBoost::Listening,
            Self::Parked { ticket, since } => {
                saved::XgBoost::Parked { ticket: ticket.0, since: saver.clock.save(since) }
            }
            Self::Done => saved::XgBoost::Done,
        })
    }

    fn restore(
        from: Self::Saved,
        job: &Job,
        address: Address,
        loader: &mut Loader,
    ) -> Result<Self, Unfit> {
        Ok(match from {
            saved::XgBoost::Greeting => Self::Greeting,
            saved::XgBoost::Listening => Self::Listening,
            saved::XgBoost::Parked { ticket, since } => {
                let ticket = job.state::<Tracker>().reclaim(ticket, address);
                Self::Parked { ticket, since: loader.clock.load(since) }
            }
            saved::XgBoost::Done => Self::Done,
        })
    }
}

impl XgBoost {
    fn serve(&mut self, request: Request<'_>, cx: &mut Context<'_>) -> Result<Operation, Refusal> {
        let Request { rank, task_id, command } = request;
        let who = Identity { host: cx.peer.ip(), task_id: task_id.bytes().collect() };
        let operation = match command {
            Command::Start { port, error_port } => {
                let (listener, error_listener) = (at(cx.peer, port), at(cx.peer, error_port));
                let ticket = start(Worker { identity: who, listener, error_listener }, cx)?;
                *self = Self::Parked { ticket, since: cx.now };
                return Ok(Operation::TrackerStart);
            }
            Command::Print { message } => {
                let (job, host, text) = (cx.job.name(), who.host, excerpt(message));
                tracing::info!(job, %host, rank, text, "XGBoost worker printed");
                cx.job.state::<Tracker>().note_life(rank, &who, cx.now);
                Operation::TrackerPrint
            }
            Command::Error { message } => {
                fail(rank, &who, excerpt(message), cx);
                Operation::TrackerError
            }
            Command::Shutdown => {
                cx.job.state::<Tracker>().shut_down(rank, &who, cx.now);
                Operation::TrackerShutdown
            }
        };
        self.finish(cx);
        Ok(operation)
    }

    /// Closing first also keeps the worker's own close from being reported as a disconnect.
    fn finish(&mut self, cx: &mut Context<'_>) {
        *self = Self::Done;
        cx.effects.socket.push(Effect::Close);
    }
}

fn start(worker: Worker, cx: &mut Context<'_>) -> Result<Ticket, Refusal> {
    let ranks = cx.job.ranks().ok_or(Refusal::NoRanks)?;
    let order = cx.job.spec.options.xgboost_sort_by;
    let mut tracker = cx.job.state::<Tracker>();
    let ticket = tracker.enrol(worker, cx.address, &cx.job.account, cx.now)?;
    if tracker.start_if_full(ranks, order, &mut cx.effects.wakes, cx.now) {
        cx.budget.spend(PLACING_STEPS * ranks as usize);
    }
    cx.outbox.put(&world_size_frame(ranks));
    Ok(ticket)
}

fn fail(rank: i64, who: &Identity, text: String, cx: &mut Context<'_>) {
    let stops = cx.job.spec.options.xgboost_stop_on_error;
    let failure = cx.job.state::<Tracker>().fail(rank, who, stops, cx.now);
    let (job, host, stopping) = (cx.job.name(), who.host, failure.to_stop.len());
    tracing::warn!(job, %host, rank, text, stopping, "XGBoost worker reported an error");

    let mut incidents = cx.job.incidents();
    if failure.is_first_of_its_run {
        // The first errors are the ones shown, and an earlier run's must not hide these.
        incidents.worker_errors = Default::default();
    }
    incidents.worker_errors.record((host, rank), text, cx.now);
    cx.budget.spend(stopping);
    let stop = |to| Effect::Dial(Dial { to, message: STOP.into() });
    cx.effects.socket.extend(failure.to_stop.into_iter().map(stop));
}

/// A worker names only ports. Their host is always the one that it connected from.
fn at(mut peer: SocketAddr, port: u16) -> SocketAddr {
    peer.set_port(port);
    peer
}

fn excerpt(message: Text<'_>) -> String {
    let mut bytes = message.bytes().skip_while(u8::is_ascii_whitespace);
    let start: Vec<_> = bytes.by_ref().take(MESSAGE_BYTES_MAX).collect();
    let ellipsis = if bytes.next().is_some() { "…" } else { "" };
    format!("{}{ellipsis}", String::from_utf8_lossy(start.trim_ascii_end()))
}
