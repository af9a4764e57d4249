//! The launcher's claim on its job. Once the command runs, nothing here may fail it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::api::{Api, HoldRequest, Job, JobRequest, PATIENCE_OF_A_LAUNCH, jittered};
use crate::failure::{Failure, Kind};
use crate::terminal;

/// How long a killed launcher keeps its job alive.
pub const TTL: Duration = Duration::from_secs(60);

/// Brief, since it delays the exit and the hold lapses anyway.
const PATIENCE_OF_A_RELEASE: Duration = Duration::from_secs(2);

pub struct Hold<'a> {
    pub job: Job,
    api: &'a Api,
    request: HoldRequest,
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
        let request = HoldRequest { id, ttl_seconds: ttl.as_secs(), rank };
        let creation = JobRequest { hold: Some(request.clone()), ..options };
        let job = api.retry(PATIENCE_OF_A_LAUNCH, || api.create(name, &creation))?.value;
        Ok(Self { job, api, request, job_is_gone: AtomicBool::new(false) })
    }

    /// No renewal is in flight afterwards, so none can undo a release.
    pub fn keep_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel();
        thread::scope(|scope| {
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, || self.renew(done)) {
                terminal::warn(format_args!("cannot renew the hold on the job: {error}"));
            }
            let outcome = work();
            drop(working);
            outcome
        })
    }

    fn renew(&self, done: Receiver<()>) {
        let ttl = Duration::from_secs(self.request.ttl_seconds);
        let mut failing = false;
        loop {
            let pause = jittered(if failing { ttl / 6 } else { ttl / 3 });
            if done.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            match self.api.renew_hold(&self.job, &self.request) {
                Ok(_) => failing = false,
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
    pub fn release(self) -> Option<Job> {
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
            let hold = HoldRequest { id: id.into(), ttl_seconds: 60, rank: Some(rank) };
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
