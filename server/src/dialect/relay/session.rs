//! All that the server keeps for one relay, and how its records change that.

use muster_wire::pytorch::{Opcode, Request};
use muster_wire::relay::{
    Answer, CLIENTS_MAX, Control, Frame, Record, Report, from_json, is_read_again,
};

use super::launch;
use super::nodes::{Link, Nodes, Resumable, SharedNode, SharedSession};
use super::transcript::Transcript;
use super::waits::Waits;
use crate::dialect::client::{Progress, StoreClient, finished};
use crate::dialect::{Context, Effect, Operation, pytorch};
use crate::jobs::{Job, Refusal};
use crate::journal::SessionChange;
use crate::store::Address;

pub struct NodeSession {
    pub node: SharedNode,
    /// Among the job's nodes. It stays the same from link to link.
    pub link_id: usize,
    /// The one connection that may serve it.
    pub connection: Option<Address>,
    /// Where its wake-ups go.
    pub address: Address,
    /// Local connections that have joined and not left.
    pub joined: usize,
    /// Held only while there are any, so that the job can start a new launch between two.
    pub client: Option<StoreClient>,
    pub waits: Waits,
    pub has_notices: bool,
    pub transcript: Transcript,
    pub is_ending: bool,
}

impl NodeSession {
    pub fn new(node: SharedNode, link_id: usize, connection: Address) -> Self {
        Self {
            node,
            link_id,
            connection: Some(connection),
            address: connection,
            joined: 0,
            client: None,
            waits: Waits::default(),
            has_notices: false,
            transcript: Transcript::default(),
            is_ending: false,
        }
    }

    /// Wake-ups that came while it had no link were dropped, so everything is looked at again.
    pub fn set_link(&mut self, link: Link, job: &Job) {
        self.connection = if let Link::At(connection) = link { Some(connection) } else { None };
        job.state::<Nodes>().sessions.entry(self.link_id).and_modify(|kept| kept.link = link);
        job.launchers().set_broken(self.link_id, self.connection.is_none());
        job.stalls().remove(self.link_id);
        self.has_notices = true;
        self.waits.wake_all();
    }

    /// From now on it belongs to the job, and not to its connection.
    pub fn make_resumable(
        shared: &SharedSession,
        id: u64,
        link: Link,
        job: &Job,
    ) -> Result<(), Refusal> {
        let mut session = shared.lock();
        let link_id = session.link_id;
        let transcript = Transcript::keeping(id, link_id, &job.account)?;
        let kept = Resumable { session: shared.clone(), link };
        if !job.state::<Nodes>().keep_session(id, link_id, kept) {
            return Err(Refusal::Misuse("two sessions have one id"));
        }
        (session.transcript, session.address) = (transcript, Address::of_session(link_id));
        job.launchers().wake_at(link_id, Address { tag: launch::NOTICES, ..session.address });
        session.set_link(link, job);
        Ok(())
    }

    pub fn wake(&mut self, tag: u32) {
        match tag {
            launch::NOTICES => self.has_notices = true,
            _ => self.waits.note_wake(tag),
        }
    }

    pub fn is_mid_request(&self) -> bool {
        self.client.as_ref().is_some_and(StoreClient::is_mid_request)
    }

    pub fn record_progress(&mut self, cx: &Context<'_>) {
        self.transcript.record_progress(self.waits.tickets.is_in_use(), cx);
    }

    /// Gives up its waits, its ranks and its launchers. Call it again for as long as it pauses.
    pub fn end(&mut self, cx: &mut Context<'_>) -> Progress<()> {
        self.is_ending = true;
        if let Some(client) = &mut self.client {
            self.waits.abandon_all(client, cx);
            if let Progress::Paused = client.leave(cx) {
                return Progress::Paused;
            }
        }
        (self.client, self.connection) = (None, None);
        self.waits.tickets.pass_all(cx);
        (0..std::mem::take(&mut self.joined)).for_each(|_| cx.job.client_left(cx.now));
        self.transcript.record(SessionChange::Closed, cx);
        cx.job.stalls().remove(self.link_id);
        cx.job.launchers().unlink(self.link_id, cx.now);
        cx.job.state::<Nodes>().unlink(self.link_id, self.transcript.id(), cx.now);
        Progress::Done(())
    }

    /// Tells the job of all the ranks that join during `work` at once, since every reactor shares
    /// that count. It must serve no record of another kind after a JOIN.
    #[inline]
    pub fn counting_joins<T>(&mut self, job: &Job, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.joined;
        let outcome = work(self);
        if self.joined > before {
            job.clients_arrived(self.joined - before);
        }
        outcome
    }

