//! The real relay core joined to the server's dialect, in memory.

mod launches;
mod shuffle;
mod stalls;
mod stories;
mod tickets;

use std::collections::BTreeMap;

use muster_relay::{ClientId, Clients, LinkError, Relay, read_welcome};
use muster_wire::pytorch::Encoder;
use muster_wire::relay::{Hello, VERSION};

use super::world::{Client, World};

fn request() -> Encoder {
    Encoder::default()
}

#[derive(Default)]
struct Rank {
    unserved: Vec<u8>,
    replies: Vec<u8>,
    refusal: Option<String>,
}

#[derive(Default)]
struct Ranks(BTreeMap<ClientId, Rank>);

impl Ranks {
    fn connected(&mut self, id: ClientId) -> &mut Rank {
        self.0.get_mut(&id).expect("the relay names only clients that are connected")
    }
}

impl Clients for Ranks {
    fn send(&mut self, to: &[ClientId], bytes: &[u8]) {
        to.iter().for_each(|&id| self.connected(id).replies.extend(bytes));
    }

    fn refuse(&mut self, client: ClientId, cause: &str) {
        self.connected(client).refusal = Some(cause.into());
    }
}

/// A relay, its link and its ranks. Nothing moves on the link until a story says so.
struct Node {
    relay: Relay,
    link: Client,
    ranks: Ranks,
    to_server: Vec<u8>,
    from_server: Vec<u8>,
    /// How much of `from_server` the relay has been shown.
    shown: usize,
    batches: Vec<Vec<u8>>,
}

impl Node {
    fn open(world: &mut World, host: &str) -> Self {
        Self::open_with(world, host, b"").unwrap()
    }

    fn open_with(world: &mut World, host: &str, credential: &[u8]) -> Result<Self, LinkError> {
        let (link, mut hello) = (world.connect(), Vec::new());
        Hello { version: VERSION, credential, host: host.as_bytes() }.encode(&mut hello);
        hello.chunks(1).for_each(|byte| world.send(link, byte));
        let (welcome, _) = read_welcome(&world.replies(link))?.unwrap();
        Ok(Self {
            relay: Relay::new(welcome),
            link,
            ranks: Ranks::default(),
            to_server: Vec::new(),
            from_server: Vec::new(),
            shown: 0,
            batches: Vec::new(),
        })
    }

    fn join(&mut self, rank: u32) -> ClientId {
        let id = self.relay.connect(Some(rank)).unwrap();
        assert!(self.ranks.0.insert(id, Rank::default()).is_none());
        self.send(id, request().validate());
        id
    }

    fn join_all<const N: usize>(&mut self) -> [ClientId; N] {
        std::array::from_fn(|rank| self.join(rank as u32))
    }

    fn send(&mut self, id: ClientId, requests: &Encoder) {
        self.write(id, requests.bytes());
    }

    fn write(&mut self, id: ClientId, bytes: &[u8]) {
        let mut unserved = std::mem::take(&mut self.ranks.connected(id).unserved);
        unserved.extend(bytes);
        match self.relay.handle_requests(id, &unserved, &mut self.ranks) {
            Ok(taken) => self.ranks.connected(id).unserved = unserved.split_off(taken),
            Err(fault) => self.ranks.refuse(id, &fault.to_string()),
        }
    }

    fn close(&mut self, id: ClientId) {
        self.ranks.0.remove(&id);
        self.relay.disconnect(id);
    }

    fn replies(&mut self, id: ClientId) -> Vec<u8> {
        std::mem::take(&mut self.ranks.connected(id).replies)
    }

    /// Puts a batch on the link, if one is due.
    fn seal(&mut self) {
        loop {
            while let Some(id) = self.relay.poll_unblocked() {
                self.write(id, &[]);
            }
            let mut batch = Vec::new();
            if !self.relay.poll_batch(&mut batch) {
                return;
            }
            self.to_server.extend(&batch);
            self.batches.push(batch);
        }
    }

    fn carry_up(&mut self, world: &mut World, bytes: usize) {
        let piece: Vec<_> = self.to_server.drain(..bytes.min(self.to_server.len())).collect();
        world.send(self.link, &piece);
    }

    fn carry_down(&mut self, world: &mut World, bytes: usize) -> Result<(), LinkError> {
        self.from_server.extend(world.replies(self.link));
        self.shown = self.shown.saturating_add(bytes).min(self.from_server.len());
        let taken = self.relay.handle_link(&self.from_server[..self.shown], &mut self.ranks)?;
        self.from_server.drain(..taken);
        self.shown -= taken;
        Ok(())
    }

    /// Runs until the relay has nothing more to say.
    fn flush(&mut self, world: &mut World) {
        loop {
            self.carry_down(world, usize::MAX).unwrap();
            self.seal();
            if self.to_server.is_empty() {
                return;
            }
            self.carry_up(world, usize::MAX);
        }
    }
}
