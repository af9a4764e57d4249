//! Jobs' lifetimes, on a fake clock and with no socket.

mod records;

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use muster_wire::relay::{Claim, Exit};
use serde_json::{Value, json};

use super::*;
use crate::accounts::Resource;
use crate::dialect::xgboost::tracker::{self, Tracker};
use crate::settings::{Quota, Settings, SortBy, TenantSettings, Token};
use crate::store::Address;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

struct FakeRuntime {
    started: Instant,
    now: Cell<Instant>,
    /// Ports that another program has.
    busy: RefCell<Vec<u16>>,
    open: RefCell<Vec<Arc<Job>>>,
}

impl Runtime for FakeRuntime {
    type Listener = ();

    fn protocol_states() -> crate::jobs::ProtocolStates {
        crate::dialect::protocol_states()
    }

    fn now(&self) -> Instant {
        self.now.get()
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + (self.now.get() - self.started)
    }

    fn bind(&self, address: SocketAddr) -> io::Result<((), SocketAddr)> {
        match self.busy.borrow().contains(&address.port()) {
            true => Err(io::ErrorKind::AddrInUse.into()),
            false => Ok(((), address)),
        }
    }

    fn serve(&self, job: Arc<Job>, (): ()) {
        self.open.borrow_mut().push(job);
    }

    fn close(&self, jobs: &[JobId]) {
        self.open.borrow_mut().retain(|job| !jobs.contains(&job.spec.id));
    }

    fn synchronize(&self) {}

    fn wake(&self, wakes: Vec<Address>, confirmed: Vec<crate::journal::Waiter>) {
        assert!(wakes.is_empty() && confirmed.is_empty(), "these jobs have no connections");
    }

    fn shed(&self, _: &Job, _: u64, _: crate::accounts::OverQuota) {
        unreachable!("these jobs have no connections");
    }

    fn loads(&self) -> Vec<usize> {
        vec![0; 2]
    }
}

struct World(Registry<FakeRuntime>);

fn tenant(name: &str, quota: Quota) -> TenantSettings {
    TenantSettings {
        name: name.into(),
        tokens: [("default".into(), Token::new(name).unwrap())].into(),
        quota,
        client_ca: None,
        networks: Vec::new(),
    }
}

fn held_as(id: &str, rank: u32) -> Value {
    json!({ "hold": { "id": id, "rank": rank } })
}

impl World {
    fn new(adjust: impl FnOnce(&mut Settings)) -> Self {
        let tenants = vec![tenant("a", Quota::default()), tenant("b", Quota::default())];
        let operator_token = Token::new("operator").ok();
        let mut settings = Settings { reactors: 2, tenants, operator_token, ..Settings::default() };
        adjust(&mut settings);
        let started = Instant::now();
        let now = Cell::new(started);
        let host = FakeRuntime { started, now, busy: RefCell::default(), open: RefCell::default() };
        let registry = Registry::new(host, settings.clone(), 1000);
        registry.tenants.apply(&settings, &Default::default());
        Self(registry)
    }

    fn as_<T>(&self, who: &str, name: &str, ask: impl FnOnce(Target<'_>) -> T) -> T {
        let caller = &self.0.tenants.identify(Some(who.as_bytes())).unwrap();
        ask(Target { caller, name, id: None })
    }

    fn create_as(&self, who: &str, name: &str, body: Value) -> Result<Summary, JobError> {
        let request = JobRequest::parse(body.as_object().unwrap().clone())?;
        Ok(self.as_(who, name, |target| self.0.create(target, &request))?.0)
    }

    fn create(&self, body: Value) -> Result<Summary, JobError> {
        self.create_as("a", "job", body)
    }

    fn release(&self, hold: &str) -> Summary {
        self.as_("a", "job", |target| self.0.release(target, hold)).unwrap()
    }

    fn end(&self, who: &str, name: &str) -> Result<Summary, JobError> {
        self.as_(who, name, |target| self.0.end(target, None))
    }

    fn end_reason(&self) -> Option<&'static str> {
        let reason = self.as_("a", "job", |target| self.0.diagnose(target)).unwrap().0.end_reason;
        reason.map(|reason| &*reason.leak())
    }

