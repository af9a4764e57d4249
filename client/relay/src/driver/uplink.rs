//! Keeping the relay linked: noticing that its link has broken or gone silent, and getting another.
//!
//! The ranks' requests gather meanwhile, so a break costs them only the wait.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry};

use super::link::Link;
use super::ranks::Ranks;
use super::{Source, UserMessage};
use crate::{LinkError, Relay};

/// Between two attempts. It doubles from the first, so ranks go on soon after a restart.
const REDIAL_PAUSE_FIRST: Duration = Duration::from_millis(10);
const REDIAL_PAUSE_MAX: Duration = Duration::from_millis(400);
/// How often the event loop looks for the outcome.
const REDIAL_POLL: Duration = Duration::from_millis(10);

/// A link that has been silent this long is replaced, since TCP's own retries grow minutes apart.
const SILENCE_MAX: Duration = Duration::from_secs(15);
/// In a pool, silence this long makes the relay ask whether its job has moved.
const SILENCE_IN_A_POOL: Duration = Duration::from_secs(2);

/// With nothing else to send: how often a relay asks for a sign of life while its ranks wait.
const HEARTBEAT_ALONE: Duration = Duration::from_secs(10);
const HEARTBEAT_IN_A_POOL: Duration = Duration::from_secs(1);
/// And while none does, so that it follows a job that has moved before its session is given up.
const IDLE_HEARTBEAT_IN_A_POOL: Duration = Duration::from_secs(20);

/// A break, or a silence, that is worth a line.
const BREAK_OF_NOTE: Duration = Duration::from_secs(5);
const SILENCE_OF_NOTE: Duration = Duration::from_secs(30);

/// The way back to the job. Its methods may block.
pub trait Redial: Send + Sync {
    /// One attempt, `waited` after the trouble began. With `only_if_moved` the old link may still
    /// be good. An error says why the job can never be reached again.
    fn redial(&self, only_if_moved: bool, waited: Duration) -> Result<Option<Link>, String>;

    /// Why the last attempt failed, if a server answered and refused.
    fn refusal(&self) -> Option<String> {
        None
    }

    fn is_in_a_pool(&self) -> bool;

    /// How long to try, once the link has broken.
    fn patience(&self) -> Duration;
}

pub struct Uplink {
    link: Option<Link>,
    way_back: Arc<dyn Redial>,
    search: Option<Search>,
    last_moved: Instant,
    /// When and why the link broke, until the session has resumed.
    broken: Option<(Instant, String)>,
    has_told_user: bool,
}

/// A thread that is looking for a new link. It stops when this is dropped.
struct Search {
    outcome: Receiver<Result<Link, String>>,
    _wanted: Arc<()>,
}

impl Uplink {
    pub fn new(link: Link, way_back: Arc<dyn Redial>, registry: &Registry) -> io::Result<Self> {
        watch(&link, registry)?;
        let (search, broken, has_told_user) = Default::default();
        Ok(Self {
            link: Some(link),
            way_back,
            search,
            last_moved: Instant::now(),
            broken,
            has_told_user,
        })
    }

    pub fn note_event(&mut self) {
        self.link.iter_mut().for_each(|link| link.is_readable = true);
    }

