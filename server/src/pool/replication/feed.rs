//! Sending one job's journal to its standby: a checkpoint, then blocks, and now and then both anew.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Notify, mpsc};
use tokio::task::AbortHandle;

use crate::accounts::Resource;
use crate::jobs::Job;
use crate::journal::{Follower, is_due_for_checkpoint};
use crate::pool::Member;
use crate::pool::failover::CopyId;
use crate::pool::failover::message::{BODY_BYTES_MAX, Frame, Order};

/// Blocks that wait to be sent may take this much more than the job is charged. Past it the standby
/// is too slow, and the job looks for another.
const BACKLOG_SLACK_BYTES: u64 = 256 << 20;

/// Dropping it ends the feed.
pub struct FeedHandle {
    task: AbortHandle,
    held: Arc<Notify>,
}

struct Feed {
    member: Arc<Member>,
    job: Arc<Job>,
    copy: CopyId,
    has_blocks: Arc<Notify>,
    backlog: Backlog,
    /// Follows the journal that the standby would take over with.
    present: Option<Follower>,
    /// How far that journal goes, once the backlog is sent.
    position: u64,
    bytes_since_checkpoint: u64,
    next: Option<NextJournal>,
}

struct NextJournal {
    pieces: mpsc::Receiver<Piece>,
    /// Known once the checkpoint has been taken.
    follower: Option<Follower>,
    position: u64,
    blocks: Backlog,
    is_checkpoint_sent: bool,
}

enum Piece {
    Begun(u64, Follower),
    Bytes(Bytes),
    Whole,
}

#[derive(Default)]
struct Backlog {
    orders: VecDeque<Order>,
    bytes: u64,
}

impl FeedHandle {
    pub fn start(
        member: &Arc<Member>,
        job: Arc<Job>,
        copy: CopyId,
        to: mpsc::Sender<Frame>,
    ) -> Self {
        let (has_blocks, backlog, held) = <(Arc<Notify>, _, Arc<Notify>)>::default();
        let (member, on_held) = (member.clone(), held.clone());
        let mut feed = Feed {
            member,
            job,
            copy,
            has_blocks,
            backlog,
            present: None,
            position: 0,
            bytes_since_checkpoint: 0,
            next: None,
        };
        let task = tokio::spawn(async move {
            feed.run(&to, &on_held).await;
            feed.member.lead(|leader, now| leader.handle_feed_failed(copy, now));
        });
        Self { task: task.abort_handle(), held }
    }

    /// Replies are held now, so the rules need to know how far the journal had come.
    pub fn report_held(&self) {
        self.held.notify_one();
    }
}

impl Drop for FeedHandle {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Feed {
    /// Returns only if it cannot go on.
    async fn run(&mut self, to: &mpsc::Sender<Frame>, held: &Notify) -> Option<()> {
        loop {
            let (job, since) = (&self.job, self.bytes_since_checkpoint);
            let is_due = self.present.is_none() || is_due_for_checkpoint(since, &job.account);
            if self.next.is_none() && is_due {
                self.next = Some(self.begin_checkpoint());
            }
            let is_idle = self.backlog.orders.is_empty();
            tokio::select! {
                () = self.has_blocks.notified() => self.take_blocks()?,
                () = held.notified() => {
                    self.take_blocks()?;
                    self.member.lead(|leader, now| leader.handle_held(self.copy, self.position, now));
                }
                permit = to.reserve(), if !is_idle => {
                    permit.ok()?.send(Frame::Order(self.copy, self.backlog.pop()?));
                }
                Some(piece) = Self::next_piece(&mut self.next), if is_idle => {
                    self.take_piece(piece?)?;
                }
            }
        }
    }

