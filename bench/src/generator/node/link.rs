//! What a simulated node needs of its link to the server.

use anyhow::Result;
use muster_relay::{Clients, Relay};

use crate::generator::Dialer;
use crate::generator::task::ThreadState;

/// An error that is an [`std::io::Error`] says that the link broke, and any other that the server
/// refused or misanswered it.
pub trait NodeLink: Sized + 'static {
    /// Returns once the server has welcomed it.
    async fn open(thread: &ThreadState, dialer: Dialer) -> Result<(Self, Relay)>;

    /// Sends what the socket takes now. Returns whether the core gave a new batch.
    fn send(&mut self, relay: &mut Relay) -> Result<bool>;

    /// Waits until there may be something to do, and passes on what has come. It may be dropped.
    async fn receive(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<()>;

    /// Passes on what has come already.
    fn receive_now(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<()>;

    /// One attempt to take the place of a broken link, and to begin to resume its session.
    async fn replace(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<bool>;
}
