//! The link from a node's relay. `docs/protocols/relay.md` gives the format.
//!
//! The link is not a client of the job. The ranks that it reports are, as if each had connected.
//! They belong to its session, which the job keeps for a relay that can resume.

mod handover;
mod launch;
mod nodes;
mod replay;
mod session;
mod sessions;
mod stalls;
mod state;
mod steps;
mod tickets;
mod transcript;
mod waits;

use std::sync::Arc;

use muster_wire::fit::{Fit, bytes_at};
use muster_wire::pytorch::Numbering;
use muster_wire::relay::{Control, Frame, Hello, MAGIC, Record, RecordDecoder, VERSION, Welcome};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use super::client::Progress;
use super::{Context, Dialect, Effect, Operation, Privacy, Role, Step};
use crate::jobs::{Job, ProtocolState, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Saver};
use nodes::{Link, Nodes, SharedSession};
use session::NodeSession;

pub struct Relay {
    decoder: RecordDecoder,
    /// The connection's own.
    address: Address,
    /// From the hello on. Another link may have taken it since.
    session: Option<SharedSession>,
    has_had_a_record: bool,
    has_said_goodbye: bool,
}

impl Dialect for Relay {
    const PINS: &[Protocol] = &[];
    const ROLE: Role = Role::Link;
    type Saved = saved::Relay;

    fn recognise(first: &[u8]) -> Fit {
        bytes_at(first, 0, &MAGIC)
    }

    fn job_state() -> Option<Box<dyn ProtocolState>> {
        Some(Box::<Mutex<Nodes>>::default())
    }

    fn refuse(refusal: &Refusal, cx: &mut Context<'_>) {
        say_goodbye(refusal, cx);
    }

    fn open(cx: &Context<'_>) -> Self {
        Self::at(cx.address)
    }

    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        let stepped = match &self.session {
            None => self.greet(input, cx),
            Some(_) if !self.has_had_a_record => self.first_record(input, cx),
            Some(_) => self.step_session(input, cx),
        };
        stepped.inspect_err(|refusal| {
            say_goodbye(refusal, cx);
            self.has_said_goodbye = true;
        })
    }

    fn can_share_turn(&self) -> bool {
        self.has_had_a_record
    }

    fn end_run(&mut self, cx: &Context<'_>) {
        self.with_session(|it| it.record_progress(cx));
    }

    fn wake(&mut self, tag: u32) {
        self.with_session(|session| session.wake(tag));
    }

    fn can_resume(&self) -> bool {
        // Half of a request cannot be taken back, nor be applied again.
        let is_whole = |it: &NodeSession| !it.is_mid_request();
        self.with_session(|it| it.transcript.id().is_some() && !it.is_ending && is_whole(it))
            == Some(true)
    }

    fn detach(&mut self, cx: &Context<'_>) {
        self.with_session(|session| session.set_link(Link::BrokenSince(cx.now), cx.job));
    }

    fn leave(&mut self, refusal: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()> {
        // Nothing can go in the middle of a reply.
        if !std::mem::replace(&mut self.has_said_goodbye, true)
            && let Some(refusal) = refusal
            && self.with_session(|session| session.is_mid_request()) != Some(true)
        {
            say_goodbye(refusal, cx);
        }
        self.with_session(|session| session.end(cx)).unwrap_or(Progress::Done(()))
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

impl Relay {
    fn at(address: Address) -> Self {
        let (decoder, session, has_had_a_record, has_said_goodbye) = Default::default();
        Self { decoder, address, session, has_had_a_record, has_said_goodbye }
    }

    /// Does nothing unless the link has a session, and still has it.
    #[inline]
    fn with_session<T>(&self, work: impl FnOnce(&mut NodeSession) -> T) -> Option<T> {
        let mut session = self.session.as_ref()?.lock();
        (session.connection == Some(self.address)).then(|| work(&mut session))
    }

    #[inline]
    fn step_session(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        let mut decoder = std::mem::take(&mut self.decoder);
        let stepped = self.with_session(|session| session.step(&mut decoder, input, cx));
        self.decoder = decoder;
        stepped.unwrap_or_else(|| {
            cx.effects.socket.push(Effect::Close);
            Ok(Step::Idle)
        })
    }

    fn greet(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        let Some((hello, bytes)) = Hello::decode(input)? else { return Ok(Step::Idle) };
        if hello.version == 0 {
            return Err(Refusal::Misuse("it speaks no version of the relay's protocol"));
        }
        let options = &cx.job.spec.options;
        // A port that is open to every rank need not be closed to a relay.
        let is_plainly_open = !cx.job.requires_tls() && cx.job.admits_host(cx.peer.ip());
        let is_open = !options.relay_only && (is_plainly_open || cx.privacy == Privacy::Certified);
        let is_right = bool::from(cx.job.credential().as_bytes().ct_eq(hello.credential));
        if !(is_right || is_open && hello.credential.is_empty()) {
            return Err(Refusal::Credential("its credential is not this job's"));
        }
        let job = cx.job;
        let (node, link_id) = job.state::<Nodes>().link(hello.host, &job.account)?;
        self.session = Some(Arc::new(Mutex::new(NodeSession::new(node, link_id, cx.address))));
        if is_right {
            let wake = Address { tag: launch::NOTICES, ..cx.address };
            job.launchers().link(link_id, wake, hello.host, &job.tenant, &job.account)?;
            job.launchers().add_hosts(link_id, &[cx.peer.ip()])?;
        }
        let old_numbering = match options.protocol {
            Protocol::PyTorch20 => Some(Numbering::V2_0),
            Protocol::PyTorch21 => Some(Numbering::V2_1),
            _ => None,
        };
        let welcome =
            Welcome { version: hello.version.min(VERSION), limits: *cx.limits, old_numbering };
        cx.outbox.put(&Frame::Welcome(welcome).encode());
        Ok(Step::served(Operation::Relay, bytes))
    }

    fn first_record(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        let Some((record, bytes)) = self.decoder.decode(input, cx.limits)? else {
            return Ok(Step::Idle);
        };
        match (record, &self.session) {
            (Record::Control(Control::Open { session }), Some(own)) => {
                sessions::open(own, session, bytes, cx)?;
            }
            (Record::Control(Control::Resume { session, frames }), Some(own)) => {
                match sessions::resume(own, session, frames, cx)? {
                    Progress::Done(resumed) => self.session = Some(resumed),
                    Progress::Paused => return Ok(Step::Paused),
                }
            }
            _ => {
                self.has_had_a_record = true;
                return self.step_session(input, cx);
            }
        }
        self.has_had_a_record = true;
        Ok(Step::served(Operation::Relay, bytes))
    }
}

fn say_goodbye(refusal: &Refusal, cx: &mut Context<'_>) {
    cx.outbox.put(&Frame::Goodbye { cause: refusal.to_string().as_bytes() }.encode());
}