    pub fn is_readable(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_readable)
    }

    /// Fails only if the relay cannot go on.
    pub fn receive(
        &mut self,
        relay: &mut Relay,
        ranks: &mut Ranks,
        now: Instant,
    ) -> io::Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        link.receive(relay, ranks).or_else(|error| self.note_error(error, now))
    }

    /// Returns whether the core gave a new batch.
    pub fn send(&mut self, relay: &mut Relay, ranks: &mut Ranks, now: Instant) -> io::Result<bool> {
        let Some(link) = &mut self.link else { return Ok(false) };
        let error = match link.send(relay) {
            Ok(is_new) => return Ok(is_new),
            Err(error) => error,
        };
        // The server may have said why before it closed.
        link.is_readable = true;
        let error = link.receive(relay, ranks).err().unwrap_or(error);
        self.note_error(error, now).map(|()| true)
    }

    fn note_error(&mut self, error: io::Error, now: Instant) -> io::Result<()> {
        if error.get_ref().is_some_and(|it| it.is::<LinkError>()) {
            return Err(error);
        }
        self.link.take().into_iter().for_each(Link::abandon);
        self.broken.get_or_insert((now, error.to_string()));
        self.search = None;
        Ok(())
    }

    /// When [`Uplink::advance`] is next due.
    pub fn deadline(&self, relay: &Relay) -> Option<Instant> {
        match self.search {
            Some(_) => Some(Instant::now() + REDIAL_POLL),
            None if self.link.is_none() => Some(Instant::now()),
            None if is_expecting(relay) => Some(self.last_moved + self.silence_max()),
            None => self.heartbeat(relay).map(|pause| self.last_moved + pause),
        }
    }

    fn silence_max(&self) -> Duration {
        if self.way_back.is_in_a_pool() { SILENCE_IN_A_POOL } else { SILENCE_MAX }
    }

    fn heartbeat(&self, relay: &Relay) -> Option<Duration> {
        match (self.way_back.is_in_a_pool(), relay.has_waits()) {
            (true, true) => Some(HEARTBEAT_IN_A_POOL),
            (true, false) => Some(IDLE_HEARTBEAT_IN_A_POOL),
            (false, true) => Some(HEARTBEAT_ALONE),
            (false, false) => None,
        }
    }

    /// Call in each turn, between receiving and sending.
    pub fn advance(
        &mut self,
        relay: &mut Relay,
        ranks: &mut Ranks,
        registry: &Registry,
        now: Instant,
    ) -> io::Result<()> {
        self.note_movement(relay, ranks, now);
        let silence = now.saturating_duration_since(self.last_moved);
        if self.link.is_some() && !is_expecting(relay) {
            if self.heartbeat(relay).is_some_and(|pause| silence >= pause) {
                relay.ask_for_a_sign_of_life();
            }
            return Ok(());
        }
        if self.search.is_none() && (self.link.is_none() || silence >= self.silence_max()) {
            self.search = Some(self.start_search()?);
        }
        match self.search.as_ref().map(|search| search.outcome.try_recv()) {
            None | Some(Err(TryRecvError::Empty)) => {}
            Some(Err(TryRecvError::Disconnected)) => return Err(self.give_up("it cannot redial")),
            Some(Ok(Err(cause))) => return Err(self.give_up(&cause)),
            Some(Ok(Ok(mut link))) => {
                watch(&link, registry)?;
                link.resume(relay, ranks);
                self.link.replace(link).into_iter().for_each(Link::abandon);
                (self.search, self.last_moved) = (None, now);
            }
        }
        self.watch_the_time(ranks, silence, now)
    }

    /// Call again after sending.
    pub fn note_movement(&mut self, relay: &Relay, ranks: &mut Ranks, now: Instant) {
        if !self.link.as_mut().is_some_and(|link| std::mem::take(&mut link.has_moved)) {
            return;
        }
        (self.last_moved, self.search) = (now, None);
        if !relay.is_resuming() {
            self.broken = None;
            if std::mem::take(&mut self.has_told_user) {
                tell(ranks, "the server answers again, and nothing was lost".into());
            }
        }
    }

    fn watch_the_time(
        &mut self,
        ranks: &mut Ranks,
        silence: Duration,
        now: Instant,
    ) -> io::Result<()> {
        let patience = self.way_back.patience();
        let text = match &self.broken {
            Some((since, _)) if now - *since >= patience && self.link.is_none() => {
                let away = format!("no server had the job for {} s", patience.as_secs());
                return Err(self.give_up(&self.way_back.refusal().unwrap_or(away)));
            }
            _ if self.has_told_user => return Ok(()),
            Some((since, cause)) if now - *since >= BREAK_OF_NOTE => format!(
                "the link to the server broke ({cause}){}; ranks wait while the relay tries again, \
                 for up to {} s",
                self.way_back.refusal().map_or_else(String::new, |it| format!(", and {it}")),
                patience.as_secs()
            ),
            None if silence >= SILENCE_OF_NOTE => format!(
                "the server has not answered for {} s; the relay waits for it",
                SILENCE_OF_NOTE.as_secs()
            ),
            _ => return Ok(()),
        };
        self.has_told_user = true;
        tell(ranks, text);
        Ok(())
    }

    fn give_up(&self, cause: &str) -> io::Error {
        io::Error::other(match &self.broken {
            Some((_, how)) => format!("{how}, and {cause}"),
            None => cause.into(),
        })
    }

    fn start_search(&self) -> io::Result<Search> {
        let ((found, outcome), _wanted) = (mpsc::channel(), Arc::new(()));
        let (way_back, wanted) = (self.way_back.clone(), Arc::downgrade(&_wanted));
        let (since, is_broken) = (self.last_moved, self.link.is_none());
        let since = self.broken.as_ref().map_or(since, |(since, _)| *since);
        thread::Builder::new().spawn(move || {
            search(&*way_back, &wanted, since, is_broken).and_then(|it| found.send(it).ok())
        })?;
        Ok(Search { outcome, _wanted })
    }
}

fn search(
    way_back: &dyn Redial,
    wanted: &Weak<()>,
    since: Instant,
    is_broken: bool,
) -> Option<Result<Link, String>> {
    for pause in redial_pauses() {
        thread::sleep(pause);
        wanted.upgrade()?;
        let waited = since.elapsed();
        let only_if_moved = !is_broken && waited < SILENCE_MAX;
        if let Some(outcome) = way_back.redial(only_if_moved, waited).transpose() {
            return Some(outcome);
        }
    }
    None
}

/// One for before each attempt, without end. They vary, so that relays do not come back in step.
pub fn redial_pauses() -> impl Iterator<Item = Duration> {
    let doubled = |pause: &Duration| Some(REDIAL_PAUSE_MAX.min(2 * *pause));
    let longest = std::iter::successors(Some(REDIAL_PAUSE_FIRST), doubled);
    longest.map(|pause| pause.mul_f64(0.5 + fastrand::f64() / 2.0))
}

/// Whether the server owes an answer.
fn is_expecting(relay: &Relay) -> bool {
    !relay.link_is_free() || relay.is_resuming()
}

fn watch(link: &Link, registry: &Registry) -> io::Result<()> {
    let interest = Interest::READABLE | Interest::WRITABLE;
    registry.register(&mut SourceFd(&link.as_raw_fd()), Source::Link.into(), interest)
}

fn tell(ranks: &mut Ranks, text: String) {
    ranks.messages.push(UserMessage { rank: None, text });
}
