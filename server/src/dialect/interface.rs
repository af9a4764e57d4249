//! What each protocol's folder provides.

use muster_wire::fit::Fit;

use super::Context;
use super::client::Progress;
use super::context::Step;
use crate::jobs::{Job, ProtocolState, Refusal};
use crate::settings::Protocol;
use crate::snapshot::Unfit;
use crate::store::{Address, Loader, Saver};

/// What a connection is to its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is in the job until it leaves.
    Client,
    /// It says one thing and goes, which is no sign that a launch has ended.
    OneRequest,
    /// It carries other clients, counts them itself, and shows its own right to be there.
    Link,
}

/// One connection's state in one protocol.
pub trait Dialect: Sized {
    /// The values of a job's `protocol` under which it is served, besides `auto`.
    const PINS: &[Protocol];
    const ROLE: Role = Role::Client;
    /// Its form in a snapshot, between two requests.
    type Saved;

    /// Whether a connection's first bytes are this protocol's.
    fn recognise(first: &[u8]) -> Fit;

    /// A weaker test, which counts only once every dialect's `recognise` has failed.
    fn resemble(_first: &[u8]) -> Fit {
        Fit::No
    }

    /// What its connections share in a new job.
    fn job_state() -> Option<Box<dyn ProtocolState>> {
        None
    }

    /// Tells a client that the job does not admit it, if the protocol can.
    fn refuse(_refusal: &Refusal, _cx: &mut Context<'_>) {}

    fn open(cx: &Context<'_>) -> Self;

    /// Serves at most one request, or several of one kind.
    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal>;

    /// Whether it can be stepped while other reactors have the journal's turn too.
    fn can_share_turn(&self) -> bool {
        false
    }

    /// The reactor has stepped it enough for now, and is about to send its replies.
    fn end_run(&mut self, _cx: &Context<'_>) {}

    /// Whether its client can go on over another connection, if this one breaks now.
    fn can_resume(&self) -> bool {
        false
    }

    /// In place of `leave`, when the connection has broken and it can resume.
    fn detach(&mut self, _cx: &Context<'_>) {}

    /// Says which wait a wake-up is for, so that a connection with many need not search.
    fn wake(&mut self, _tag: u32) {}

    /// Gives up the connection's waits. It is called again for as long as it pauses.
    fn leave(&mut self, refusal: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()>;

    /// Decoders are left behind, since they only remember how far they have read an inbox that can
    /// be read again. So are wake-ups: every wait is looked at once after it has been restored.
    fn save(&self, saver: &mut Saver) -> Result<Self::Saved, Unfit>;

    /// `address` is the connection's own, in this process.
    fn restore(
        from: Self::Saved,
        job: &Job,
        address: Address,
        loader: &mut Loader,
    ) -> Result<Self, Unfit>;
}
