//! The relay's logic, with no socket and no clock, so that `bench` can run thousands in a process.
//!
//! Requests gather in a batch. One batch is on the link at a time, so batches grow as the server
//! gets busier. There is no cache: every answer was read by the server after it was asked for.

mod batch;
mod client;
mod error;
mod link;
mod requests;
mod session;
mod stalls;

use std::collections::VecDeque;

use muster_wire::relay::{Answer, CLIENTS_MAX, Control, Notice, Report, Welcome};
use slab::Slab;

use batch::Batch;
use client::Client;
pub use error::{Fault, LinkError};
pub use link::read_welcome;
use session::Session;
use stalls::Watch;

/// One local connection. An id is reused only after [`Relay::disconnect`].
pub type ClientId = usize;

/// Where the relay's output for local connections goes. It never names one that has disconnected.
pub trait Clients {
    /// The same bytes for each. A long reply may come in pieces.
    fn send(&mut self, to: &[ClientId], bytes: &[u8]);

    /// The server refused the client's request. Send what it has been given, close it, and call
    /// [`Relay::disconnect`].
    fn refuse(&mut self, client: ClientId, cause: &str);
}

/// Send the link a `Hello`, and make this from what [`read_welcome`] finds. Then, in a loop:
///
/// 1. pass on what has arrived, with [`Relay::handle_requests`] and [`Relay::handle_link`];
/// 2. offer the leftover input of each client that [`Relay::poll_unblocked`] names;
/// 3. send what [`Relay::poll_batch`] gives, and if it gave anything, go back to 2.
pub struct Relay {
    welcome: Welcome,
    clients: Slab<Client>,
    /// By the id that the link knows each wait by: its clients, oldest first.
    waits: Slab<Vec<ClientId>>,
    filling: Batch,
    /// The number of the batch that is filling. The one before it may be on the link.
    batch_number: u64,
    /// The number of the last batch that the server has acknowledged.
    acknowledged: u64,
    /// The replies that the link owes, in order, and for each its run of `recipients`.
    owed: VecDeque<Owed>,
    recipients: VecDeque<ClientId>,
    /// How many of them are for the batch that has been sent.
    owed_on_link: usize,
    /// The reply that is coming in, and those of its recipients that are still connected.
    arriving: Option<Answer>,
    audience: Vec<ClientId>,
    /// The whole of that reply, which starts again if a break has cut it short.
    last_answer: Answer,
    is_reply_cut_short: bool,
    session: Option<Session>,
    blocked: Vec<ClientId>,
    unblocked: VecDeque<ClientId>,
    notices: VecDeque<Notice>,
    watch: Watch,
}

#[derive(Clone, Copy, Debug)]
struct Owed {
    answer: Answer,
    recipients: usize,
    purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Request,
    Barrier,
    /// The client's wait is over, one way or the other.
    Withdrawal,
    /// A cancel that found no wait.
    IdleCancel,
}

impl Relay {
    pub fn new(welcome: Welcome) -> Self {
        Self {
            welcome,
            clients: Slab::new(),
            waits: Slab::new(),
            filling: Batch::default(),
            batch_number: 1,
            acknowledged: 0,
            owed: VecDeque::new(),
            recipients: VecDeque::new(),
            owed_on_link: 0,
            arriving: None,
            audience: Vec::new(),
            last_answer: Answer::EMPTY,
            is_reply_cut_short: false,
            session: None,
            blocked: Vec::new(),
            unblocked: VecDeque::new(),
            notices: VecDeque::new(),
            watch: Watch::default(),
        }
    }

    /// Tells the server that `rank` has been launched on this node, so that it can name the host
    /// of a rank that never connects.
    pub fn expect(&mut self, rank: u32) {
        Control::Expect { rank }.encode(&mut self.filling.ordered);
    }

    pub fn report(&mut self, report: &Report) {
        report.encode(&mut self.filling.ordered);
    }

    /// The next thing that the server has said about the launch.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// `None` if the relay has all the connections that it can serve.
    pub fn connect(&mut self, rank: Option<u32>) -> Option<ClientId> {
        (self.clients.len() < CLIENTS_MAX).then(|| self.clients.insert(Client::new(rank)))
    }

    /// Whether every request that was taken from the client has been answered or parked. A
    /// connection that has only shut down its sending side should be kept until then.
    pub fn is_answered(&self, client: ClientId) -> bool {
        self.clients[client].last_batch <= self.acknowledged
    }

    /// Drops the client's wait and nobody else's. What was taken from it is still applied, so
    /// offer all its input first.
    pub fn disconnect(&mut self, id: ClientId) {
        self.clients[id].is_connected = false;
        self.audience.retain(|&other| other != id);
        self.close_finished(id);
    }

    /// Whether the server has acknowledged everything, so that closing the link loses nothing.
    pub fn is_drained(&self) -> bool {
        self.filling.is_empty() && self.link_is_free()
    }

    /// Whether the client has whole requests that the relay has not taken yet. If not, any input
    /// that is left over is a request that is still incomplete.
    pub fn is_blocked(&self, client: ClientId) -> bool {
        self.clients[client].is_blocked
    }

    /// Whether the client has sent what is either a whole DELETE_KEY or half an APPEND, which happens
    /// once at most. Close it if that lasts for [`muster_wire::pytorch::old::VALUE_TIMEOUT`].
    pub fn owes_a_value(&self, client: ClientId) -> bool {
        self.clients[client].owes_a_value
    }

    /// The next client whose leftover input can make progress.
    pub fn poll_unblocked(&mut self) -> Option<ClientId> {
        loop {
            let id = self.unblocked.pop_front()?;
            if self.clients.get(id).is_some_and(|client| client.is_connected) {
                return Some(id);
            }
        }
    }

    /// Whether no batch awaits its acknowledgement.
    pub fn link_is_free(&self) -> bool {
        self.acknowledged + 1 == self.batch_number
    }

    fn block(&mut self, id: ClientId) {
        if !std::mem::replace(&mut self.clients[id].is_blocked, true) {
            self.blocked.push(id);
        }
    }

    /// A batch has gone or been acknowledged, which is all that anyone is ever blocked on.
    fn unblock_all(&mut self) {
        for id in std::mem::take(&mut self.blocked) {
            self.clients[id].is_blocked = false;
            match self.clients[id].is_connected {
                true => self.unblocked.push_back(id),
                false => self.close_finished(id),
            }
        }
    }

    /// Takes a disconnected client one step nearer to being forgotten.
    fn close_finished(&mut self, id: ClientId) {
        if !self.clients[id].is_deferred {
            self.abandon_wait(id);
            let client = &mut self.clients[id];
            if let Some(ticket) = client.ticket.take() {
                Control::Pass { ticket }.encode(&mut self.filling.ordered);
            }
            if std::mem::take(&mut client.has_joined) {
                Control::Leave { rank: client.rank }.encode(&mut self.filling.ordered);
            }
            if client.last_batch <= self.acknowledged && !client.is_blocked {
                self.clients.remove(id);
                return;
            }
        }
        self.block(id);
    }

    fn owe(&mut self, answer: Answer, purpose: Purpose, to: &[ClientId]) {
        self.owed.push_back(Owed { answer, recipients: to.len(), purpose });
        self.recipients.extend(to);
    }
}
