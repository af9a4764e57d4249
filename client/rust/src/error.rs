//! What a call can fail with.

use std::io;

/// Why a call failed. After [`TimedOut`](Self::TimedOut) and [`Unresponsive`](Self::Unresponsive)
/// the client can be used again; after the others it cannot, and it never reconnects by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No connection was made in time, or the failure is one that retrying cannot cure.
    #[error("could not connect to {address}")]
    #[non_exhaustive]
    Connect {
        /// The address as it was given.
        address: String,
        /// Why the last attempt failed.
        source: io::Error,
    },

    /// The wait time-out passed, and the server has dropped the wait.
    #[error("the wait timed out")]
    TimedOut,

    /// The server neither took nor sent a byte for the reply time-out. The request may still take
    /// effect: the next call finishes it first, and discards its reply.
    #[error("the server is not responding")]
    Unresponsive,

    /// The connection has ended. Closing it is also the server's only way to refuse a request,
    /// such as a value past its limit or an `add` to something that is not a number.
    #[error("the connection to the server has ended")]
    Disconnected(#[source] io::Error),

    /// The peer sent something that a store does not. The text is for people, and may change.
    #[error("the server broke the protocol: {0}")]
    Protocol(String),
}
