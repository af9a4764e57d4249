//! From a local client's bytes to records in the batch.

use muster_wire::pytorch::{Numbering, Opcode, Request};
use muster_wire::relay::{Answer, Control, NO_WAIT, is_read_again};

use super::client::Waiting;
use super::{ClientId, Clients, Fault, Purpose, Relay};

/// Replies that one batch may owe one client. It bounds what a client that does not read can have
/// coming, since the link cannot be held up for its sake.
const REPLIES_IN_BATCH_MAX: u32 = 16;

impl Relay {
    /// Takes whole requests from the front of `input`, and returns how many bytes they were. Offer
    /// the rest again when more has come, or when [`Relay::poll_unblocked`] names the client.
    pub fn handle_requests(
        &mut self,
        id: ClientId,
        input: &[u8],
        clients: &mut impl Clients,
    ) -> Result<usize, Fault> {
        let (limits, old) = (self.welcome.limits, self.welcome.old_numbering);
        let mut taken = 0;
        while let rest @ [first, ..] = &input[taken..] {
            let client = &mut self.clients[id];
            let Some(numbering) = client.numbering(rest, old, &limits)? else { break };
            let Some((request, bytes)) = client.decoder.decode(rest, &limits)? else { break };
            let opcode = numbering.opcode(*first).ok_or(Fault::Misuse("an unknown opcode"))?;
            if numbering != Numbering::Current
                && opcode != Opcode::CancelWait
                && !client.is_deferred
            {
                // Up to 2.0 a client that times out just sends its next request.
                self.abandon_wait(id);
            }
            if !self.has_room_for(id, opcode) {
                self.block(id);
                break;
            }
            self.take(id, request, opcode, &rest[1..bytes], bytes == rest.len(), clients)?;
            self.clients[id].decoder.next_request();
            taken += bytes;
        }
        Ok(taken)
    }

    fn has_room_for(&self, id: ClientId, opcode: Opcode) -> bool {
        let client = &self.clients[id];
        // How a wait came out decides whether a second is a mistake, and whether there is a ticket.
        let must_be_answered = client.awaits_verdict
            || client.waiting != Waiting::No
            || (client.may_be_read_again && !is_read_again(opcode));
        let has_had_its_share = client.last_batch == self.batch_number
            && client.replies_in_batch >= REPLIES_IN_BATCH_MAX;
        !(client.is_deferred
            || client.is_refused
            || self.filling.is_full()
            || has_had_its_share
            || (must_be_answered && !self.is_answered(id)))
    }

    fn take(
        &mut self,
        id: ClientId,
        request: Request<'_>,
        opcode: Opcode,
        fields: &[u8],
        is_last: bool,
        clients: &mut impl Clients,
    ) -> Result<(), Fault> {
        let client = &mut self.clients[id];
        if !std::mem::replace(&mut client.has_joined, true) {
            Control::Join { rank: client.rank }.encode(&mut self.filling.ordered);
        }
        match request {
            Request::Validate if client.has_validated => {
                return Err(Fault::Misuse("a second VALIDATE"));
            }
            Request::Validate => {
                client.has_validated = true;
                return Ok(());
            }
            // A later PING is how a client proves that its SET was applied, so it must go the way.
            Request::Ping { nonce } if client.last_batch == 0 => {
                clients.send(&[id], &nonce);
                return Ok(());
            }
            Request::Wait { .. } | Request::Barrier { .. } if client.waiting != Waiting::No => {
                return Err(Fault::Misuse("a second WAIT or BARRIER while one is parked"));
            }
            _ => {}
        }
        let answer = Answer::to(&request);
        self.count_poll(id, &request);
        self.note_request(id, answer.is_some());
        self.clients[id].awaits_verdict =
            matches!(opcode, Opcode::Add | Opcode::Append | Opcode::CompareSet | Opcode::Barrier);
        self.clients[id].may_be_read_again = self.session.is_some() && is_read_again(opcode);

        let ticket = self.clients[id].ticket.take_if(|_| opcode != Opcode::CancelWait);
        if let Some(ticket) = ticket {
            Control::Use { ticket }.encode(&mut self.filling.ordered);
        }

        use Opcode::{Check, Get, ListKeys, MultiGet, NumKeys, QueueLen, Wait};
        if is_last
            && ticket.is_none()
            && matches!(opcode, Get | MultiGet | Check | NumKeys | ListKeys | QueueLen | Wait)
        {
            self.clients[id].is_deferred = true;
            self.filling.defer(id, opcode, fields, answer);
        } else if opcode == Opcode::CancelWait {
            self.cancel_wait(id);
        } else {
            let mut ordered = std::mem::take(&mut self.filling.ordered);
            if matches!(opcode, Wait | Opcode::Barrier) {
                self.park(&[id], &mut ordered);
            }
            ordered.push(opcode as u8);
            ordered.extend_from_slice(fields);
            self.filling.ordered = ordered;
            let purpose =
                if opcode == Opcode::Barrier { Purpose::Barrier } else { Purpose::Request };
            answer.into_iter().for_each(|answer| self.owe(answer, purpose, &[id]));
        }
        Ok(())
    }

    fn note_request(&mut self, id: ClientId, is_answered: bool) {
        let client = &mut self.clients[id];
        if std::mem::replace(&mut client.last_batch, self.batch_number) != self.batch_number {
            client.replies_in_batch = 0;
        }
        client.replies_in_batch += u32::from(is_answered);
    }

    fn cancel_wait(&mut self, client: ClientId) {
        if !self.withdraw(client, true) {
            Control::Cancel { id: NO_WAIT }.encode(&mut self.filling.ordered);
            self.owe(Answer::EMPTY, Purpose::IdleCancel, &[client]);
        }
    }

    pub(super) fn abandon_wait(&mut self, client: ClientId) {
        if self.withdraw(client, false) {
            self.note_request(client, true);
        }
    }

    /// Returns false if the client has no parked wait.
    fn withdraw(&mut self, client: ClientId, is_cancel: bool) -> bool {
        let Waiting::Parked(id) = self.clients[client].waiting else { return false };
        self.clients[client].waiting = Waiting::Withdrawing { id, is_cancel, is_released: false };
        let id = id as u32;
        let record = if is_cancel { Control::Cancel { id } } else { Control::Abandon { id } };
        record.encode(&mut self.filling.ordered);
        self.owe(Answer::EMPTY, Purpose::Withdrawal, &[client]);
        true
    }
}
