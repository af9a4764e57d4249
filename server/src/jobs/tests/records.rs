//! What jobs record of their hosts, and how long that is kept.

use muster_api::{Selection, Timeline};

use super::*;

/// The launchers of the job that was made last, one on each host.
struct Launch<'a> {
    world: &'a World,
    job: Arc<Job>,
}

impl World {
    fn begin(&self, who: &str, name: &str) -> Launch<'_> {
        self.create_as(who, name, json!({ "launch": {} })).unwrap();
        Launch { world: self, job: self.job() }
    }

    fn timeline(&self, name: &str) -> (Summary, Timeline) {
        self.as_("a", name, |target| self.0.timeline(target)).unwrap()
    }

    /// Each host, and in how many launches it was late, lost and failed.
    fn hosts(&self, who: &str) -> Vec<(String, [u64; 3])> {
        let faults = self.as_(who, "", |target| self.0.host_faults(target.caller));
        rank_hosts(&faults).into_iter().map(|it| (it.host, [it.late, it.lost, it.failed])).collect()
    }

    fn history(&self) -> usize {
        let all = Selection { limit: Some(usize::MAX), ..Selection::default() };
        self.0.list(&Caller::Operator, &all, true).len()
    }
}

impl Launch<'_> {
    fn arrive(&self, hosts: impl IntoIterator<Item = usize>) -> &Self {
        let (job, now) = (&self.job, self.world.0.runtime.now());
        for host in hosts {
            let (name, mut launchers) = (format!("node{host}"), job.launchers());
            launchers
                .link(host, Address::NOWHERE, name.as_bytes(), &job.tenant, &job.account)
                .unwrap();
            let claim = Claim { rank: Some(host as u32), ..Claim::default() };
            launchers.grant(host, 0, claim, &job.account).unwrap();
            job.attendance.note_launcher(&name, now);
        }
        self
    }

    fn after(&self, time: Duration) -> &Self {
        self.world.advance(time);
        self
    }

    fn exit(&self, exits: &[(usize, Option<i32>)]) {
        for &(host, status) in exits {
            let exit = Exit { status, may_have_connected: true };
            self.job.launchers().release(host, 0, exit, true, self.world.0.runtime.now());
        }
        self.world.advance(SECOND);
    }
}

#[test]
fn a_timeline_of_many_hosts_is_short_and_stays_with_the_ended_job() {
    let world = World::new(|_| {});
    let launch = world.begin("a", "job");
    (0..1000).for_each(|host| _ = launch.arrive([host]).after(SECOND / 1000));
    launch.after(70 * SECOND).arrive([1000]);

    let (_, timeline) = world.timeline("job");
    assert_eq!((timeline.hosts, timeline.last_arrival_seconds), (1001, Some(71.0)));
    let slowest = Vec::from_iter(timeline.slowest.iter().map(|it| (&*it.host, it.late_seconds)));
    assert_eq!(slowest, [("node1000", 70.5)]);
    let curve = Vec::from_iter(timeline.curve.iter().map(|it| (it.seconds, it.hosts)));
    assert!(curve.len() <= 66 && curve.ends_with(&[(0.999, 1000), (71.0, 1001)]), "{curve:?}");

    world.end("a", "job").unwrap();
    assert_eq!(world.timeline("job").1, timeline);
}

#[test]
fn only_the_host_that_failed_first_is_blamed_and_not_for_a_job_that_was_stopped() {
    let (lost, failed) = (Some([0, 1, 0]), Some([0, 0, 1]));
    for (exits, outcome, blame) in [
        ([Some(0), Some(0)], Some("succeeded"), None),
        ([Some(3), Some(1)], Some("failed"), failed),
        ([None, Some(1)], Some("failed"), lost),
        ([Some(-15), Some(-15)], Some("failed"), None),
        ([None, Some(0)], None, None),
        // As from `store()`, which cannot know how its process ends.
        ([None, None], None, None),
    ] {
        let world = World::new(|_| {});
        world.begin("a", "job").arrive(0..2).exit(&[(1, exits[0]), (0, exits[1])]);
        let (job, _) = world.timeline("job");
        assert_eq!(
            (job.end_reason.as_deref(), job.outcome.as_deref()),
            (Some("finished"), outcome)
        );
        assert_eq!(world.hosts("a"), Vec::from_iter(blame.map(|it| ("node1".into(), it))));
    }
}

#[test]
fn a_host_whose_link_broke_is_blamed_in_place_of_those_that_gave_up_on_it() {
    let world = World::new(|_| {});
    let launch = world.begin("a", "job");
    launch.arrive(0..3).job.launchers().set_broken(2, true);
    launch.exit(&[(0, Some(1)), (1, Some(1))]);
    assert_eq!(world.hosts("a"), [("node2".into(), [0, 1, 0])]);
}

#[test]
fn torchruns_rounds_count_with_their_agents_and_a_tenant_sees_only_its_own() {
    let world = World::new(|_| {});
    let late = |who, name: &str, host| {
        world.begin(who, name).arrive([0]).after(MINUTE).arrive([host]).job.id_text()
    };
    let agents = late("a", "train", 1);
    late("a", &format!("train.{}.round-0", &agents[..8]), 1);
    late("b", "first", 2);
    late("b", "second", 2);
    let (once, twice) = (("node1".to_owned(), [1, 0, 0]), ("node2".to_owned(), [2, 0, 0]));
    assert_eq!(world.hosts("operator"), [twice.clone(), once.clone()]);
    assert_eq!((world.hosts("a"), world.hosts("b")), (vec![once], vec![twice]));
}

#[test]
fn a_round_knows_better_than_its_agents_which_host_failed() {
    let world = World::new(|_| {});
    let agents = world.begin("a", "train");
    let round = world.begin("a", &format!("train.{}.round-0", &agents.job.id_text()[..8]));
    agents.arrive(0..2);
    round.arrive(0..2).exit(&[(1, Some(1)), (0, Some(1))]);
    agents.exit(&[(0, Some(1)), (1, Some(1))]);
    assert_eq!(world.hosts("a"), [("node1".into(), [0, 0, 1])]);
}

#[test]
fn a_busy_tenants_history_lasts_a_day_within_its_bound() {
    let world = World::new(|settings| settings.history_max = 400);
    let churn = |names: std::ops::Range<u32>| {
        for name in names.map(|name| name.to_string()) {
            world.create_as("a", &name, json!({})).and_then(|_| world.end("a", &name)).unwrap();
        }
    };
    churn(0..300);
    world.advance(Duration::from_hours(23));
    assert_eq!((world.history(), &*world.timeline("0").0.state), (300, "ended"));
    churn(300..450);
    assert_eq!(world.history(), 400);
    world.advance(Duration::from_hours(2));
    assert_eq!(world.history(), 256);
}

#[test]
fn the_first_owner_stays_and_is_only_text() {
    let world = World::new(|_| {});
    world.create(json!({ "user": "a\u{1b}[2J" })).unwrap();
    let job = world.create(json!({ "user": "other", "scheduler_id": "7".repeat(999) })).unwrap();
    assert_eq!((job.user.as_deref(), job.scheduler_id), (Some("a\\x1b[2J"), Some("7".repeat(253))));
    assert!(matches!(world.create(json!({ "user": 7 })), Err(JobError::Invalid(_))));
}
