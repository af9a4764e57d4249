//! The launcher's claim on its job. Once the command runs, nothing here may fail it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::api::{Api, HoldRequest, Job, JobRequest, PATIENCE_OF_A_LAUNCH, SILENT_FOR, jittered};
use crate::failure::{Failure, Kind};
use crate::terminal;

/// How long a killed launcher keeps its job alive.
pub const TTL: Duration = Duration::from_secs(60);

/// Brief, since it delays the exit and the hold lapses anyway.
const PATIENCE_OF_A_RELEASE: Duration = Duration::from_secs(2);

/// For a sign of life from the job's other launchers. The server gives up on them after 30 s. It is
/// part of every launch, so `--retry-for` does not shorten it.
const PATIENCE_OF_A_NEWCOMER: Duration = Duration::from_secs(45);
const NEWCOMER_PAUSE_MIN: Duration = Duration::from_millis(50);
const NEWCOMER_PAUSE_MAX: Duration = Duration::from_secs(2);

/// That sign is a renewal, so the first few launchers of a job renew after a small part of their
/// age. A newcomer then waits little, compared with how late it is.
const BRISK_LAUNCHERS_MAX: u64 = 4;
const BRISK_AGE_DIVISOR: u32 = 8;
const BRISK_PAUSE_MIN: Duration = Duration::from_millis(250);

pub struct Hold<'a> {
    pub job: Job,
    api: &'a Api,
    request: HoldRequest,
    taken_at: Instant,
    job_is_gone: AtomicBool,
}

impl<'a> Hold<'a> {
    /// Creates or joins the job in the same request, so that it cannot end in between.
    pub fn take(
        api: &'a Api,
        name: &str,
        options: JobRequest,
        rank: Option<u32>,
        ttl: Duration,
    ) -> Result<Self, Failure> {
        let id = format!("run-{:016x}", unique());
        let request = HoldRequest { id, ttl_seconds: ttl.as_secs(), rank, waited_ms: 0 };
        let (start, mut told) = (Instant::now(), false);
        let ask = || loop {
            let waited = start.elapsed();
            let hold = HoldRequest { waited_ms: waited.as_millis() as u64, ..request.clone() };
            let failure =
                match api.create(name, &JobRequest { hold: Some(hold), ..options.clone() }) {
                    Err(failure) if failure.kind == Kind::Unconfirmed => failure,
                    outcome => return outcome,
                };
            if waited >= PATIENCE_OF_A_NEWCOMER {
                return Err(Kind::Unavailable.because(failure.message));
            }
            if waited >= SILENT_FOR && !std::mem::replace(&mut told, true) {
                terminal::tell(&failure);
            }
            thread::sleep(jittered((waited / 2).clamp(NEWCOMER_PAUSE_MIN, NEWCOMER_PAUSE_MAX)));
        };
        let job = api.retry(PATIENCE_OF_A_LAUNCH, ask)?.value;
        Ok(Self { job, api, request, taken_at: Instant::now(), job_is_gone: false.into() })
    }

    /// No renewal is in flight afterwards, so none can undo a release.
    pub fn keep_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel();
        let keep = move || self.renew(&done);
        thread::scope(|scope| {
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, keep) {
                terminal::warn(format_args!("cannot renew the hold on the job: {error}"));
            }
            let outcome = work();
            drop(working);
            outcome
        })
    }

    fn pause(&self, failing: bool) -> Duration {
        let ttl = Duration::from_secs(self.request.ttl_seconds);
        let brisk = (self.taken_at.elapsed() / BRISK_AGE_DIVISOR).max(BRISK_PAUSE_MIN);
        jittered(match self.job.holds {
            _ if failing => ttl / 6,
            ..=BRISK_LAUNCHERS_MAX => brisk.min(ttl / 3),
            _ => ttl / 3,
        })
    }

    fn renew(&self, done: &Receiver<()>) {
        let mut failing = false;
        while done.recv_timeout(self.pause(failing)) == Err(RecvTimeoutError::Timeout) {
            match self.api.renew_hold(&self.job, &self.request) {
                Ok(_) => failing = false,
                // Even a replaced job's command may be training, or saving a checkpoint.
                Err(failure) if failure.kind == Kind::NotFound => return self.report_gone(),
                Err(_) if failing => {}
                Err(failure) => {
                    failing = true;
                    terminal::warn(format_args!(
                        "cannot renew the hold on job {}, and will keep trying: {failure}",
                        self.job.name
                    ));
                }
            }
        }
    }

    /// Returns the job as we leave it, if the server can say.
    pub fn release(&self) -> Option<Job> {
        if self.job_is_gone.load(Relaxed) {
            return None;
        }
        let attempt = || self.api.drop_hold(&self.job, &self.request);
        match self.api.retry_at_most(PATIENCE_OF_A_RELEASE, attempt) {
            Ok(answer) => return Some(answer.value),
            Err(failure) if failure.kind == Kind::NotFound => self.report_gone(),
            Err(failure) => terminal::warn(format_args!(
                "the hold on job {} is left to lapse: {failure}",
                self.job.name
            )),
        }
        None
    }

    fn report_gone(&self) {
        self.job_is_gone.store(true, Relaxed);
        terminal::warn(format_args!(
            "job {} has gone from the server, and its keys with it: it was ended or replaced, or \
             the server restarted",
            self.job.name
        ));
    }
}

