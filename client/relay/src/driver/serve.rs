//! The event loop, from the first launcher to the last rank.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::UnixStream;
use mio::{Events, Poll};
use muster_wire::relay::{self as wire, HOSTS_IN_REPORT_MAX, Report};

use super::acceptor::Acceptor;
use super::control::Departure;
use super::launchers::Launchers;
use super::link::Link;
use super::pending::PendingLaunchers;
use super::public::PublicPorts;
use super::rank::SharedLaunched;
use super::ranks::Ranks;
use super::stalls::StallReports;
use super::uplink::{Redial, Uplink};
use super::{Source, UserMessage};
use crate::Relay;

const EVENTS_MAX: usize = 1024;

/// Keeps the loop from spinning when it has no descriptor for a launcher.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);

/// The attempt of a job that a link leads to.
pub struct Attempt {
    /// For the launchers, as the job API shows it.
    pub job: serde_json::Value,
    /// With the launch id, since other launches may share the rest.
    pub full_name: String,
    /// For a launcher that knows only our public port.
    pub identity: String,
    pub user: String,
    /// What to say, before the cause, if the link is lost.
    pub if_lost: String,
    pub way_back: Arc<dyn Redial>,
}

/// Serves until every launcher and rank has gone and the server has all that they sent, or until
/// the job is lost, which the launchers are told.
pub fn serve(pending: PendingLaunchers, link: Link, attempt: Attempt) -> io::Result<()> {
    let if_lost = attempt.if_lost.clone();
    let mut node = Node::new(pending, link, attempt)?;
    let outcome = node.run();
    let Node { link, mut launchers, ranks, public, .. } = node;
    drop((link, public));
    match &outcome {
        Ok(()) => launchers.close_finished(),
        // Ahead of the ranks' errors, which may end the launchers.
        Err(error) => launchers.announce_failure(&format!("{if_lost}: {error}")),
    }
    ranks.close();
    outcome
}

/// A core whose first batch opens a session on `link`, and names the node's user and addresses.
pub fn open_relay(link: &Link, user: String) -> io::Result<Relay> {
    let mut relay = Relay::new(link.welcome);
    relay.open_session(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
    relay.report(&Report::User(user));
    for hosts in own_addresses().chunks(HOSTS_IN_REPORT_MAX) {
        relay.report(&Report::Hosts(hosts.into()));
    }
    Ok(relay)
}

/// Of every interface, since a host may reach its peers by another than it reaches the server by.
fn own_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
    });
    addresses.filter(|address| !address.is_loopback()).collect()
}

struct Node {
    poll: Poll,
    relay: Relay,
    link: Uplink,
    launchers: Launchers,
    launchers_are_waiting: bool,
    /// Something has happened that [`Launchers::advance`] must look at.
    launchers_have_changed: bool,
    next_claim_at: Option<Instant>,
    acceptor: Acceptor,
    public: PublicPorts,
    ranks: Ranks,
    stalls: StallReports,
    /// Answered after the next poll, which shows every launcher that died before it came.
    probe: Option<u64>,
}

impl Node {
    fn new(pending: PendingLaunchers, link: Link, attempt: Attempt) -> io::Result<Self> {
        let poll = Poll::new()?;
        let registry = poll.registry();
        let launched = SharedLaunched::default();
        let acceptor = Acceptor::open(registry, launched.clone())?;
        let public = PublicPorts::new(registry, attempt.identity, link.own_address()?)?;
        let mut launchers = Launchers::new(
            pending.listener,
            attempt.job,
            attempt.full_name,
            acceptor.address,
            launched,
            registry,
        )?;
        for socket in pending.waiting {
            launchers.admit(UnixStream::from_std(socket), registry);
        }
        let relay = open_relay(&link, attempt.user)?;
        let link = Uplink::new(link, attempt.way_back, registry)?;
        Ok(Self {
            poll,
            relay,
            link,
            launchers,
            launchers_are_waiting: true,
            launchers_have_changed: false,
            next_claim_at: None,
            acceptor,
            public,
            ranks: Ranks::new(),
            stalls: StallReports::default(),
            probe: None,
        })
    }