    fn job(&self) -> Arc<Job> {
        self.0.runtime.open.borrow().last().unwrap().clone()
    }

    /// Connects a client, and returns what disconnects it.
    fn connect(&self) -> impl FnOnce() + '_ {
        let job = self.job();
        job.clients_arrived(1);
        move || job.client_left(self.0.runtime.now())
    }

    /// Links a node with one launcher of two, and returns what makes that exit.
    fn launch(&self) -> impl FnOnce(Option<i32>) + '_ {
        let (job, wake) = (self.job(), Address { reactor: 0, connection: 0, tag: 0 });
        job.launchers().link(0, wake, b"node", &job.tenant, &job.account).unwrap();
        let claim = Claim { rank: Some(0), launchers: Some(2), is_agent: false };
        job.launchers().claim((0, 0), (claim, 0), false, &job.account, &mut Vec::new()).unwrap();
        move |status| {
            let (exit, is_used) = (Exit { status, may_have_connected: true }, job.is_used());
            job.launchers().release(0, 0, exit, is_used, self.0.runtime.now());
        }
    }

    /// Forms an XGBoost run of one worker, and returns what shuts it down.
    fn train(&self) -> impl FnOnce() + use<> {
        let (job, now) =
            (self.0.runtime.open.borrow().last().unwrap().clone(), self.0.runtime.now());
        let listener = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        let who = move || tracker::Identity { host: listener.ip(), task_id: Vec::new() };
        let worker = tracker::Worker { identity: who(), listener, error_listener: listener };
        let wake = Address { reactor: 0, connection: 0, tag: 0 };
        job.state::<Tracker>().enrol(worker, wake, &job.account, now).unwrap();
        assert!(job.state::<Tracker>().start_if_full(1, SortBy::Task, &mut Vec::new(), now));
        move || job.state::<Tracker>().shut_down(0, &who(), now)
    }

    fn advance(&self, by: Duration) {
        self.0.runtime.now.set(self.0.runtime.now() + by);
        self.0.sweep();
    }
}

#[test]
fn asking_again_gives_the_same_job_unless_it_contradicts_it() {
    let world = World::new(|_| {});
    let first = world.create(json!({ "networks": ["10.0.0.0/8", "fd00::1"] })).unwrap();
    let again = world.create(json!({ "ranks": 4, "networks": ["fd00::1", "10.9.9.9/8"] })).unwrap();
    assert_eq!((again.id, again.port, again.options.ranks), (first.id, first.port, Some(4)));
    assert_eq!(world.create(json!({ "ranks": null })).unwrap().options.ranks, Some(4));
    for body in [json!({ "ranks": 5 }), json!({ "networks": [] }), json!({ "spread": false })] {
        assert!(matches!(world.create(body), Err(JobError::Conflict(_))));
    }
}

#[test]
fn bad_requests_say_what_is_wrong_and_create_nothing() {
    let world = World::new(|_| {});
    for (body, phrase) in [
        (json!({ "ranks": 0 }), "ranks"),
        (json!({ "ranks": "four" }), "ranks"),
        (json!({ "rank": 4 }), "unknown field"),
        (json!({ "tls": true }), "client_ca"),
        (json!({ "hold": { "id": "x", "ttl_seconds": u64::MAX } }), "ttl_seconds"),
        (json!({ "hold": { "id": "a b" } }), "hold's name"),
    ] {
        let error = world.create(body).unwrap_err();
        assert!(matches!(&error, JobError::Invalid(text) if text.contains(phrase)), "{error}");
    }
    for name in ["", "..", "-x", "a/b", "a\x1b[2J", "é", &"x".repeat(129)] {
        assert!(matches!(world.create_as("a", name, json!({})), Err(JobError::Invalid(_))));
    }
    assert!(world.0.live(&Caller::Operator).is_empty());
}

