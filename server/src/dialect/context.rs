//! What a reactor lends a dialect, and what the dialect asks for in return.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use muster_wire::Limits;

use super::{Budget, Outbox};
use crate::jobs::{Job, Refusal};
use crate::store::{Address, Satisfied, Wait, Wakes};

pub struct Context<'a> {
    pub job: &'a Job,
    pub limits: &'a Limits,
    pub now: Instant,
    /// This connection, with a tag of 0.
    pub address: Address,
    pub peer: SocketAddr,
    pub privacy: Privacy,
    pub outbox: &'a mut Outbox,
    pub budget: &'a mut Budget,
    pub effects: &'a mut Effects,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privacy {
    Plaintext,
    /// TLS with no certificate from the client, as a relay's link is.
    Encrypted,
    /// TLS with one of the tenant's certificates.
    Certified,
}

impl Context<'_> {
    #[inline]
    pub fn wake(&mut self, satisfied: Satisfied) {
        self.budget.spend(satisfied.wake(&mut self.effects.wakes));
    }

    #[inline]
    pub fn note_waits_ended(&mut self, wait: &Wait, clients: u32) {
        self.effects.parked.extend((clients > 0).then(|| (self.now - wait.parked_at(), clients)));
    }
}

/// For changing a job off the reactors. Nothing pauses and replies go nowhere.
pub fn without_connection<T>(
    job: &Job,
    now: Instant,
    work: impl FnOnce(&mut Context<'_>) -> T,
) -> (T, Wakes) {
    let mut effects = Effects::default();
    let outcome = work(&mut Context {
        job,
        limits: &Limits::default(),
        now,
        address: Address::NOWHERE,
        peer: job.spec.address,
        privacy: Privacy::Plaintext,
        outbox: &mut Outbox::default(),
        budget: &mut Budget::new(usize::MAX),
        effects: &mut effects,
    });
    (outcome, effects.wakes)
}

/// Everything besides replies that a reactor must carry out once the dialect returns.
#[derive(Debug, Default)]
pub struct Effects {
    pub wakes: Wakes,
    pub socket: Vec<Effect>,
    /// How long each wait that has just ended was parked, and how many clients it had.
    pub parked: Vec<(Duration, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Read no more, send what has been written, and close.
    Close,
    /// However the connection ends from now on, the peer sees a reset and not an end of stream.
    ResetOnClose,
    /// Acknowledge what has arrived now, for a peer whose Nagle algorithm is holding the rest.
    QuickAck,
    /// Step the session at this time, even with no input. It replaces an earlier timer.
    Timer(Instant),
    Dial(Dial),
    /// The input so far, and all that follows, is TLS. Step the session with what is inside it.
    StartTls {
        for_relay: bool,
    },
    /// Count and log a refusal that closes no connection here: that of a rank behind a relay.
    Report(Refusal),
    /// The same, for a client on another host that rank 0's relay has turned away.
    ReportFor(SocketAddr, Refusal),
}

/// A connection to open, write to once, and close.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dial {
    pub to: SocketAddr,
    pub message: Vec<u8>,
}

/// How far one call to a session got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// So many requests are done, or parked. Their `bytes` come off the front of the input.
    Served { operation: Operation, bytes: usize, requests: u32 },
    /// Nothing more can be done until bytes or a wake-up arrive.
    Idle,
    /// The budget ran out in the middle of something. Call again with the same input.
    Paused,
    /// What comes next cannot be done while the journal's turn is shared.
    NeedsWholeTurn,
}

impl Step {
    /// One request.
    #[inline]
    pub fn served(operation: Operation, bytes: usize) -> Self {
        Self::Served { operation, bytes, requests: 1 }
    }
}

labels! {
    /// The `operation` label of the request histogram, shared by all dialects.
    pub enum Operation {
        Validate => "validate",
        Set => "set",
        CompareSet => "compare_set",
        Get => "get",
        Add => "add",
        Check => "check",
        Wait => "wait",
        NumKeys => "num_keys",
        DeleteKey => "delete_key",
        Append => "append",
        MultiGet => "multi_get",
        MultiSet => "multi_set",
        CancelWait => "cancel_wait",
        Ping => "ping",
        Stop => "stop",
        QueuePush => "queue_push",
        QueuePop => "queue_pop",
        QueueLen => "queue_len",
        ListKeys => "list_keys",
        Barrier => "barrier",
        Relay => "relay",
        TrackerStart => "tracker_start",
        TrackerPrint => "tracker_print",
        TrackerError => "tracker_error",
        TrackerShutdown => "tracker_shutdown",
        CheckIn => "check_in",
    }
}
