//! A link in plain text to a job that is there already. It needs no thread and no job API.

use std::io;
use std::time::Duration;

use anyhow::Result;
use muster_relay::{Clients, Relay, read_welcome};
use muster_wire::relay::{Frame, Hello, VERSION, Welcome};

use super::link::NodeLink;
use crate::generator::Dialer;
use crate::generator::connection::{Connection, Epoll, dial};
use crate::generator::task::{Backoff, ThreadState, unless_closed};

/// How soon a full socket is tried again. Reading goes on meanwhile, or both ends could block.
const FULL_SOCKET_PAUSE: Duration = Duration::from_millis(1);

pub struct PlainLink {
    /// On epoll, because tokio-uring cannot cancel a receive.
    connection: Epoll,
    dialer: Dialer,
    unsent: Vec<u8>,
    unread: Vec<u8>,
}

impl PlainLink {
    /// `None` if another attempt may succeed.
    async fn greet(thread: &ThreadState, dialer: Dialer) -> Result<Option<(Self, Welcome)>> {
        let (host, mut hello) = (format!("node{}", dialer.rank), Vec::new());
        Hello { version: VERSION, credential: b"", host: host.as_bytes() }.encode(&mut hello);
        let load = &thread.load;
        let mut connection: Epoll = dial(load.address(dialer)?, dialer.source, load.has_sessions)?;
        let greet = async {
            connection.send_rest(&hello[connection.send_now(&hello)?..]).await?;
            let mut answer = Vec::new();
            loop {
                answer.extend(unless_closed(connection.receive_some().await?)?);
                // A real relay refuses an older server, but we compare builds.
                if let Ok(Some((Frame::Welcome(welcome), _))) = Frame::decode(&answer) {
                    return anyhow::Ok(welcome);
                }
                read_welcome(&answer)?;
            }
        };
        match greet.await {
            Err(error) if error.is::<io::Error>() => Ok(None),
            welcome => {
                let link = Self { connection, dialer, unsent: Vec::new(), unread: Vec::new() };
                Ok(Some((link, welcome?)))
            }
        }
    }
}

impl NodeLink for PlainLink {
    async fn open(thread: &ThreadState, dialer: Dialer) -> Result<(Self, Relay)> {
        let mut backoff = Backoff::default();
        loop {
            if let Some((link, welcome)) = Self::greet(thread, dialer).await? {
                let mut relay = Relay::new(welcome);
                if thread.load.has_sessions {
                    relay.open_session(dialer.rank.into());
                }
                return Ok((link, relay));
            }
            backoff.wait(thread).await;
        }
    }

    fn send(&mut self, relay: &mut Relay) -> Result<bool> {
        let is_new = relay.poll_batch(&mut self.unsent);
        if !self.unsent.is_empty() {
            self.unsent.drain(..self.connection.send_now(&self.unsent)?);
        }
        Ok(is_new)
    }

    async fn receive(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<()> {
        let receive = self.connection.receive_some();
        let bytes = match self.unsent.is_empty() {
            true => receive.await?,
            false => match tokio::time::timeout(FULL_SOCKET_PAUSE, receive).await {
                Ok(received) => received?,
                Err(_) => return Ok(()),
            },
        };
        pass_on(bytes, &mut self.unread, relay, ranks)?;
        if relay.is_drained() { Ok(()) } else { self.receive_now(thread, relay, ranks) }
    }

    fn receive_now(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<()> {
        let mut read_buffer = thread.read_buffer.borrow_mut();
        while let Some(bytes) = self.connection.receive_now(&mut read_buffer)? {
            pass_on(bytes, &mut self.unread, relay, ranks)?;
            if relay.is_drained() {
                break;
            }
        }
        Ok(())
    }

    async fn replace(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<bool> {
        let Some((link, _)) = Self::greet(thread, self.dialer).await? else { return Ok(false) };
        *self = link;
        relay.resume(&mut self.unsent, ranks);
        Ok(true)
    }
}

fn pass_on(
    bytes: &[u8],
    unread: &mut Vec<u8>,
    relay: &mut Relay,
    ranks: &mut impl Clients,
) -> Result<()> {
    unread.extend_from_slice(unless_closed(bytes)?);
    unread.drain(..relay.handle_link(unread, ranks)?);
    unread.shrink_to_fit();
    Ok(())
}
