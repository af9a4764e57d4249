//! Operations that may have to wait, behind one interface shaped like completions.
//!
//! The reactor starts operations, and each ends with exactly one call on [`Events`], from inside
//! [`Driver::poll`] and nowhere else. A socket must stay open until its operations have ended.

use std::io;
use std::time::Duration;

use super::platform::Platform;
use super::token::Token;
use crate::dialect::Outbox;

/// The most that one send offers the kernel, so that a large reply takes turns with other work.
pub const SEND_BYTES_MAX: usize = 512 << 10;
/// The most connections that one listener gives in a turn: about a job's budget of work.
pub const ACCEPTS_MAX: usize = 64;

pub trait Driver<P: Platform> {
    /// Accepts one batch of connections or more. Ends with [`Events::accept_ended`].
    fn accept(&mut self, listener: usize, socket: &P::Socket);
    fn stop_accepting(&mut self, listener: usize);

    /// Ends with [`Events::receive_ended`].
    fn receive(&mut self, token: Token, socket: &P::Socket, mode: ReceiveMode);
    fn stop_receiving(&mut self, token: Token);

    /// Sends as much of the front of `outbox` as the socket takes, waiting until it takes some.
    /// Ends with [`Events::sent`]. A connection has one send under way at most.
    fn send(&mut self, token: Token, socket: &P::Socket, outbox: Box<Outbox>);
    fn stop_sending(&mut self, token: Token);

    /// Says that a connection with nothing under way is about to be closed.
    fn forget(&mut self, token: Token);

    /// Stops every operation. Poll until [`Driver::is_quiet`] to see them end.
    fn stop_everything(&mut self);
    fn is_quiet(&self) -> bool;

    /// Reports what has happened. If nothing has, it sleeps for up to `timeout`.
    fn poll(&mut self, timeout: Option<Duration>, events: &mut impl Events<P>) -> io::Result<()>;
}

pub trait Events<P: Platform> {
    /// The driver has stopped sleeping. This comes first in every poll.
    fn awake(&mut self);
    fn doorbell_rang(&mut self);
    fn accepted(&mut self, listener: usize, socket: P::Socket) -> Flow;
    fn accept_ended(&mut self, listener: usize, error: Option<io::Error>);
    /// `bytes` is valid for this call only.
    fn received(&mut self, token: Token, bytes: &[u8]) -> Flow;
    fn receive_ended(&mut self, token: Token, end: ReceiveEnd);
    /// A send that was stopped has sent 0 bytes.
    fn sent(&mut self, token: Token, outbox: Box<Outbox>, bytes: io::Result<usize>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveMode {
    /// Until stopped.
    Stream,
    /// One buffer's worth.
    Once,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    More,
    /// Stops the operation. Bytes that were already on their way still arrive.
    Enough,
}

#[derive(Debug)]
pub enum ReceiveEnd {
    Stopped,
    /// The buffer ring is empty.
    OutOfBuffers,
    EndOfStream,
    Failed(io::Error),
}
