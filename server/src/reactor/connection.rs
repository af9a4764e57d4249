//! One connection, which is plain data on an ordinary socket, and a reactor's table of them.

use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slab::Slab;

use super::buffers::{Inbox, SPARE_BYTES_MAX, Spares};
use super::driver::{Driver, ReceiveMode};
use super::handle::Admitted;
use super::output::{Output, Sending};
use super::platform::Platform;
use super::timers::{Timer, Timers};
use super::tls::Tls;
use super::token::Token;
use crate::accounts::{Charge, OverQuota};
use crate::dialect::{Outbox, Session};
use crate::jobs::{Disconnect, Refusal};

/// Reading stops while this much is waiting to be served, unless it is all one request.
pub const UNSERVED_BYTES_MAX: usize = 64 << 10;
/// Serving stops while this much is waiting to be sent.
const UNSENT_BYTES_MAX: usize = 256 << 10;

/// A connection only moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// Giving up its waits.
    Leaving,
    /// Sending what it had been promised.
    Flushing,
    /// Giving the peer a moment to read that. Closing under its next write would cause a reset,
    /// and it would see only the reset.
    Draining,
    /// Waiting for the kernel to finish with its descriptor and buffers.
    Closing,
}

/// How far the session has got with its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It has seen the whole inbox and wants more.
    NeedsInput,
    /// There may be input that it has not seen.
    Runnable,
    /// It is in the middle of something.
    Paused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receiving {
    No,
    Yes,
    /// Until the buffer ring has room, or its job has caught up.
    Deferred,
}