/// From the system's generator. `fastrand` seeds itself from the clock, which launchers share.
pub fn unique() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(std::process::id())
}

#[cfg(test)]
mod tests {
    use musterd::{Server, Settings};

    use super::*;
    use crate::api::Target;
    use crate::arguments::ServerFlags;
    use crate::variables::Variables;

    const SHORT_TTL: Duration = Duration::from_secs(1);

    fn serve() -> (Server, Api) {
        let server = Server::start(Settings::ephemeral()).unwrap();
        let variables = Variables::from_words(&format!("MUSTER_SERVER={}", server.admin_address()));
        (server, Api::new(&ServerFlags::default(), &variables).unwrap())
    }

    fn eventually(what: &str, condition: impl Fn() -> bool) {
        let came_true = (0..6000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            condition()
        });
        assert!(came_true, "never saw that {what}");
    }

    #[test]
    fn a_kept_hold_outlasts_a_younger_one_that_is_not() {
        let (_server, api) = serve();
        let take = |ttl| Hold::take(&api, "job", JobRequest::default(), None, ttl).unwrap();
        let kept = take(SHORT_TTL);
        kept.keep_during(|| {
            let _neglected = take(2 * SHORT_TTL);
            let holds = || api.show(Target::Named("job")).unwrap().value.holds;
            thread::sleep(2 * SHORT_TTL);
            eventually("one hold is left", || holds() == 1);
        });
        assert_eq!(kept.release().unwrap().end_reason.as_deref(), Some("finished"));
    }

    #[test]
    fn renewal_notices_that_its_job_has_gone_and_leaves_the_successor_alone() {
        let (_server, api) = serve();
        let hold = Hold::take(&api, "job", JobRequest::default(), None, 3 * SHORT_TTL).unwrap();
        api.end(Target::Named("job")).unwrap();
        api.create("job", &JobRequest::default()).unwrap();
        hold.keep_during(|| eventually("the job has gone", || hold.job_is_gone.load(Relaxed)));
        assert!(hold.release().is_none());
        assert_eq!(api.show(Target::Named("job")).unwrap().value.holds, 0);
    }

    #[test]
    fn a_rank_that_is_taken_is_worth_another_try_and_a_contradiction_is_not() {
        let (_server, api) = serve();
        let request = |id: &str, rank, ranks| {
            let hold =
                HoldRequest { id: id.into(), ttl_seconds: 60, rank: Some(rank), waited_ms: 60_000 };
            JobRequest { ranks: Some(ranks), hold: Some(hold), ..JobRequest::default() }
        };
        let job = api.create("job", &request("first", 0, 2)).unwrap().value;
        let _rank = std::net::TcpStream::connect((job.host, job.port)).unwrap();
        let connections = || api.show(Target::Named("job")).unwrap().value.connections;
        eventually("the rank is connected", || connections() == 1);

        let failure = |request| api.create("job", &request).err().map(|failure| failure.kind);
        assert_eq!(failure(request("second", 0, 2)), Some(Kind::Unavailable));
        assert_eq!(failure(request("second", 1, 3)), Some(Kind::Conflict));
    }
}