    fn begin_checkpoint(&self) -> NextJournal {
        let (sender, pieces) = mpsc::channel(1);
        let (member, job, ring) = (self.member.clone(), self.job.clone(), self.has_blocks.clone());
        let server = member.server.clone();
        let write = move || {
            let follow = server.with_jobs(|jobs| jobs.follow(&job, move || ring.notify_one()));
            let (checkpoint, follower) = follow.ok()??;
            sender.blocking_send(Piece::Begun(checkpoint.position(), follower)).ok()?;
            let mut writer = BufWriter::with_capacity(BODY_BYTES_MAX, PieceWriter(&sender));
            checkpoint.write(&mut writer).and_then(|()| writer.flush()).ok()?;
            sender.blocking_send(Piece::Whole).ok()
        };
        tokio::spawn(async move { member.replication.checkpointers.run(write).await });
        NextJournal {
            pieces,
            follower: None,
            position: 0,
            blocks: Backlog::default(),
            is_checkpoint_sent: false,
        }
    }

    fn take_piece(&mut self, piece: Piece) -> Option<()> {
        let next = self.next.as_mut()?;
        match piece {
            Piece::Begun(at, follower) => (next.position, next.follower) = (at, Some(follower)),
            Piece::Bytes(bytes) => self.backlog.push(Order::Seed(bytes)),
            Piece::Whole => next.is_checkpoint_sent = true,
        }
        self.take_blocks()
    }

    /// A block reaches one follower before the other, so the next journal may be behind for a moment.
    fn switch_if_caught_up(&mut self) {
        let is_ready = |it: &mut NextJournal| it.is_checkpoint_sent && it.position >= self.position;
        let Some(mut next) = self.next.take_if(is_ready) else { return };
        self.bytes_since_checkpoint = next.blocks.bytes;
        std::iter::from_fn(|| next.blocks.pop()).for_each(|it| self.backlog.push(it));
        self.backlog.push(Order::Switch(next.position));
        (self.present, self.position) = (next.follower, next.position);
    }

    async fn next_piece(next: &mut Option<NextJournal>) -> Option<Option<Piece>> {
        Some(next.as_mut().filter(|it| !it.is_checkpoint_sent)?.pieces.recv().await)
    }

    fn take_blocks(&mut self) -> Option<()> {
        for block in self.present.iter().flat_map(Follower::take) {
            self.bytes_since_checkpoint += block.bytes.len() as u64;
            let mut pieces = pieces_of(block.bytes).peekable();
            while let Some(piece) = pieces.next() {
                self.position = pieces.peek().map_or(block.position, |_| self.position);
                self.backlog.push(Order::Append(self.position, piece));
            }
        }
        let mut waiting = self.backlog.bytes;
        if let Some(NextJournal { follower: Some(follower), position, blocks, .. }) = &mut self.next
        {
            for block in follower.take() {
                *position = block.position;
                pieces_of(block.bytes).for_each(|piece| blocks.push(Order::Seed(piece)));
            }
            waiting += blocks.bytes;
        }
        self.switch_if_caught_up();
        (waiting <= self.job.account.used(Resource::Bytes) + BACKLOG_SLACK_BYTES).then_some(())
    }
}

fn pieces_of(bytes: Bytes) -> impl Iterator<Item = Bytes> {
    let starts = (0..bytes.len()).step_by(BODY_BYTES_MAX);
    starts.map(move |start| bytes.slice(start..bytes.len().min(start + BODY_BYTES_MAX)))
}

impl Backlog {
    fn push(&mut self, order: Order) {
        self.bytes += Self::cost(&order);
        self.orders.push_back(order);
    }

    fn pop(&mut self) -> Option<Order> {
        self.orders.pop_front().inspect(|order| self.bytes -= Self::cost(order))
    }

    fn cost(order: &Order) -> u64 {
        match order {
            Order::Seed(bytes) | Order::Append(_, bytes) => bytes.len() as u64,
            _ => 0,
        }
    }
}

/// Waits for the feed, so that a checkpoint is never in memory twice.
struct PieceWriter<'a>(&'a mpsc::Sender<Piece>);

impl Write for PieceWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(BODY_BYTES_MAX)];
        let sent = self.0.blocking_send(Piece::Bytes(Bytes::copy_from_slice(piece)));
        sent.map(|()| piece.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