/// Why no more input will come. What came before it is still served.
#[derive(Debug)]
pub enum InputEnd {
    Disconnected,
    Refused(Box<Refusal>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseMode {
    Plain,
    /// Its peer must never see an end of stream.
    Reset,
    /// By way of [`Phase::Draining`], since there are last replies that the peer should get.
    Drain,
}

pub struct Connection<P: Platform> {
    pub token: Token,
    pub socket: P::Socket,
    pub peer: SocketAddr,
    /// Its job, in the reactor's scheduler.
    pub job_index: usize,
    pub session: Session,
    /// The one part that is not plain data.
    pub tls: Option<Box<Tls>>,
    pub phase: Phase,
    pub progress: Progress,
    /// Whether it is in its job's queue.
    pub queued: bool,
    /// When it last ran, as its reactor's `Pace` counts.
    pub pace_window: u16,
    /// Its session's timer, or once it is leaving, when to stop trying to send.
    pub timer: Option<Instant>,
    /// We opened it, to deliver one message.
    pub dialed: bool,
    pub close_mode: CloseMode,
    pub disconnect: Option<Disconnect>,
    /// Why we are closing it, for its session to pass on.
    pub refusal: Option<Box<Refusal>>,

    pub inbox: Inbox,
    pub receiving: Receiving,
    pub received_at: Instant,
    /// How much of its input its job's intake knows of.
    pub counted_input: u32,
    /// A request of its has been finished since the intake last looked.
    pub was_served: bool,
    pub input_end: Option<InputEnd>,
    /// It has sent faster than it was served, and gets one buffer at a time until it has drained.
    pub throttled: bool,

    pub output: Output,

    pub bytes: Charge,
    pub _count: Charge,
}

impl<P: Platform> Connection<P> {
    /// What every connection is charged: itself and a spare buffer each way. Small requests stay
    /// within it, so they never touch the job's account.
    pub const BYTES: usize = size_of::<Self>() + 2 * SPARE_BYTES_MAX;

    pub fn new(
        token: Token,
        job_index: usize,
        admitted: Admitted<P>,
        bytes: Charge,
        now: Instant,
    ) -> Self {
        Self {
            token,
            socket: admitted.socket,
            peer: admitted.peer,
            job_index,
            session: Session::default(),
            tls: None,
            phase: Phase::Serving,
            progress: Progress::NeedsInput,
            queued: false,
            pace_window: 0,
            timer: None,
            dialed: false,
            close_mode: CloseMode::Plain,
            disconnect: None,
            refusal: None,
            inbox: Inbox::default(),
            receiving: Receiving::No,
            received_at: now,
            counted_input: 0,
            was_served: false,
            input_end: None,
            throttled: false,
            output: Output::default(),
            bytes,
            _count: admitted.count,
        }
    }

    /// What the session reads.
    #[inline]
    pub fn input(&mut self) -> &mut Inbox {
        self.tls.as_mut().map_or(&mut self.inbox, |tls| &mut tls.plaintext)
    }

    pub fn takes_input(&self) -> bool {
        self.phase == Phase::Serving && self.input_end.is_none()
    }

    #[inline]
    pub fn needs_input(&self) -> bool {
        self.progress == Progress::NeedsInput
    }

    /// Call when bytes arrive, before it is queued.
    pub fn note_arrival(&mut self, now: Instant) {
        // A wake-up also queues it, and then the last arrival may be minutes old.
        if self.needs_input() || !self.queued {
            self.received_at = now;
        }
        if self.needs_input() {
            self.progress = Progress::Runnable;
        }
    }

    /// The receive to start, if it is time for one.
    pub fn next_receive(&mut self) -> Option<ReceiveMode> {
        let unserved = self.inbox.unserved().len();
        let has_room = self.needs_input() || unserved < UNSERVED_BYTES_MAX;
        if self.receiving != Receiving::No || !self.takes_input() || !has_room {
            return None;
        }
        self.throttled &= unserved > 0;
        // One buffer a turn would make a large request crawl whenever turns are long.
        let is_one_large_request = self.needs_input() && unserved >= UNSERVED_BYTES_MAX;
        let is_limited = self.throttled && !is_one_large_request;
        Some(if is_limited { ReceiveMode::Once } else { ReceiveMode::Stream })
    }

    #[inline]
    pub fn start_receiving(&mut self, driver: &mut impl Driver<P>, mode: ReceiveMode) {
        self.receiving = Receiving::Yes;
        driver.receive(self.token, &self.socket, mode);
    }

    /// The outbox to give the driver, if there is one and the driver has none.
    #[inline]
    pub fn next_send(&mut self, spares: &mut Spares) -> Option<Box<Outbox>> {
        let Output { filling, sending, .. } = &mut self.output;
        let outbox = match (std::mem::take(sending), &mut self.tls) {
            (Sending::Partial(outbox), _) => outbox,
            (Sending::No, None) => filling.take()?,
            (Sending::No, Some(tls)) => tls.seal(filling, spares)?,
            (with_driver, _) => {
                *sending = with_driver;
                return None;
            }
        };
        *sending = Sending::WithDriver { unsent: outbox.unsent(), footprint: outbox.footprint() };
        Some(outbox)
    }

    /// Whether its peer is too far behind in reading, given `filling` more bytes of replies.
    #[inline]
    pub fn is_backed_up(&self, filling: usize) -> bool {
        let unsealed = self.tls.as_ref().map_or(0, |tls| tls.unsealed());
        self.output.left_to_send() + unsealed + filling >= UNSENT_BYTES_MAX
    }

    pub fn has_unsent(&self) -> bool {
        !self.output.is_empty() || self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    /// Charges the job for the connection's buffers, with the inbox at `inbox_footprint`.
    #[inline]
    pub fn update_charge(&mut self, inbox_footprint: usize) -> Result<(), OverQuota> {
        let tls = self.tls.as_ref().map_or(0, |tls| tls.footprint());
        let held = size_of::<Self>() + tls + inbox_footprint + self.output.footprint();
        self.bytes.resize(held.max(Self::BYTES))
    }

    /// Replaces its timer, or cancels it.
    pub fn set_timer(&mut self, timers: &mut Timers, at: Option<Instant>) {
        let timer = Timer::Connection(self.token);
        if let Some(earlier) = std::mem::replace(&mut self.timer, at) {
            timers.remove(earlier, timer);
        }
        at.into_iter().for_each(|at| timers.insert(at, timer));
    }

    /// Remembers the first sign of how the peer went.
    pub fn note_disconnect(&mut self, error: Option<&io::Error>) {
        self.disconnect.get_or_insert(match error.map(io::Error::kind) {
            None => Disconnect::Closed,
            Some(ConnectionReset | ConnectionAborted | BrokenPipe) => Disconnect::Reset,
            Some(_) => Disconnect::Unreachable,
        });
    }

    /// Drops the input that has not been served. Replies are still sent.
    pub fn stop_serving(&mut self) {
        self.phase = self.phase.max(Phase::Leaving);
        self.disconnect = None;
        self.discard_input();
    }

    /// Drops its replies as well.
    pub fn abort(&mut self) {
        self.stop_serving();
        self.output.is_closed = true;
    }

    pub fn discard_input(&mut self) {
        self.inbox.discard();
        self.tls.iter_mut().for_each(|tls| tls.plaintext.discard());
    }
}

/// Indexed by [`Token::index`].
pub struct Connections<P: Platform> {
    /// Boxed, since copying them all to grow would stall every job.
    slab: Slab<Box<Connection<P>>>,
    generation: u32,
}

impl<P: Platform> Connections<P> {
    pub fn new() -> Self {
        Self { slab: Slab::new(), generation: 0 }
    }

    pub fn insert(&mut self, make: impl FnOnce(Token) -> Connection<P>) -> &mut Connection<P> {
        self.generation = self.generation.wrapping_add(1);
        let entry = self.slab.vacant_entry();
        let token = Token::new(entry.key(), self.generation);
        entry.insert(Box::new(make(token)))
    }

    pub fn remove(&mut self, index: usize) -> Connection<P> {
        *self.slab.remove(index)
    }

    /// The connection that `token` names, if it is still there.
    #[inline]
    pub fn find(&mut self, token: Token) -> Option<&mut Connection<P>> {
        self.slab.get_mut(token.index()).map(Box::as_mut).filter(|it| it.token == token)
    }

    /// How many connections have come since this one.
    pub fn age(&self, token: Token) -> u32 {
        Token::new(0, self.generation.wrapping_sub(token.generation())).generation()
    }

    pub fn get(&self, index: usize) -> Option<&Connection<P>> {
        self.slab.get(index).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection<P>> {
        self.slab.iter().map(|(_, connection)| &**connection)
    }

    pub fn count(&self) -> usize {
        self.slab.len()
    }
}

impl<P: Platform> Index<usize> for Connections<P> {
    type Output = Connection<P>;

    #[inline]
    fn index(&self, index: usize) -> &Connection<P> {
        &self.slab[index]
    }
}

impl<P: Platform> IndexMut<usize> for Connections<P> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Connection<P> {
        &mut self.slab[index]
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::accounts::{Account, Resource};
    use crate::reactor::intake::Intake;
    use crate::reactor::linux::Linux;

    fn connection() -> Connection<Linux> {
        let charge = |resource| Account::server().charge(resource, 0).unwrap();
        let admitted = Admitted {
            socket: tempfile::tempfile().unwrap().into(),
            peer: ([127, 0, 0, 1], 1).into(),
            count: charge(Resource::Connections),
        };
        Connection::new(Token::new(0, 0), 0, admitted, charge(Resource::Bytes), Instant::now())
    }

    #[test]
    fn a_backlog_of_requests_is_throttled_and_one_large_request_is_not() {
        let mut connection = connection();
        connection.throttled = true;
        connection.inbox.extend(&vec![0; UNSERVED_BYTES_MAX], UNSERVED_BYTES_MAX);
        assert_eq!(connection.next_receive(), Some(ReceiveMode::Stream));
        connection.progress = Progress::Runnable;
        assert_eq!(connection.next_receive(), None);
        connection.inbox.consume(1);
        assert_eq!(connection.next_receive(), Some(ReceiveMode::Once));
    }

    #[test]
    fn input_that_has_been_decrypted_still_counts_as_unserved() {
        let config = rustls::ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(rustls::server::ResolvesServerCertUsingSni::new()));
        let mut connection = Connection { tls: Tls::new(config.into()).ok(), ..connection() };
        connection.inbox.extend(&[0; 5], 5);
        connection.input().extend(&[0; 100], 100);
        Intake::default().recount(&mut connection);
        assert_eq!(connection.counted_input, 105);
    }

    #[test]
    fn a_request_that_follows_a_wake_up_is_timed_from_its_own_arrival() {
        let mut connection = connection();
        let arrival = connection.received_at + Duration::from_mins(5);
        connection.queued = true;
        connection.note_arrival(arrival);
        connection.note_arrival(arrival + Duration::from_secs(1));
        assert_eq!(connection.received_at, arrival);
    }
}
