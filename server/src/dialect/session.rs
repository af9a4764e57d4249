//! A connection as its reactor sees it, whatever it speaks.

use super::client::Progress;
use super::detecting::Detecting;
use super::list::AnyDialect;
use super::{Context, Role, Step};
use crate::jobs::{Disconnect, Job, Refusal};
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Saver};

/// The protocol state of one connection.
///
/// Call [`Session::step`] whenever bytes, a wake-up or a timer arrive, until it is idle. When the
/// connection ends or is refused, call [`Session::leave`] until it returns true.
pub struct Session(State);

enum State {
    Detecting(Detecting),
    Speaking(AnyDialect),
    Gone,
}

impl Default for Session {
    fn default() -> Self {
        Self(State::Detecting(Detecting::default()))
    }
}

impl Session {
    /// Serves one request, or several alike. `input` is every byte that has not been served yet.
    #[inline]
    pub fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        match &mut self.0 {
            State::Speaking(dialect) => {
                let step = dialect.step(input, cx);
                if dialect.role() == Role::OneRequest && matches!(step, Ok(Step::Served { .. })) {
                    self.0 = State::Gone;
                }
                step
            }
            State::Detecting(detecting) => {
                let Some(dialect) = detecting.step(input, cx)? else { return Ok(Step::Idle) };
                self.0 = State::Speaking((dialect.open)(cx));
                match dialect.role {
                    Role::Client => cx.job.clients_arrived(1),
                    Role::OneRequest => cx.job.client_called(),
                    Role::Link => {}
                }
                // Until now the reactor has not needed the journal's turn.
                if cx.job.journal.is_on() { Ok(Step::Paused) } else { self.step(input, cx) }
            }
            State::Gone => Ok(Step::Idle),
        }
    }

    /// Call after the last step of a run, before its replies are sent.
    #[inline]
    pub fn end_run(&mut self, cx: &Context<'_>) {
        if let State::Speaking(dialect) = &mut self.0 {
            dialect.end_run(cx);
        }
    }

    pub fn can_resume(&self) -> bool {
        matches!(&self.0, State::Speaking(dialect) if dialect.can_resume())
    }

    #[inline]
    pub fn can_share_turn(&self) -> bool {
        matches!(&self.0, State::Speaking(dialect) if dialect.can_share_turn())
    }

    pub fn has_spoken(&self) -> bool {
        !matches!(self.0, State::Detecting(_))
    }

    #[inline]
    pub fn wake(&mut self, tag: u32) {
        if let State::Speaking(dialect) = &mut self.0 {
            dialect.wake(tag);
        }
    }

    /// Gives up the connection's waits. `disconnect` is how the client left and `refusal` is why
    /// the server ended it, if either is so. Returns false if the budget ran out first.
    pub fn leave(
        &mut self,
        disconnect: Option<Disconnect>,
        refusal: Option<&Refusal>,
        cx: &mut Context<'_>,
    ) -> bool {
        let State::Speaking(dialect) = &mut self.0 else { return true };
        // A close means that the client has gone, and so does silence for all of `keepalive`.
        let has_broken = refusal.is_none() && disconnect.is_none_or(|it| it == Disconnect::Reset);
        if has_broken && !cx.job.has_ended() && dialect.can_resume() {
            dialect.detach(cx);
        } else if let Progress::Paused = dialect.leave(refusal, cx) {
            return false;
        }
        let role = dialect.role();
        self.0 = State::Gone;
        if let Some(disconnect) = disconnect {
            cx.job.incidents().disconnects.record((cx.peer.ip(), disconnect), (), cx.now);
        }
        if role == Role::Client {
            cx.job.client_left(cx.now);
        }
        true
    }

    pub fn save(&self, saver: &mut Saver) -> Result<saved::Session, Unfit> {
        let clock = saver.clock;
        Ok(match &self.0 {
            State::Detecting(Detecting { arrived, seen }) => saved::Session::Detecting {
                arrived: arrived.map(|at| clock.save(at)),
                seen: seen.map(|(bytes, at)| saved::Glimpse { bytes, since: clock.save(at) }),
            },
            State::Speaking(dialect) => dialect.save(saver)?,
            State::Gone => saved::Session::Gone {},
        })
    }

    /// `address` is the connection's own, in this process.
    pub fn restore(
        from: saved::Session,
        job: &Job,
        address: Address,
        loader: &mut Loader,
    ) -> Result<Self, Unfit> {
        let clock = loader.clock;
        Ok(Self(match from {
            saved::Session::Detecting { arrived, seen } => State::Detecting(Detecting {
                arrived: arrived.map(|at| clock.load(at)),
                seen: seen.map(|saved::Glimpse { bytes, since }| (bytes, clock.load(since))),
            }),
            saved::Session::Gone {} => State::Gone,
            dialect => State::Speaking(AnyDialect::restore(dialect, job, address, loader)?),
        }))
    }
}