#[test]
fn a_job_that_nobody_uses_expires_and_one_with_a_connection_never_does() {
    let world = World::new(|_| {});
    world.create(json!({})).unwrap();
    world.advance(9 * MINUTE);
    let rank = world.connect();
    world.advance(100_000 * MINUTE);
    assert_eq!(world.end_reason(), None);
    rank();
    world.advance(10 * MINUTE);
    assert_eq!(world.end_reason(), Some("expired"));
}

#[test]
fn a_job_does_not_expire_under_a_caller_that_has_just_joined_it() {
    let world = World::new(|_| {});
    let first = world.create(json!({})).unwrap();
    world.advance(9 * MINUTE);
    assert_eq!(world.create(json!({})).unwrap().id, first.id);
    world.advance(9 * MINUTE);
    assert_eq!(world.end_reason(), None);
    world.advance(MINUTE);
    assert_eq!(world.end_reason(), Some("expired"));
}

#[test]
fn a_job_finishes_after_its_last_hold_and_its_last_connection() {
    let world = World::new(|_| {});
    world.create(held_as("first", 0)).unwrap();
    world.create(held_as("second", 1)).unwrap();
    assert_eq!(world.release("first").state, "running");
    let rank = world.connect();
    assert_eq!(world.release("second").state, "running");
    rank();
    assert_eq!(world.end_reason(), Some("finished"));
}

#[test]
fn a_launcher_that_is_cut_off_does_not_lose_its_job_at_once() {
    let world = World::new(|_| {});
    let job = world.create(held_as("launcher", 0)).unwrap();
    world.advance(2 * MINUTE);
    world.advance(9 * MINUTE);
    let renewal = HoldRequest::parse(json!({ "id": "launcher" })).unwrap();
    assert_eq!(world.as_("a", "job", |target| world.0.hold(target, &renewal)).unwrap().id, job.id);
    world.advance(2 * MINUTE);
    world.advance(10 * MINUTE);
    assert_eq!(world.end_reason(), Some("expired"));
}

#[test]
fn a_job_is_kept_for_workers_that_train_with_no_connection_but_not_for_ever() {
    for crashes in [false, true] {
        let world = World::new(|_| {});
        world.create(json!({})).unwrap();
        let shut_down = world.train();
        world.advance(tracker::RUN_SILENCE_MAX - 2 * MINUTE);
        assert_eq!(world.end_reason(), None);
        if crashes {
            world.advance(2 * MINUTE)
        } else {
            shut_down()
        }
        assert_eq!(world.end_reason(), Some("expired"));
    }
}

#[test]
fn a_killed_run_holds_up_a_drain_only_until_its_standing_job_is_idle_or_reset() {
    for is_followed in [false, true] {
        let world = World::new(|_| {});
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        world.0.add_standing(&Default::default(), ((), address)).unwrap();
        let workers = [world.connect(), world.connect()];
        drop(world.train());
        workers.into_iter().for_each(|leave| leave());
        world.advance(9 * MINUTE);
        assert_eq!(world.0.in_use().len(), 1);
        if is_followed {
            world.job().open_store(true);
            assert_eq!(world.job().needed_until(), None);
        } else {
            world.advance(MINUTE);
        }
        assert!(world.0.in_use().is_empty());
    }
}

#[test]
fn standing_reset_governs_only_standing_jobs() {
    let world = World::new(|settings| settings.standing_reset = false);
    let is_reset_between_launches = || {
        let first = world.job().store();
        [world.connect(), world.connect()].into_iter().for_each(|leave| leave());
        !Arc::ptr_eq(&first, &world.job().open_store(true))
    };
    world.create(held_as("launcher", 0)).unwrap();
    assert!(is_reset_between_launches());
    world.create_as("a", "ahead", json!({})).unwrap();
    assert!(!is_reset_between_launches());
    world.create_as("a", "ahead", json!({ "launch": {} })).unwrap();
    assert!(is_reset_between_launches());

    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
    world.0.add_standing(&Default::default(), ((), address)).unwrap();
    let hold = HoldRequest::parse(json!({ "id": "holder" })).unwrap();
    world.as_("operator", "1", |target| world.0.hold(target, &hold)).unwrap();
    assert!(!is_reset_between_launches());
}

