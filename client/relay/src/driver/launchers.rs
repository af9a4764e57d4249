//! The launchers that hold this relay, each on its way from a claim to its exit. The relay has no
//! terminal, so they also speak for it.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::SocketAddrV4;
use std::os::unix::net;
use std::time::{Duration, Instant};

use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry};
use muster_wire::relay::{
    AwaitedRound, CLIENTS_MAX, Exit, Master, Report, STALL_NAME_BYTES_MAX, STALLS_MAX,
    StalledAgent, Verdict,
};
use slab::Slab;

use super::control::{
    self, Answer, Departure, JoinRequest, LINE_BYTES_MAX, MasterRole, Request, say,
};
use super::public::PublicPorts;
use super::rank::SharedLaunched;
use super::{Source, UserMessage, would_block};
use crate::Relay;

/// One for each connection that the relay can serve.
pub const LAUNCHERS_MAX: usize = CLIENTS_MAX;

/// In a relay's life. They fit in a socket's buffer, with room left for its last words.
const MESSAGES_MAX: usize = 32;

/// Between two claims. It doubles from the first, and the server counts on the second.
const CLAIM_PAUSE_FIRST: Duration = Duration::from_millis(1);
const CLAIM_PAUSE_MAX: Duration = Duration::from_millis(250);

/// After a claim that is left pending, as `asks` were before it.
pub fn claim_pause(asks: u32) -> Duration {
    CLAIM_PAUSE_MAX.min(CLAIM_PAUSE_FIRST * (1 << asks.min(16)))
}

pub struct Launchers {
    /// Closed once our launchers have been and gone, since the next is a relaunch.
    listener: Option<UnixListener>,
    job: serde_json::Value,
    full_name: String,
    relay_address: SocketAddrV4,
    launchers: Slab<Launcher>,
    master: Option<Master>,
    has_had_members: bool,
    /// Connections that could not be put down to one launcher.
    unattributed: u64,
    messages: usize,
    /// By launcher: the round that its agent waits for, and since when.
    awaited_rounds: BTreeMap<usize, (AwaitedRound, Instant)>,
    has_said_stuck: bool,
    pub launched: SharedLaunched,
}

struct Launcher {
    socket: UnixStream,
    pid: u32,
    input: Vec<u8>,
    join: JoinRequest,
    stage: Stage,
    /// It has said that it is leaving, or closed its socket.
    has_left: bool,
    status: Option<i32>,
    has_connected: bool,
    unattributed_before: u64,
    ranks_named: usize,
}

#[derive(Clone, Copy)]
enum Stage {
    New,
    /// With no time, the claim is with the server.
    Claiming {
        asks: u32,
        at: Option<Instant>,
    },
    AwaitingMaster,
    Running,
    Releasing,
    Released(Departure),
}

impl Launcher {
    fn is_member(&self) -> bool {
        matches!(self.stage, Stage::AwaitingMaster | Stage::Running)
    }

    /// Whether the server may yet say something of it, so that its number cannot be reused.
    fn is_known(&self) -> bool {
        !matches!(self.stage, Stage::New | Stage::Claiming { at: Some(_), .. })
    }

    fn read(&mut self) -> Vec<Request> {
        let (mut scratch, mut requests) = ([0; 4096], Vec::new());
        while !self.has_left {
            match self.socket.read(&mut scratch) {
                Ok(bytes @ 1..) => self.input.extend(&scratch[..bytes]),
                Err(error) if would_block(&error) => break,
                _ => self.has_left = true,
            }
            let end = self.input.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            let lines = self.input[..end].split(|&byte| byte == b'\n');
            requests.extend(lines.filter_map(|line| serde_json::from_slice(line).ok()));
            self.input.drain(..end);
            self.has_left |= self.input.len() > LINE_BYTES_MAX;
        }
        requests
    }
}

