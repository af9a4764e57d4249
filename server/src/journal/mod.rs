//! What has happened to one job, kept so that another process can go on with it.
//! `docs/internals/journal.md` gives the reasons.
//!
//! A connection of a journaled job is served only while it has the job's turn, alone or shared. Its
//! changes are recorded as they are made, and committed between two requests. Each commit has a
//! position, and the replies written before it are held until the journal's copies have that.

mod block;
mod copies;
mod entry;
mod file;
mod gate;
mod turn;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use block::HEAD_BYTES;
pub use block::{Block, Checkpoint, Reader};
use copies::Copies;
pub use copies::Follower;
pub use entry::{Entry, HostTimes, SessionChange};
pub use file::{Folder, JournalFile};
use gate::Gate;
use turn::Turns;
pub use turn::{KeyTurn, SharedTurn, Turn};

use crate::accounts::{Account, Resource};
use crate::snapshot::Unfit;

/// What this release writes and reads.
pub const FORMAT: u32 = 1;
/// Entries may take this much more than the job is charged before a checkpoint replaces them.
const SLACK_BYTES: u64 = 1 << 20;
/// About what one turn of a job writes.
const SPARE_BYTES_MAX: usize = 128 << 10;

/// A reactor, and a connection there.
pub type Waiter = (u32, u64);

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("it has been cut short")]
    Truncated,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has format {0}, and this release reads format {FORMAT}")]
    Format(u32),
    #[error("the host went down while it was in use, so its last writes may be missing")]
    Unsynced,
    #[error("its job cannot be restored: {0}")]
    Unfit(#[from] Unfit),
    #[error("an entry cannot be applied: {0}")]
    Replay(String),
    #[error("{0}")]
    NoPort(String),
    #[error("it cannot be read: {0}")]
    Io(io::Error),
}

impl From<io::Error> for JournalError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

/// Its locks go in the order of its fields.
#[derive(Default)]
pub struct Journal {
    is_on: AtomicBool,
    turns: Turns,
    copies: Mutex<Copies>,
    buffer: Mutex<Buffer>,
    gate: Mutex<Gate>,
    status: Mutex<Status>,
}

/// How a job stands, for people.
#[derive(Clone, Default)]
pub struct Status {
    pub has_file: bool,
    /// The admin URL of the server that can take over.
    pub standby: Option<String>,
    /// Why there is no file.
    pub fault: Option<String>,
    pub recoveries: u32,
    pub last_recovery: Option<(Recovery, Instant)>,
}

labels! {
    /// Why a job came back from its journal.
    pub enum Recovery {
        Restart => "restart",
        Failover => "failover",
    }
}

#[derive(Default)]
struct Buffer {
    /// Room for a block's head, and then entries. It is empty until there is one, or a commit.
    bytes: Vec<u8>,
    committed: usize,
    position: u64,
    /// Replies await the next commit, so there must be one even with no entry.
    is_awaited: bool,
}

impl Buffer {
    fn open(&mut self) -> &mut Vec<u8> {
        if self.bytes.is_empty() {
            self.bytes.resize(HEAD_BYTES, 0);
        }
        &mut self.bytes
    }

    fn commit(&mut self) {
        self.committed = self.open().len();
        self.position += 1;
    }

    /// Spares the next block its fresh pages.
    fn reuse(&mut self, mut spent: Vec<u8>) {
        if self.bytes.is_empty() && spent.capacity() <= SPARE_BYTES_MAX {
            spent.clear();
            self.bytes = spent;
        }
    }

    fn take_committed(&mut self) -> Option<Block> {
        let committed = Some(std::mem::take(&mut self.committed)).filter(|&it| it > 0)?;
        let mut block = std::mem::take(&mut self.bytes);
        if committed < block.len() {
            self.open().extend(block.drain(committed..));
        }
        Some(Block::of_entries(self.position, block))
    }
}

impl Journal {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(SeqCst)
    }

    /// Returns false if it was on already.
    pub fn turn_on(&self) -> bool {
        !self.is_on.swap(true, SeqCst)
    }

    /// For a job that has just been restored.
    pub fn continue_from(&self, position: u64) {
        (self.buffer.lock().position, self.gate.lock().flushed) = (position, position);
        self.turn_on();
    }

    pub fn position(&self) -> u64 {
        self.buffer.lock().position
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock()
    }

    pub fn set_standby(&self, url: Option<String>) {
        self.status.lock().standby = url;
    }
}

pub fn is_due_for_checkpoint(bytes_since_checkpoint: u64, account: &Account) -> bool {
    bytes_since_checkpoint > account.used(Resource::Bytes) + SLACK_BYTES
}

impl Status {
    pub fn is_protected(&self) -> bool {
        self.has_file || self.standby.is_some()
    }

    /// As the job API says it.
    pub fn protection(&self) -> &'static str {
        match self {
            Self { standby: Some(_), .. } => "standby",
            Self { has_file: true, .. } => "journal",
            _ => muster_api::UNPROTECTED,
        }
    }
}