#[test]
fn a_relaunch_waits_for_training_workers_while_their_launcher_lives() {
    let world = World::new(|_| {});
    let training = world.create(held_as("old", 0)).unwrap();
    drop(world.train());
    assert!(matches!(world.create(held_as("new", 0)), Err(JobError::RankTaken(_))));
    world.advance(2 * MINUTE);
    assert_ne!(world.create(held_as("new", 0)).unwrap().id, training.id);

    drop(world.train());
    assert_eq!(world.release("new").end_reason.as_deref(), Some("finished"));
}

#[test]
fn a_relaunch_never_joins_its_dead_predecessor() {
    let world = World::new(|_| {});
    let killed = world.create(held_as("old-0", 0)).unwrap();
    assert_eq!(world.create(held_as("old-0", 0)).unwrap().id, killed.id, "a retry is no relaunch");
    world.create(held_as("old-1", 1)).unwrap();

    let survivor = world.connect();
    assert!(matches!(world.create(held_as("new-1", 1)), Err(JobError::RankTaken(_))));
    survivor();
    let relaunched = world.create(held_as("new-1", 1)).unwrap();
    assert!(relaunched.id != killed.id && relaunched.port != killed.port);
    assert_eq!(world.create(held_as("new-0", 0)).unwrap().id, relaunched.id);

    world.advance(2 * MINUTE);
    let rankless = world.create(json!({ "hold": { "id": "newest" } })).unwrap();
    assert_ne!(rankless.id, relaunched.id);
}

#[test]
fn a_relaunch_keeps_the_limits_that_it_does_not_mention() {
    let world = World::new(|_| {});
    let limits = json!({ "networks": ["10.0.0.0/8"], "relay_only": true, "spread": false });
    let closed = world.create(limits).unwrap();
    world.create(json!({ "ranks": 4, "hold": { "id": "first", "rank": 0 } })).unwrap();
    let second = world.create(held_as("second", 0)).unwrap();
    assert_ne!(second.id, closed.id);
    assert_eq!(second.options, closed.options, "the size is each launch's own");

    let third = json!({ "relay_only": false, "hold": { "id": "third", "rank": 0 } });
    world.0.set_draining(true);
    assert!(matches!(world.create(third.clone()), Err(JobError::Unavailable(_))));
    world.0.set_draining(false);
    assert!(world.create_as("b", "job", json!({})).unwrap().options.networks.is_empty());
    let third = world.create(third).unwrap().options;
    assert_eq!((third.networks, third.relay_only), (closed.options.networks, false));

    world.end("a", "job").unwrap();
    assert!(world.create(held_as("afresh", 0)).unwrap().options.networks.is_empty());
}

#[test]
fn limits_are_not_kept_for_a_relaunch_that_never_came_back() {
    let world = World::new(|_| {});
    world.create(json!({ "relay_only": true, "hold": { "id": "old", "rank": 0 } })).unwrap();
    world.0.set_draining(true);
    assert!(world.create(held_as("new", 0)).is_err());
    world.0.set_draining(false);
    world.advance(10 * MINUTE);
    assert!(!world.create(json!({})).unwrap().options.relay_only);
}

#[test]
fn a_relaunch_that_is_refused_leaves_the_old_attempt_alone() {
    let world = World::new(|_| {});
    world.create(held_as("old", 0)).unwrap();
    assert!(world.create(json!({ "tls": true, "hold": { "id": "new", "rank": 0 } })).is_err());
    assert_eq!(world.end_reason(), None);
}

#[test]
fn launches_of_one_name_have_a_job_each_and_the_name_alone_finds_only_one() {
    let world = World::new(|_| {});
    let launch = |name| world.create_as("a", name, json!({ "launch": {} })).unwrap();
    let [first, second] = ["job@1", "job@2"].map(launch);
    assert_ne!(first.port, second.port);
    assert_eq!((&*second.name, second.launch_id.as_deref()), ("job", Some("2")));
    assert_eq!(launch("job@1").id, first.id);

    let refusal = world.end("a", "job").unwrap_err().to_string();
    assert!(refusal.contains("job@1, job@2"), "{refusal}");
    assert_eq!(world.end("a", "job@1").unwrap().id, first.id);
    assert_eq!(world.end("a", "job").unwrap().id, second.id);
    assert_eq!(world.end_reason(), Some("requested"));
}