impl Launchers {
    pub fn new(
        listener: net::UnixListener,
        job: serde_json::Value,
        full_name: String,
        relay_address: SocketAddrV4,
        launched: SharedLaunched,
        registry: &Registry,
    ) -> io::Result<Self> {
        let mut listener = UnixListener::from_std(listener);
        registry.register(&mut listener, Source::LaunchersListener.into(), Interest::READABLE)?;
        Ok(Self {
            listener: Some(listener),
            job,
            full_name,
            relay_address,
            launchers: Slab::new(),
            master: None,
            has_had_members: false,
            unattributed: 0,
            messages: 0,
            awaited_rounds: BTreeMap::new(),
            has_said_stuck: false,
            launched,
        })
    }

    fn all(&self) -> impl Iterator<Item = &Launcher> {
        self.launchers.iter().map(|(_, launcher)| launcher)
    }

    pub fn any_is_staying(&self) -> bool {
        self.all().any(|launcher| !launcher.has_left)
    }

    pub fn any_is_released(&self) -> bool {
        self.all().any(|launcher| matches!(launcher.stage, Stage::Released(_)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let claims = self.all().filter_map(|launcher| match launcher.stage {
            Stage::Claiming { at, .. } => at,
            _ => None,
        });
        claims.min()
    }

    /// Returns whether more may be waiting.
    pub fn accept(&mut self, registry: &Registry) -> bool {
        let Some(listener) = &self.listener else { return false };
        let accepted = listener.accept().map(|(socket, _)| self.admit(socket, registry));
        !accepted.is_err_and(|error| would_block(&error))
    }

    pub fn admit(&mut self, mut socket: UnixStream, registry: &Registry) {
        let Ok(pid) = control::peer(&socket) else { return };
        let token = Source::Launcher(self.launchers.vacant_key()).into();
        if self.launchers.len() >= LAUNCHERS_MAX {
            say(
                &socket,
                &Answer::failed(format!("the relay has {LAUNCHERS_MAX} launchers already")),
            );
        } else if let Err(error) = registry.register(&mut socket, token, Interest::READABLE) {
            say(&socket, &Answer::failed(error));
        } else {
            say(&socket, &Answer::Linked(self.job.clone()));
            self.launchers.insert(Launcher {
                socket,
                pid,
                input: Vec::new(),
                join: JoinRequest::default(),
                stage: Stage::New,
                has_left: false,
                status: None,
                has_connected: false,
                unattributed_before: self.unattributed,
                ranks_named: 0,
            });
        }
    }

    pub fn read(&mut self, key: usize, relay: &mut Relay, public: &mut PublicPorts, now: Instant) {
        let Some(launcher) = self.launchers.get_mut(key) else { return };
        for request in launcher.read() {
            match (request, launcher.stage) {
                (Request::Join(join), Stage::New) => {
                    launcher.pid = join.rank_pid.unwrap_or(launcher.pid);
                    launcher.join = join;
                    launcher.stage = Stage::Claiming { asks: 0, at: Some(now) };
                }
                (Request::Expect(rank), Stage::Running) if launcher.ranks_named < CLIENTS_MAX => {
                    launcher.ranks_named += 1;
                    relay.expect(rank);
                }
                (Request::Hosts(hosts), Stage::Running) => relay.report(&Report::Hosts(hosts)),
                (Request::Awaits(Some(round)), Stage::Running)
                    if round.torchrun.len() <= STALL_NAME_BYTES_MAX =>
                {
                    self.awaited_rounds.insert(key, (round, now));
                }
                (Request::Awaits(_), _) => _ = self.awaited_rounds.remove(&key),
                (Request::Listen(port), Stage::Running) => {
                    let opened = public.open(port).map_err(|error| error.to_string());
                    say(&launcher.socket, &Answer::Listening(opened));
                }
                (Request::StopListening(port), Stage::Running) => {
                    public.close(port);
                    say(&launcher.socket, &Answer::Stopped);
                }
                (Request::Leave(status), _) => launcher.status = Some(status),
                _ => {}
            }
        }
    }

    /// Reports who has gone, and only then who wants to come. `has_unverified` says that there are
    /// connections which have yet to be noted.
    pub fn advance(
        &mut self,
        relay: &mut Relay,
        public: &mut PublicPorts,
        has_unverified: bool,
        now: Instant,
    ) {
        self.launchers.retain(|_, launcher| !launcher.has_left || launcher.is_known());
        for (key, launcher) in self.launchers.iter_mut() {
            if launcher.has_left && launcher.is_member() {
                let is_in_doubt = launcher.join.is_direct
                    || has_unverified
                    || self.unattributed > launcher.unattributed_before;
                let may_have_connected = launcher.has_connected || is_in_doubt;
                let exit = Exit { status: launcher.status, may_have_connected };
                relay.report(&Report::Release { launcher: key as u32, exit });
                launcher.stage = Stage::Releasing;
                self.awaited_rounds.remove(&key);
                self.launched.lock().iter_mut().for_each(|it| _ = it.remove(&launcher.pid));
            }
        }
        let is_claim_out = |it: &Launcher| matches!(it.stage, Stage::Claiming { at: None, .. });
        if self.has_had_members && !self.all().any(|it| it.is_member() || is_claim_out(it)) {
            self.retire(public);
        }
        for (key, launcher) in &mut self.launchers {
            if let Stage::Claiming { asks, at } = &mut launcher.stage
                && at.take_if(|at| *at <= now).is_some()
            {
                let claim = launcher.join.claim;
                relay.report(&Report::Claim { launcher: key as u32, claim, asks: *asks });
            }
        }
    }

    /// Takes no more launchers, and sends those that have not joined to a new relay.
    fn retire(&mut self, public: &mut PublicPorts) {
        self.listener = None;
        public.close_all();
        for (_, launcher) in &mut self.launchers {
            if matches!(launcher.stage, Stage::New | Stage::Claiming { .. }) && !launcher.has_left {
                say(&launcher.socket, &Answer::Again);
                launcher.has_left = true;
            }
        }
    }

    pub fn note_verdict(
        &mut self,
        key: usize,
        verdict: Verdict,
        relay: &mut Relay,
        public: &mut PublicPorts,
        now: Instant,
    ) {
        let Some(launcher) = self.launchers.get_mut(key) else { return };
        let Stage::Claiming { asks, at: None } = launcher.stage else { return };
        launcher.stage = Stage::Claiming { asks: 0, at: Some(now + CLAIM_PAUSE_MAX) };
        match verdict {
            Verdict::Pending => {
                let at = Some(now + claim_pause(asks));
                launcher.stage = Stage::Claiming { asks: asks + 1, at };
            }
            Verdict::Taken { has_succeeded } => {
                say(&launcher.socket, &Answer::Taken { has_succeeded })
            }
            Verdict::Over => self.retire(public),
            Verdict::Granted(published) => {
                self.has_had_members = true;
                self.master = published.or(self.master.take());
                self.start(key, relay, public);
            }
        }
    }

    fn start(&mut self, key: usize, relay: &mut Relay, public: &mut PublicPorts) {
        let launcher = &mut self.launchers[key];
        launcher.stage = Stage::Running;
        if let Some(rank) = launcher.join.command_rank {
            relay.expect(rank);
            self.launched.lock().iter_mut().for_each(|it| _ = it.insert(launcher.pid, rank));
        }
        let master = match launcher.join.master.clone() {
            MasterRole::None => None,
            MasterRole::Await if self.master.is_none() => {
                launcher.stage = Stage::AwaitingMaster;
                return relay.report(&Report::AskMaster);
            }
            MasterRole::Await => self.master.clone(),
            MasterRole::Listen { host, port, is_exact, publishes } => {
                // Other launchers may have been given an earlier rank 0's port.
                let earlier = self.master.as_ref().filter(|_| publishes).map(|it| it.port);
                let opened = match public.open(port.or(earlier)) {
                    Err(_) if !is_exact => public.open(None),
                    outcome => outcome,
                };
                match opened {
                    Ok(port) => {
                        let master = Master { host, port, address: public.address };
                        if publishes {
                            relay.report(&Report::Master(master.clone()));
                        }
                        Some(master)
                    }
                    Err(error) => {
                        let cause = format!("cannot listen on port {}: {error}", port.unwrap_or(0));
                        return say(&launcher.socket, &Answer::failed(cause));
                    }
                }
            }
        };
        say(&launcher.socket, &Answer::Ready { relay: self.relay_address, master });
    }

    pub fn note_master(&mut self, master: Master) {
        let ready = Answer::Ready { relay: self.relay_address, master: Some(master.clone()) };
        self.master = Some(master);
        for (_, launcher) in &mut self.launchers {
            if matches!(launcher.stage, Stage::AwaitingMaster) {
                launcher.stage = Stage::Running;
                say(&launcher.socket, &ready);
            }
        }
    }

    pub fn note_release(&mut self, key: usize, departure: Departure) {
        self.launchers
            .get_mut(key)
            .into_iter()
            .for_each(|it| it.stage = Stage::Released(departure));
    }

    pub fn note_connection(&mut self, rank: Option<u32>) {
        let is_its = |it: &&mut Launcher| rank.is_some() && it.join.command_rank == rank;
        match self.launchers.iter_mut().map(|(_, launcher)| launcher).find(is_its) {
            Some(launcher) => launcher.has_connected = true,
            None => self.unattributed += 1,
        }
    }

    pub fn has_waiting_agent(&self) -> bool {
        !self.awaited_rounds.is_empty()
    }

    /// Those that have waited for at least `of_note`.
    pub fn waiting_agents(&self, of_note: Duration, now: Instant) -> Vec<StalledAgent> {
        let lasting = self.awaited_rounds.values().filter(|(_, since)| now >= *since + of_note);
        let agents = lasting.map(|(round, since)| StalledAgent {
            round: round.clone(),
            seconds: (now - *since).as_secs() as u32,
        });
        agents.take(STALLS_MAX).collect()
    }

    /// Once, although each server that takes the job over says it again.
    pub fn say_stuck(&mut self, headline: &str) {
        let name = &self.full_name;
        let text = format!("job {name} is stuck. {headline} See `muster why {name}`.");
        if !std::mem::replace(&mut self.has_said_stuck, true)
            && let Some(launcher) = self.all().find(|it| it.is_member() && !it.has_left)
        {
            say(&launcher.socket, &Answer::Notice(text));
        }
    }

    pub fn tell(&mut self, UserMessage { rank, mut text }: UserMessage) {
        self.messages += 1;
        if self.messages > MESSAGES_MAX {
            return;
        } else if self.messages == MESSAGES_MAX {
            text += " (the relay will report no more of these)";
        }
        let distance = |it: &&Launcher| rank.is_none() || it.join.command_rank != rank;
        if let Some(nearest) = self.all().min_by_key(distance) {
            say(&nearest.socket, &Answer::Notice(text));
        }
    }

    /// Lets those go whose exit the server has noted.
    pub fn close_finished(&mut self) {
        self.launchers.retain(|_, launcher| match launcher.stage {
            Stage::Released(departure) => {
                say(&launcher.socket, &Answer::Bye(departure));
                false
            }
            _ => true,
        });
    }

    /// Those whose commands have not started lose nothing by trying again.
    pub fn announce_failure(&mut self, cause: &str) {
        self.listener = None;
        for launcher in self.all() {
            match launcher.stage {
                Stage::Running | Stage::Releasing => say(&launcher.socket, &Answer::failed(cause)),
                Stage::Released(departure) => say(&launcher.socket, &Answer::Bye(departure)),
                _ => say(&launcher.socket, &Answer::Again),
            }
        }
    }
}
