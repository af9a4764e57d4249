//! TLS between a connection's socket and its session. The connection's own inbox and the outboxes
//! that go to the driver then hold ciphertext, so back-pressure works as it does without.

use std::io::{self, BufRead, Write};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection};

use super::buffers::{Inbox, Spares};
use crate::dialect::{Budget, Outbox, Privacy};
use crate::jobs::Refusal;

/// What rustls holds for a connection at most: its state and a record being received.
const STATE_BYTES: usize = 32 << 10;
/// Plaintext sealed for one send.
const SEALED_BYTES_MAX: usize = 128 << 10;
/// A key exchange, a signature and a certificate check, spread over a handshake's few flights.
const HANDSHAKE_STEPS: usize = 1_000;

pub struct Tls {
    engine: ServerConnection,
    pub plaintext: Inbox,
    /// Replies that have been partly sealed.
    unsealed: Option<Box<Outbox>>,
}

impl Tls {
    pub fn new(config: Arc<ServerConfig>) -> Result<Box<Self>, Refusal> {
        let mut engine = ServerConnection::new(config).map_err(refusal)?;
        // Bounded by `seal` instead, which empties it each time.
        engine.set_buffer_limit(None);
        Ok(Box::new(Self { engine, plaintext: Inbox::default(), unsealed: None }))
    }

    pub fn privacy(&self) -> Privacy {
        match self.engine.peer_certificates() {
            Some(_) if !self.engine.is_handshaking() => Privacy::Certified,
            _ => Privacy::Encrypted,
        }
    }

    /// Decrypts some of `ciphertext`, which must not be empty.
    pub fn open(&mut self, ciphertext: &mut Inbox, budget: &mut Budget) -> Result<(), Refusal> {
        let taken = self.engine.read_tls(&mut ciphertext.unserved()).map_err(refusal)?;
        // Nothing is taken once the peer has said that it is finished.
        ciphertext.consume(if taken == 0 { ciphertext.unserved().len() } else { taken });
        budget.spend(if self.engine.is_handshaking() { HANDSHAKE_STEPS } else { 0 });
        budget.spend_on_bytes(4 * taken);
        self.engine.process_new_packets().map_err(refusal)?;

        let mut reader = self.engine.reader();
        while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
            let footprint = self.plaintext.prepare(bytes.len(), &mut Spares::default());
            self.plaintext.extend(bytes, footprint);
            let length = bytes.len();
            reader.consume(length);
        }
        Ok(())
    }

    /// The next ciphertext to send: handshake messages, alerts, and the front of `replies`.
    pub fn seal(
        &mut self,
        replies: &mut Option<Box<Outbox>>,
        spares: &mut Spares,
    ) -> Option<Box<Outbox>> {
        if let Some(mut unsealed) = self.unsealed.take().or_else(|| replies.take()) {
            let front: Vec<_> = unsealed.front(SEALED_BYTES_MAX).collect();
            let sealed = self.engine.writer().write_vectored(&front);
            unsealed.advance(sealed.unwrap_or(unsealed.unsent()));
            match unsealed.unsent() {
                0 => spares.keep(unsealed),
                _ => self.unsealed = Some(unsealed),
            }
        }
        let mut sealed = None;
        while self.engine.wants_write() {
            let sealed = sealed.get_or_insert_with(|| spares.outbox());
            self.engine.write_tls(&mut Sink(sealed)).ok()?;
        }
        sealed
    }

    /// Bytes of replies that have been taken and not sealed yet.
    pub fn unsealed(&self) -> usize {
        self.unsealed.as_ref().map_or(0, |outbox| outbox.unsent())
    }

    pub fn has_unsent(&self) -> bool {
        self.unsealed.is_some() || self.engine.wants_write()
    }

    /// For a peer that can no longer be sent to.
    pub fn drop_unsent(&mut self) {
        self.unsealed = None;
        while self.engine.wants_write() && self.engine.write_tls(&mut io::sink()).is_ok() {}
    }

    pub fn footprint(&self) -> usize {
        let unsealed = self.unsealed.as_ref().map_or(0, |outbox| outbox.footprint());
        STATE_BYTES + self.plaintext.footprint() + unsealed
    }
}

fn refusal(error: impl std::fmt::Display) -> Refusal {
    Refusal::Tls(format!("TLS failed: {error}"))
}

struct Sink<'a>(&'a mut Outbox);

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.put(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