#[test]
fn a_job_that_is_made_ahead_goes_to_the_first_launch_alone() {
    let world = World::new(|_| {});
    let launch = |name| world.create_as("a", name, json!({ "launch": {} }));
    let made = world.create(json!({ "relay_only": true })).unwrap();
    assert_eq!([(); 2].map(|()| launch("job@1").unwrap().port), [made.port; 2]);
    assert_ne!(launch("job@2").unwrap().id, made.id);
    assert!(matches!(launch("job"), Err(JobError::Conflict(it)) if it.contains("job@1")));
    let found = world.0.show(Target { caller: &Caller::Operator, name: "job@1", id: None });
    assert_eq!(found.unwrap().id, made.id);
}

#[test]
fn a_link_holds_its_job_with_no_renewal_and_a_killed_launch_ends_at_once() {
    let world = World::new(|_| {});
    world.create(json!({ "launch": {} })).unwrap();
    let exit = world.launch();
    world.advance(100_000 * MINUTE);
    assert_eq!(world.end_reason(), None);
    exit(None);
    assert_eq!(world.end_reason(), Some("finished"));
}

#[test]
fn a_launchers_job_that_no_link_reaches_expires_soon() {
    let world = World::new(|_| {});
    world.create(json!({ "launch": {} })).unwrap();
    world.advance(15 * SECOND);
    world.create(json!({ "launch": {} })).unwrap();
    world.advance(15 * SECOND);
    assert_eq!(world.end_reason(), None);
    world.advance(5 * SECOND);
    assert_eq!(world.end_reason(), Some("expired"));
}

#[test]
fn a_job_whose_command_failed_at_once_waits_a_while_for_its_other_launchers() {
    let world = World::new(|_| {});
    let job = world.create(json!({ "launch": {}, "ranks": 2 })).unwrap();
    world.launch()(Some(1));
    world.advance(live_job::LAUNCHER_PATIENCE - SECOND);
    assert_eq!(world.create(json!({ "launch": {} })).unwrap().port, job.port);
    world.advance(SECOND);
    assert_eq!(world.end_reason(), Some("finished"));

    let job = world.create(json!({ "launch": {}, "ranks": 2 })).unwrap();
    world.launch()(Some(1));
    assert_ne!(world.create(json!({ "launch": {}, "ranks": 3 })).unwrap().id, job.id);
}

#[test]
fn a_relaunch_replaces_a_job_that_has_only_orphans() {
    let world = World::new(|_| {});
    let job = world.create(json!({ "launch": {} })).unwrap();
    let (exit, _orphan) = (world.launch(), world.connect());
    assert_eq!(world.create(json!({ "launch": {} })).unwrap().id, job.id);
    exit(None);
    assert_eq!(world.end_reason(), None);
    assert_ne!(world.create(json!({ "launch": {} })).unwrap().id, job.id);
}

#[test]
fn a_draining_server_takes_the_rounds_of_a_launch_that_it_has() {
    let world = World::new(|_| {});
    let round_of = |id| json!({ "launch": { "round_of": id } });
    let agents = world.create(json!({ "launch": {} })).unwrap().id;
    world.0.set_draining(true);
    assert!(world.create_as("a", "round", round_of("0123")).is_err());
    assert!(world.create_as("b", "round", round_of(&agents)).is_err());
    assert!(world.create_as("a", "round", round_of(&agents)).is_ok());
}

#[test]
fn ports_are_side_by_side_only_when_there_is_no_room() {
    let world = World::new(|settings| settings.job_ports = 100..=159);
    let create = |name: u32| world.create_as("a", &name.to_string(), json!({})).unwrap().port;
    let mut ports = Vec::from_iter((0..20).map(create));
    ports.sort_unstable();
    assert!(ports.windows(2).all(|pair| pair[1] - pair[0] > 1), "{ports:?}");
    ports.extend((20..50).map(create));
    assert_eq!(std::collections::BTreeSet::from_iter(ports).len(), 50);
}