    fn run(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(EVENTS_MAX);
        loop {
            match self.poll.poll(&mut events, self.timeout()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            let now = Instant::now();
            let Self { relay, launchers, acceptor, public, .. } = self;
            for event in &events {
                match event.token().into() {
                    Source::Link => self.link.note_event(),
                    Source::Acceptor => acceptor.note_event(now),
                    Source::LaunchersListener => self.launchers_are_waiting = true,
                    Source::PublicListener => public.note_caller(now),
                    Source::PublicCaller(key) => public.classify(key, relay, acceptor, now),
                    Source::Launcher(key) => {
                        launchers.read(key, relay, public, now);
                        self.launchers_have_changed = true;
                    }
                    Source::Rank(key) => self.ranks.note(key, event),
                }
            }
            self.admit(now);
            let outcome = self.exchange(now);
            self.ranks.dismiss_overdue(&self.relay, now);
            self.ranks.messages.drain(..).for_each(|message| self.launchers.tell(message));
            outcome?;

            // The last launcher may be its container's first process, whose exit would kill us.
            let is_needed = self.launchers.any_is_staying();
            let has_flushed = self.acceptor.is_empty()
                && self.public.is_empty()
                && self.relay.is_drained()
                && !self.launchers_have_changed;
            if !is_needed && !self.launchers_are_waiting && self.ranks.is_empty() && has_flushed {
                return Ok(());
            }
            if self.launchers.any_is_released()
                && (is_needed || (has_flushed && self.ranks.have_settled()))
            {
                self.launchers.close_finished();
            }
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if self.ranks.has_work() || self.link.is_readable() || self.launchers_have_changed {
            return Some(Duration::ZERO);
        }
        let deadlines = [self.acceptor.deadline(), self.public.deadline(), self.ranks.deadline()];
        let deadlines = deadlines.into_iter().chain([
            self.next_claim_at,
            self.stalls.deadline(),
            self.link.deadline(&self.relay),
        ]);
        let waits = deadlines.flatten().map(|at| at.saturating_duration_since(Instant::now()));
        waits.chain(self.launchers_are_waiting.then_some(ACCEPT_PAUSE)).min()
    }

    fn admit(&mut self, now: Instant) {
        let Self { relay, launchers, acceptor, public, ranks, .. } = self;
        let registry = self.poll.registry();
        public.advance(relay, acceptor, now);
        for (socket, rank) in acceptor.poll(now, &mut ranks.messages) {
            launchers.note_connection(rank);
            ranks.admit(socket, rank, relay, registry);
        }
        if std::mem::take(&mut self.launchers_have_changed)
            || self.next_claim_at.is_some_and(|at| at <= now)
        {
            let has_unverified = !(acceptor.is_empty() && public.is_empty());
            launchers.advance(relay, public, has_unverified, now);
            self.next_claim_at = launchers.deadline();
            self.probe.take().into_iter().for_each(|probe| relay.report(&Report::Alive(probe)));
        }
        if self.launchers_are_waiting {
            self.launchers_are_waiting = launchers.accept(registry);
        }
    }

    fn exchange(&mut self, now: Instant) -> io::Result<()> {
        if self.link.is_readable() {
            let received = self.link.receive(&mut self.relay, &mut self.ranks, now);
            self.read_notices(now);
            received?;
            self.ranks.note_progress(&mut self.relay);
        }
        self.link.advance(&mut self.relay, &mut self.ranks, self.poll.registry(), now)?;
        self.ranks.take_turns(&mut self.relay);
        self.stalls.advance(&mut self.relay, &self.launchers, now);
        if self.link.send(&mut self.relay, &mut self.ranks, now)? {
            // A send that failed has read the link's last frames.
            self.read_notices(now);
            self.ranks.note_progress(&mut self.relay);
        }
        self.link.note_movement(&self.relay, &mut self.ranks, now);
        Ok(())
    }

    fn read_notices(&mut self, now: Instant) {
        let Self { relay, launchers, public, ranks, .. } = self;
        while let Some(notice) = relay.poll_notice() {
            self.launchers_have_changed = true;
            match notice {
                wire::Notice::Verdict { launcher, verdict } => {
                    launchers.note_verdict(launcher as usize, verdict, relay, public, now);
                }
                wire::Notice::Released { launcher, is_last, was_reached } => {
                    launchers.note_release(launcher as usize, Departure { is_last, was_reached });
                }
                wire::Notice::Master(master) => launchers.note_master(master),
                wire::Notice::Stuck(headline) => launchers.say_stuck(&headline),
                wire::Notice::Probe(probe) => self.probe = Some(probe),
                wire::Notice::Admission { host, is_admitted: true } => {
                    for socket in public.take_unadmitted(host) {
                        ranks.admit(socket, None, relay, self.poll.registry());
                    }
                }
                wire::Notice::Admission { host, is_admitted: false } => {
                    public.take_unadmitted(host);
                    let text =
                        format!("the relay refused a connection from {host}; see `muster why`");
                    ranks.messages.push(UserMessage { rank: None, text });
                }
            }
        }
    }
}
