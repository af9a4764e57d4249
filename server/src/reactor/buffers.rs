//! A connection's buffers. It holds them only while it has bytes to keep, and borrows them from
//! its reactor's spares, so that small requests allocate nothing.

use crate::dialect::Outbox;

/// Only buffers this small are kept as spares.
pub const SPARE_BYTES_MAX: usize = 2048;
const SPARES_MAX: usize = 1024;
/// An inbox gives up its served front once that is this long.
const SERVED_BYTES_MAX: usize = 1 << 20;

/// Bytes received and not yet served.
#[derive(Debug, Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    start: usize,
}

impl Inbox {
    #[inline]
    pub fn unserved(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.start += bytes;
    }

    pub fn footprint(&self) -> usize {
        self.bytes.capacity()
    }

    /// Gets ready for `more` bytes, and returns the footprint that taking them will bring.
    pub fn prepare(&mut self, more: usize, spares: &mut Spares) -> usize {
        if self.bytes.capacity() == 0 {
            self.bytes = spares.inboxes.pop().unwrap_or_default();
        }
        // Moving no more than has been served keeps the copying linear.
        if self.start >= self.unserved().len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
        let (needed, capacity) = (self.bytes.len() + more, self.bytes.capacity());
        // Little slack, since in a storm every connection has an inbox, and all of it is charged.
        if needed <= capacity { capacity } else { needed.max(capacity + capacity / 4) }
    }

    /// `footprint` is what [`Inbox::prepare`] returned for these bytes.
    pub fn extend(&mut self, bytes: &[u8], footprint: usize) {
        self.bytes.reserve_exact(footprint - self.bytes.len());
        self.bytes.extend_from_slice(bytes);
    }

    /// Lets go of the memory if all has been served, and of most of it if nearly all has.
    pub fn release(&mut self, spares: &mut Spares) {
        if self.unserved().is_empty() {
            let mut bytes = std::mem::take(self).bytes;
            if (1..=SPARE_BYTES_MAX).contains(&bytes.capacity())
                && spares.inboxes.len() < SPARES_MAX
            {
                bytes.clear();
                spares.inboxes.push(bytes);
            }
        } else if self.start >= SERVED_BYTES_MAX.max(self.unserved().len()) {
            *self = Self { bytes: self.unserved().to_vec(), start: 0 };
        }
    }

    pub fn discard(&mut self) {
        *self = Self::default();
    }
}

#[derive(Default)]
pub struct Spares {
    inboxes: Vec<Vec<u8>>,
    #[expect(clippy::vec_box, reason = "the box is what goes to the driver and comes back")]
    outboxes: Vec<Box<Outbox>>,
}

impl Spares {
    pub fn outbox(&mut self) -> Box<Outbox> {
        self.outboxes.pop().unwrap_or_default()
    }

    pub fn keep(&mut self, mut outbox: Box<Outbox>) {
        if outbox.footprint() <= SPARE_BYTES_MAX && self.outboxes.len() < SPARES_MAX {
            outbox.clear();
            self.outboxes.push(outbox);
        }
    }
}