#[test]
fn a_freed_port_rests_and_a_busy_one_is_passed_over() {
    let world = World::new(|settings| settings.job_ports = 100..=102);
    world.0.runtime.busy.borrow_mut().push(101);
    let ports = ["x", "y"].map(|name| world.create_as("a", name, json!({})).unwrap().port);
    assert!(ports == [100, 102] || ports == [102, 100]);

    world.end("a", "x").unwrap();
    world.advance(9 * MINUTE);
    let error = world.create_as("b", "z", json!({})).unwrap_err().to_string();
    assert!(error.contains("1 have jobs, 1 are resting") && error.contains("port_rest"), "{error}");
    world.advance(MINUTE);
    assert!(world.create_as("b", "z", json!({})).is_ok());
}

#[test]
fn one_tenants_churn_cannot_take_every_port() {
    let world = World::new(|settings| settings.job_ports = 100..=131);
    let churn = || world.create(json!({})).and_then(|_| world.end("a", "job"));
    let refusal = std::iter::repeat_with(churn).find_map(Result::err).unwrap();
    assert!(matches!(refusal, JobError::Quota(_)), "{refusal}");
    assert!(world.create_as("b", "job", json!({})).is_ok());
}

#[test]
fn the_operator_must_choose_between_tenants_jobs_of_one_name() {
    let world = World::new(|_| {});
    let [a, b] = ["a", "b"].map(|who| world.create_as(who, "job", json!({})).unwrap());
    assert_ne!(a.port, b.port);
    assert!(matches!(world.end("operator", "job"), Err(JobError::Conflict(_))));
    world.end("b", "job").unwrap();
    assert_eq!(world.end("operator", "job").unwrap().id, a.id);
}

#[test]
fn a_quota_of_jobs_is_the_tenants_own_and_a_reload_changes_it() {
    let one_job = Quota { jobs: Some(1), ..Quota::default() };
    let world = World::new(|settings| settings.tenants[0].quota = one_job);
    world.create_as("a", "x", json!({})).unwrap();
    assert!(matches!(world.create_as("a", "y", json!({})), Err(JobError::Quota(_))));
    world.create_as("b", "y", json!({})).unwrap();

    let tenants = vec![tenant("a", Quota { jobs: Some(2), ..one_job })];
    world.0.tenants.apply(&Settings { tenants, ..Settings::default() }, &Default::default());
    world.create_as("a", "y", json!({})).unwrap();
    assert!(world.create_as("a", "z", json!({})).is_err());
    assert!(world.0.tenants.identify(Some(b"b")).is_none());
    assert_eq!(world.0.live(&Caller::Operator).len(), 3, "a removed tenant's job runs on");
}

#[test]
fn jobs_are_spread_over_homes_and_leave_nothing_behind() {
    let world = World::new(|settings| settings.port_rest = Duration::ZERO);
    world.create_as("b", "failed", json!({})).unwrap();
    for index in 0..300 {
        world.create_as("a", &index.to_string(), held_as("launcher", 0)).unwrap();
    }
    let at_home_0 = world.0.runtime.open.borrow().iter().filter(|job| job.spec.home == 0).count();
    assert_eq!(at_home_0, 151);

    world.end("b", "failed").unwrap();
    (0..300).for_each(|index| drop(world.end("a", &index.to_string()).unwrap()));
    let used = [Resource::Jobs, Resource::Bytes].map(|resource| world.0.account.used(resource));
    assert_eq!((used, world.0.free_ports()), ([0, 0], 8000));
    assert_eq!(world.0.list(&Caller::Operator, &Default::default(), true).len(), 256 + 1);
}

#[test]
fn a_long_list_of_networks_is_charged_to_the_tenant() {
    let quota = Quota { bytes: Some(16 << 10), ..Quota::default() };
    let world = World::new(|settings| settings.tenants[0] = tenant("a", quota));
    let networks: Vec<_> = (0..2000).map(|n| format!("10.0.{}.{}", n / 256, n % 256)).collect();
    assert!(matches!(world.create(json!({ "networks": networks })), Err(JobError::Quota(_))));
    assert!(world.create(json!({ "networks": networks[..10] })).is_ok());
}

