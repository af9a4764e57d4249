//! A launcher, from finding its node's relay and joining its job to leaving it.

use std::net::{TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use muster_relay::driver::{self, Delay, Departure, JoinError, JoinRequest, Joined, MasterRole};
use serde::Deserialize;

use super::description::Address;
use super::plan::Plan;
use super::route;
use crate::api::{Api, Job, PATIENCE_OF_A_LAUNCH, SILENT_FOR};
use crate::failure::{Failure, Kind};
use crate::relay::{self, WantedJob};
use crate::terminal;

/// Each is an attempt of the job that ended, or a link that broke, before we had joined.
const RELAYS_MAX: u32 = 32;

/// A shorter wait for rank 0's launcher is not worth a line from every other.
const WAIT_OF_NOTE: Duration = Duration::from_secs(10);

const ASK_TIMEOUT: Duration = Duration::from_secs(5);
const ASK_PAUSE_FIRST: Duration = Duration::from_millis(20);
const ASK_PAUSE_MAX: Duration = Duration::from_secs(1);

pub struct Launcher {
    pub job: Job,
    /// With the job's attempt.
    pub wanted: WantedJob,
    pub relay: Joined,
    pub is_relayed: bool,
    /// `MASTER_ADDR` and `MASTER_PORT`.
    pub master: Option<Address>,
}

/// A wait that says once what it is for.
struct Waiting {
    since: Instant,
    has_told: bool,
}

impl Waiting {
    fn new() -> Self {
        Self { since: Instant::now(), has_told: false }
    }

    fn goes_on(
        &mut self,
        cause: &str,
        of_note: Duration,
        patience: Duration,
    ) -> Result<(), Failure> {
        let waited = self.since.elapsed();
        if waited >= patience {
            return Err(Kind::Unavailable.because(cause));
        }
        if waited >= of_note && !std::mem::replace(&mut self.has_told, true) {
            let left = (patience - waited).as_secs();
            terminal::tell(format_args!("{cause}; trying for {left} s more"));
        }
        Ok(())
    }
}

impl Launcher {
    pub fn join(api: &Api, plan: &Plan) -> Result<Self, Failure> {
        let (mut waits, mut relays) = ([(); 3].map(|()| Waiting::new()), 0);
        let [for_address, for_rank, for_master] = &mut waits;
        loop {
            let mut wanted = match &plan.ask {
                Some(address) => ask(address, plan, for_address)?,
                None => plan.wanted.clone(),
            };
            wanted.is_direct = plan.direct_reason.is_some();
            match Self::try_join(api, plan, wanted, for_rank, for_master)? {
                Ok(launcher) => return Ok(launcher),
                Err(JoinError::Failed { cause, status }) => {
                    // The address may still be that of the launch before.
                    if plan.ask.is_none() || Kind::with_status(status) != Kind::NotFound {
                        return Err(Kind::with_status(status).because(cause));
                    }
                    for_address.goes_on(&cause, WAIT_OF_NOTE, plan.patience)?;
                    thread::sleep(ASK_PAUSE_MAX);
                }
                Err(JoinError::Again) if relays < RELAYS_MAX => relays += 1,
                Err(error) => return Err(Failure::other(error)),
            }
        }
    }

    fn try_join(
        api: &Api,
        plan: &Plan,
        mut wanted: WantedJob,
        for_rank: &mut Waiting,
        for_master: &mut Waiting,
    ) -> Result<Result<Self, JoinError>, Failure> {
        let linked = match relay::find(api, &wanted) {
            Ok(linked) => linked,
            Err(error) => return Ok(Err(error)),
        };
        let mut job: Job = Job::deserialize(&linked.job).map_err(Failure::other)?;
        if wanted.attempt.replace(job.id.clone()).is_some_and(|asked_for| asked_for != job.id) {
            return Err(Kind::NotFound.because(format!("that attempt of {} has ended", job.name)));
        }
        // A job that was made ahead has options of its own.
        let direct_reason =
            plan.direct_reason.clone().or(route::direct_reason_of_protocol(&job.options.protocol));
        route::check(plan.needs_relay || job.options.relay_only, direct_reason.as_deref())?;
        let is_relayed = direct_reason.is_none();
        let join = match is_relayed {
            true => plan.join.clone(),
            false => {
                JoinRequest { claim: plan.join.claim, is_direct: true, ..JoinRequest::default() }
            }
        };

        let (name, rank) = (&job.name, plan.join.claim.rank.unwrap_or_default());
        let mut verdict = Ok(());
        let joined = linked.join(join, |delay| {
            verdict = match delay {
                Delay::Taken { has_succeeded: true } if plan.is_for_one_attempt => {
                    Err(Kind::Conflict.because(format!("rank {rank} has finished in {name}")))
                }
                Delay::Taken { has_succeeded } => {
                    let cause = format!(
                        "the job {name} is running and has a rank {rank} already; end it, or use \
                         another name or --launch-id"
                    );
                    // The rest of the program before ours may take a while to finish.
                    let default = if has_succeeded { plan.patience } else { PATIENCE_OF_A_LAUNCH };
                    for_rank.goes_on(&cause, SILENT_FOR, api.patience(default))
                }
                Delay::Others => {
                    let cause = format!(
                        "rank 0's launcher has not come to {}, or the server is not answering. \
                         Launchers meet only if they have the same job and launch id",
                        wanted.full_name()
                    );
                    for_master.goes_on(&cause, WAIT_OF_NOTE, plan.patience)
                }
            };
            verdict.is_ok()
        });
        verdict?;
        Ok(joined.map(|relay| {
            api.adopt_launch_token(job.link.take().and_then(|link| link.launch_token));
            let direct = Address { host: job.host.clone(), port: job.port };
            let master = if is_relayed { master(plan, &relay) } else { Some(direct) };
            Self { job, wanted, relay, is_relayed, master }
        }))
    }

    /// `status` is the command's, or minus its signal.
    pub fn leave(self, api: &Api, status: Option<i32>) -> Option<Departure> {
        let departure = self.relay.leave(status)?;
        if departure.is_last {
            // The next launch may need its share of the quota. If this fails, the sweep does it.
            let _ = api.end_if_over(&self.job);
        }
        Some(departure)
    }
}

fn master(plan: &Plan, relay: &Joined) -> Option<Address> {
    let Some(published) = &relay.master else {
        let (host, port) = plan.master_host.clone().zip(plan.master_port)?;
        return matches!(plan.join.master, MasterRole::None).then_some(Address { host, port });
    };
    // A name suits `tcp://` better than an IPv6 address does, but a pod's resolves only inside it.
    let host = plan.master_host.clone().unwrap_or_else(|| {
        match (&*published.host, published.port).to_socket_addrs() {
            Ok(_) => published.host.clone(),
            Err(_) => published.address.to_string(),
        }
    });
    Some(Address { host, port: published.port })
}

/// Learns the job from the relay that listens where stock PyTorch's store would.
fn ask(address: &Address, plan: &Plan, waiting: &mut Waiting) -> Result<WantedJob, Failure> {
    let Address { host, port } = address;
    let mut pause = Pause::default();
    loop {
        if let Some(wanted) = answers_at(address, &plan.wanted).flatten().next() {
            return Ok(wanted);
        }
        let cause = format!(
            "no launcher answers at {host}:{port}: the first node has not started under `muster \
             run`, or has finished"
        );
        waiting.goes_on(&cause, WAIT_OF_NOTE, plan.patience)?;
        pause.take();
    }
}

/// One from each of the host's addresses at which something listens. `None` if that is no relay.
pub fn answers_at(address: &Address, own: &WantedJob) -> impl Iterator<Item = Option<WantedJob>> {
    let addresses = (address.host.trim_matches(['[', ']']), address.port).to_socket_addrs();
    let dial = |address| TcpStream::connect_timeout(&address, ASK_TIMEOUT).ok();
    addresses.into_iter().flatten().filter_map(dial).map(|socket| {
        socket.set_read_timeout(Some(ASK_TIMEOUT)).ok()?;
        own.with_identity(&driver::ask_which_job(socket).ok()??)
    })
}

/// Between two askings. It grows.
#[derive(Default)]
pub struct Pause(Duration);

impl Pause {
    pub fn take(&mut self) {
        self.0 = (self.0 + self.0 / 8).clamp(ASK_PAUSE_FIRST, ASK_PAUSE_MAX);
        thread::sleep(self.0);
    }
}
