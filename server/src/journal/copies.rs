//! Where a journal's blocks go: to its file, and to whoever follows it.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::{Block, Journal, JournalFile, Turn, Waiter};

#[derive(Default)]
pub(super) struct Copies {
    file: Option<JournalFile>,
    followers: Vec<Weak<Feed>>,
    /// The job has ended, and must leave no file.
    is_closed: bool,
}

/// Gets every block from when it was made. It must keep up, since nothing bounds what it has not taken.
pub struct Follower(Arc<Feed>);

struct Feed {
    blocks: Mutex<Vec<Block>>,
    on_blocks: Box<dyn Fn() + Send + Sync>,
}

impl Follower {
    pub fn take(&self) -> Vec<Block> {
        std::mem::take(&mut self.0.blocks.lock())
    }
}

impl Turn<'_> {
    /// It gets what comes after the present position. Also returns whom [`Journal::flush`] has freed.
    pub fn follow(&self, on_blocks: impl Fn() + Send + Sync + 'static) -> (Follower, Vec<Waiter>) {
        let freed = self.journal.flush();
        let feed = Arc::new(Feed { blocks: Mutex::default(), on_blocks: Box::new(on_blocks) });
        self.journal.copies.lock().followers.push(Arc::downgrade(&feed));
        (Follower(feed), freed)
    }
}

impl Journal {
    /// Passes on what has been committed, as one block. Returns whose replies may now leave.
    #[must_use = "these connections sleep until they are woken"]
    pub fn flush(&self) -> Vec<Waiter> {
        self.flush_to(self.copies.lock())
    }

    /// `None` if another thread is writing, so that a reactor can do other work meanwhile.
    #[must_use = "these connections sleep until they are woken"]
    pub fn try_flush(&self) -> Option<Vec<Waiter>> {
        if self.buffer.lock().committed == 0 {
            return Some(Vec::new());
        }
        self.copies.try_lock().map(|copies| self.flush_to(copies))
    }

    fn flush_to(&self, mut copies: MutexGuard<'_, Copies>) -> Vec<Waiter> {
        let Some(block) = self.buffer.lock().take_committed() else { return Vec::new() };
        if let Some(Err(error)) = copies.file.as_mut().map(|file| file.append(&block)) {
            self.drop_file(&mut copies, &error);
        }
        copies.followers.retain(|feed| {
            let Some(feed) = feed.upgrade() else { return false };
            feed.blocks.lock().push(block.clone());
            (feed.on_blocks)();
            true
        });
        let Block { position, bytes } = block;
        bytes.try_into_mut().into_iter().for_each(|spent| self.buffer.lock().reuse(spent.into()));
        self.move_gate(|gate| gate.flushed = position)
    }

    fn drop_file(&self, copies: &mut Copies, error: &io::Error) {
        if let Some(file) = copies.file.take() {
            let path = file.path().display().to_string();
            tracing::error!(target: "lifecycle", path, %error, "cannot write a journal; its job goes on unprotected");
            file.remove();
        }
        let mut status = self.status.lock();
        (status.has_file, status.fault) = (false, Some(error.to_string()));
    }

    /// Goes on with a file that is at the journal's position.
    pub fn adopt_file(&self, file: JournalFile) {
        self.copies.lock().file = Some(file);
        self.status.lock().has_file = true;
    }

    /// Brings `new` up to date from `follower`, and puts it in the place of any earlier file.
    pub fn replace_file(&self, mut new: JournalFile, follower: Follower) -> io::Result<()> {
        let mut catch_up = || follower.take().iter().try_for_each(|block| new.append(block));
        // Most of it before the lock, which reactors wait for.
        let early = catch_up();
        let mut copies = self.copies.lock();
        let outcome = early.and_then(|()| catch_up());
        let outcome = outcome.and_then(|()| if copies.is_closed { Ok(()) } else { new.install() });
        if outcome.is_err() || copies.is_closed {
            new.remove();
            return outcome;
        }
        let old = copies.file.replace(new);
        let mut status = self.status.lock();
        (status.has_file, status.fault) = (true, None);
        drop((status, copies, old));
        Ok(())
    }

    /// `None` with no file, or one that is no longer in its place.
    pub fn file_bytes_since_checkpoint(&self) -> Option<u64> {
        let mut copies = self.copies.lock();
        if copies.file.as_ref().is_some_and(|file| !file.is_in_place()) {
            self.drop_file(&mut copies, &io::Error::other("its file was removed or replaced"));
        }
        copies.file.as_ref().map(JournalFile::bytes_since_checkpoint)
    }

    pub fn sync_file(&self) -> io::Result<()> {
        self.copies.lock().file.as_mut().map_or(Ok(()), JournalFile::sync)
    }

    pub fn close(&self) {
        let mut copies = self.copies.lock();
        copies.is_closed = true;
        copies.followers.clear();
        copies.file.take().into_iter().for_each(JournalFile::remove);
    }
}