#[test]
fn a_wait_that_was_given_up_does_not_keep_a_long_key_alive() {
    let (mut incidents, now) = (incidents::Incidents::default(), Instant::now());
    let key = crate::store::Key::from(&vec![b'k'; 64 << 10][..]);
    let given_up = GivenUp { waited: MINUTE, timed_out: true, is_barrier: false };
    (0..2).for_each(|_| incidents.record_given_up(&key, given_up, now));
    assert_eq!((key.holders(), incidents.given_up.incidents[0].count), (1, 2));
}

#[test]
fn a_standing_job_that_failed_starts_again_once_its_port_is_free() {
    let world = World::new(|_| {});
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
    let first = world.0.add_standing(&Default::default(), ((), address)).unwrap();
    let show = || world.as_("operator", "1", |target| world.0.show(target));
    let free_ports = world.0.free_ports();
    world.0.runtime.open.borrow()[0].mark_failed();
    world.0.runtime.busy.borrow_mut().push(1);
    world.advance(MINUTE);
    assert!(matches!(show(), Err(JobError::NotFound(_))));

    world.0.runtime.busy.borrow_mut().clear();
    world.advance(60 * MINUTE);
    assert_ne!(show().unwrap().id, first.id);
    assert_eq!(world.0.free_ports(), free_ports);
}

#[test]
fn joining_by_id_never_creates_a_job() {
    let world = World::new(|_| {});
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
    let standing = world.0.add_standing(&Default::default(), ((), address)).unwrap();
    let target = Target { caller: &Caller::Operator, name: "1", id: Some(&standing.id) };
    let (joined, is_new) = world.0.create(target, &JobRequest::default()).unwrap();
    assert_eq!((joined.id, is_new), (standing.id, false));
}

#[test]
fn a_standing_jobs_port_is_not_shadowed_by_a_name() {
    let world = World::new(|_| {});
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 18700));
    let standing = world.0.add_standing(&Default::default(), ((), address)).unwrap();
    let leased = world.create_as("a", "18700", json!({})).unwrap();
    let found = |who, name| world.as_(who, name, |target| world.0.show(target)).map(|it| it.id);
    assert_eq!((found("operator", "18700"), found("a", "18700")), (Ok(standing.id), Ok(leased.id)));
    assert!(matches!(found("operator", "018700"), Err(JobError::NotFound(_))));

    let refusal = world.create_as("operator", "18700", json!({})).unwrap_err();
    assert!(matches!(&refusal, JobError::Conflict(it) if it.contains("standing")), "{refusal}");
    assert!(world.create_as("operator", "18701", json!({})).is_ok());
}

#[test]
fn joining_by_id_cannot_take_a_rank_twice() {
    let world = World::new(|_| {});
    let id = world.create(held_as("first", 0)).unwrap().id;
    let twin = JobRequest::parse(held_as("twin", 0).as_object().unwrap().clone()).unwrap();
    let joined = world.as_("a", "job", |it| world.0.create(Target { id: Some(&id), ..it }, &twin));
    assert!(matches!(joined, Err(JobError::RankTaken(_))));
}

#[test]
fn the_table_of_holds_shrinks_as_they_go() {
    let world = World::new(|_| {});
    world.create(json!({ "hold": { "id": "stays", "ttl_seconds": 3600 } })).unwrap();
    let slots = || world.0.table.lock().live.values().next().unwrap().holds.live.capacity();
    let ids: Vec<_> = (0..1000).map(|number| number.to_string()).collect();
    for are_dropped in [true, false] {
        ids.iter().for_each(|id| drop(world.create(json!({ "hold": { "id": id } })).unwrap()));
        match are_dropped {
            true => ids.iter().for_each(|id| drop(world.release(id))),
            false => world.advance(2 * MINUTE),
        }
        assert!(slots() < 16, "{}", slots());
    }
}