    /// Call within [`NodeSession::counting_joins`]. `bytes` are the record's.
    #[inline]
    pub fn serve(
        &mut self,
        record: &Record<'_>,
        bytes: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Progress<Operation>, Refusal> {
        Ok(Progress::Done(match *record {
            Record::Control(control) => self.control(control, bytes, cx)?,
            Record::Report(text) => {
                let report = from_json(text)?;
                let is_claim = matches!(report, Report::Claim { .. });
                if launch::serve(report, self, cx)? {
                    self.transcript.record(SessionChange::Applied(bytes), cx);
                    if is_claim {
                        cx.job.attendance.note_launcher(&self.node.lock().host, cx.now);
                    }
                }
                Operation::Relay
            }
            Record::Request(request) => finished!(self.request(request, bytes, cx)?),
            Record::Wait { id, clients, keys } => {
                let client = open(&mut self.client, self.joined, false, cx)?;
                let (address, out) = (Address { tag: id, ..self.address }, &mut self.transcript);
                if finished!(self.waits.wait(address, clients, keys, client, out, cx)?) {
                    self.transcript.record(SessionChange::Applied(bytes), cx);
                }
                Operation::Wait
            }
            Record::Barrier { id, key, world_size } => {
                let client = open(&mut self.client, self.joined, false, cx)?;
                let (address, out) = (Address { tag: id, ..self.address }, &mut self.transcript);
                match self.waits.arrive(address, key, world_size, client, out, cx) {
                    Ok(()) => self.transcript.say(&Frame::REPLY, cx),
                    Err(refusal) => self.refuse_rank(refusal, cx)?,
                }
                Operation::Barrier
            }
        }))
    }

    #[inline(always)]
    fn request(
        &mut self,
        request: Request<'_>,
        bytes: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Progress<Operation>, Refusal> {
        let client = open(&mut self.client, self.joined, pytorch::starts_a_launch(&request), cx)?;
        let has_reply = Answer::to(&request).is_some();
        let begins_reply = has_reply && !client.is_mid_request();
        if begins_reply {
            cx.outbox.put(&Frame::REPLY);
        }
        // Only those that are read again write part of a reply before they pause.
        let reply_start = cx.outbox.mark();
        let operation = match pytorch::serve_at_once(request, client, cx) {
            Ok(progress) => finished!(progress),
            Err(refusal) if begins_reply => {
                cx.outbox.take_back(Frame::REPLY.len());
                return self.refuse_rank(refusal, cx).map(|()| Progress::Done(Operation::Relay));
            }
            Err(refusal) => return Err(refusal),
        };
        if Opcode::from_byte(bytes[0]).is_some_and(is_read_again) {
            self.transcript.keep_read(bytes);
        } else if has_reply {
            self.transcript.keep_reply(cx.outbox.since(reply_start));
        }
        Ok(Progress::Done(operation))
    }

    fn control(
        &mut self,
        control: Control,
        bytes: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Operation, Refusal> {
        let (node, out) = (&self.node, &mut self.transcript);
        match control {
            Control::End => {
                out.say(&Frame::ACK, cx);
                return Ok(Operation::Relay);
            }
            Control::Seen { frames } => return out.forget_up_to(frames).map(|()| Operation::Relay),
            Control::Open { .. } | Control::Resume { .. } => {
                return Err(Refusal::Misuse("a session begins or resumes only at a link's start"));
            }
            Control::Cancel { id } | Control::Abandon { id } => {
                let timed_out = matches!(control, Control::Cancel { .. });
                let client = open(&mut self.client, self.joined, false, cx)?;
                self.waits.withdraw_one(id, timed_out, client, out, cx)?;
                out.say(&Frame::REPLY, cx);
                return Ok(if timed_out { Operation::CancelWait } else { Operation::Relay });
            }
            Control::Use { ticket } => self.waits.tickets.begin_use(ticket)?,
            Control::Pass { ticket } => self.waits.tickets.pass(ticket, cx)?,
            Control::Expect { rank } => _ = node.lock().add(rank)?,
            Control::Join { .. } if self.joined >= CLIENTS_MAX => {
                return Err(Refusal::Misuse("more ranks than one relay may have"));
            }
            Control::Join { rank } => {
                if let Some(rank) = rank {
                    node.lock().note_joining(rank, &cx.job.attendance, cx.now)?;
                }
                self.joined += 1;
            }
            Control::Leave { .. }
                if self.joined == 0 || (self.joined == 1 && !self.waits.is_empty()) =>
            {
                return Err(Refusal::Misuse(
                    "a rank left that had not joined, or was still waiting",
                ));
            }
            Control::Leave { rank } => {
                rank.into_iter().for_each(|rank| node.lock().note_leaving(rank, cx.now));
                self.joined -= 1;
                self.client.take_if(|_| self.joined == 0);
                cx.job.client_left(cx.now);
            }
        }
        out.record(SessionChange::Applied(bytes), cx);
        Ok(Operation::Relay)
    }

    /// Answers what the store has refused so that it costs only the rank that asked.
    fn refuse_rank(&mut self, refusal: Refusal, cx: &mut Context<'_>) -> Result<(), Refusal> {
        if !matches!(refusal, Refusal::Store(_)) {
            return Err(refusal);
        }
        self.waits.tickets.fail_use(cx);
        self.transcript.say(&Frame::Refused { cause: refusal.to_string().as_bytes() }.encode(), cx);
        cx.effects.socket.push(Effect::Report(refusal));
        Ok(())
    }
}

pub fn open<'a>(
    client: &'a mut Option<StoreClient>,
    joined: usize,
    starts_a_launch: bool,
    cx: &Context<'_>,
) -> Result<&'a mut StoreClient, Refusal> {
    if joined == 0 {
        return Err(Refusal::Misuse("a request from a relay with no rank"));
    }
    Ok(client.get_or_insert_with(|| StoreClient::open(cx, starts_a_launch)))
}
