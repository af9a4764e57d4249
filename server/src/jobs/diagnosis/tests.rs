use std::net::Ipv4Addr;

use super::lines::Basis;
use super::*;
use crate::accounts::{Account, Charge, OverQuota, Resource, Scope};
use crate::jobs::{JobSpec, Refusal, Tenant};
use crate::settings::JobOptions;
use crate::store::{Address, Arrival, Filing, Wait};

const NOWHERE: Address = Address { reactor: 0, connection: 0, tag: 0 };

struct Scene {
    job: Job,
    began: Instant,
    held: Vec<(Charge, Option<Wait>)>,
}

impl Scene {
    fn new(ranks: Option<u32>) -> Self {
        let options = JobOptions { ranks, ..JobOptions::default() };
        let address = (Ipv4Addr::LOCALHOST, 1).into();
        let spec = JobSpec {
            id: 1,
            name: "job".into(),
            launch_id: None,
            address,
            options,
            is_closed: false,
            home: 0,
            reactors: 1,
        };
        let (tenant, began) = (Tenant::new("team", &Account::server()), Instant::now());
        let job =
            Job::new(spec, tenant.clone(), tenant.account.child(Scope::Job), Vec::new(), began);
        Self { job, began, held: Vec::new() }
    }

    fn connect(&mut self, wait: Option<Wait>) {
        self.job.clients_arrived(1);
        self.held.push((self.job.admit(Ipv4Addr::LOCALHOST.into()).unwrap(), wait));
    }

    /// A rank that sets one key and then waits for another.
    fn rank(&mut self, sets: impl AsRef<[u8]>, awaits: impl AsRef<[u8]>) {
        let store = self.job.store();
        store.set(sets.as_ref(), b"secret").unwrap().wake(&mut Vec::new());
        let mut filing = Filing::new(NOWHERE, self.began, 1);
        store.file(&mut filing, awaits.as_ref()).unwrap();
        self.connect(filing.finish());
    }

    fn after(&self, seconds: u64) -> Diagnosis {
        let now = self.began + Duration::from_secs(seconds);
        Diagnosis::of(&self.job, Duration::from_secs(60), now, SystemTime::UNIX_EPOCH)
    }

    fn lines(&self, basis: Basis) -> Vec<String> {
        self.after(75).lines.into_iter().filter(|it| it.basis == basis).map(|it| it.text).collect()
    }
}

#[test]
fn the_rank_that_never_started_is_named_as_an_inference() {
    let mut scene = Scene::new(Some(4));
    for rank in [0, 1, 3] {
        scene.rank(format!("/default_pg/0//cpu//0/{rank}"), "/default_pg/0//cpu//0/2");
    }
    assert_eq!(
        scene.lines(Basis::Known),
        [
            "3 connections, for 4 ranks; 3 waiting.",
            "/default_pg/0//cpu//0/2 is awaited by 3, for 1m 15s."
        ]
    );
    assert_eq!(
        scene.lines(Basis::Inferred),
        ["Rank 2 is missing: 3 others wrote /default_pg/0//cpu//0/<n>."]
    );
    assert_eq!(
        scene.after(75).headline,
        "Rank 2 has not joined the default process group; 3 clients have waited 1m 15s for \
         /default_pg/0//cpu//0/2."
    );
    assert_eq!((scene.after(59).stuck, scene.after(60).stuck), (false, true));
    assert!(!serde_json::to_string(&scene.after(1)).unwrap().contains("secret"));
}

#[test]
fn ranks_above_all_that_were_seen_need_the_jobs_size() {
    for (ranks, missing) in [(None, "2"), (Some(8), "2-7")] {
        let mut scene = Scene::new(ranks);
        (0..2).for_each(|rank| scene.rank(format!("/addr/{rank}"), "/addr/2"));
        assert_eq!(scene.after(1).missing[0].ranks.to_string(), missing);
    }
}

#[test]
fn with_everyone_connected_the_keys_may_be_a_subgroups() {
    let mut scene = Scene::new(Some(4));
    scene.rank("/group/1/0", "/group/1/1");
    (0..3).for_each(|_| scene.connect(None));
    let missing = &scene.after(1).missing[0];
    assert_eq!(
        (missing.ranks.to_string(), missing.perhaps.to_string()),
        ("1".into(), "2-3".into())
    );
}

#[test]
fn a_subgroups_members_are_not_called_ranks() {
    let mut scene = Scene::new(Some(4));
    scene.rank("/default_pg/7//cpu//0/0", "/default_pg/7//cpu//0/1");
    let diagnosis = scene.after(75);
    assert_eq!(
        diagnosis.headline,
        "Member 1 of process group 7 has not joined it; 1 client has waited 1m 15s."
    );
    assert!(diagnosis.lines.iter().all(|line| !line.text.contains("Rank")));
}

#[test]
fn numbers_that_are_not_ranks_blame_nobody() {
    for family in ["/default_pg/0//cuda//", "/muster/inits/4/begun/"] {
        let mut scene = Scene::new(Some(4));
        scene.rank(format!("{family}0"), format!("{family}1"));
        assert!(scene.after(1).missing.is_empty());
    }
}

#[test]
fn a_programs_own_keys_put_no_rank_in_the_headline() {
    let mut scene = Scene::new(Some(2));
    scene.rank("/shard/0", "/shard/1");
    assert_eq!(scene.after(75).headline, "1 client has waited 1m 15s for /shard/1.");
    scene.job.mark_ended();
    assert!(scene.after(75).headline.starts_with("As the job ended: 1 client has waited"));
}

#[test]
fn the_rank_need_not_be_a_keys_last_number() {
    let mut scene = Scene::new(Some(3));
    [0, 2].into_iter().for_each(|rank| scene.rank(format!("/rank{rank}/eth0"), "/rank1/eth0"));
    assert_eq!(scene.lines(Basis::Inferred), ["Rank 1 is missing: 2 others wrote /rank<n>/eth0."]);
}

#[test]
fn a_numbered_key_with_no_siblings_blames_no_rank() {
    let mut scene = Scene::new(Some(64));
    scene.rank("/other", "/default_pg/0//cuda//0");
    assert!(scene.lines(Basis::Inferred).is_empty());
}

#[test]
fn it_stays_short_for_a_large_job_with_many_gaps() {
    let mut scene = Scene::new(Some(16_384));
    for rank in (0..16_384).step_by(2) {
        scene.rank(format!("/addr/{rank}"), format!("/addr/{}", rank + 1));
        let host = Ipv4Addr::from_bits(rank).into();
        scene.job.incidents().disconnects.record((host, Disconnect::Closed), (), scene.began);
    }
    let diagnosis = scene.after(75);
    assert_eq!((diagnosis.awaited[0].keys, diagnosis.missing[0].count), (8192, 8192));
    assert_eq!(diagnosis.lines.last().unwrap().text, "8189 other connections ended too.");
    assert!(diagnosis.lines.len() <= 8 && diagnosis.lines.iter().all(|it| it.text.len() < 160));
    assert!(serde_json::to_string(&diagnosis).unwrap().len() < 16 << 10);
}

#[test]
fn barriers_say_how_full_they_are() {
    let mut scene = Scene::new(None);
    let store = scene.job.store();
    let Ok(Arrival::Parked(wait)) = store.arrive(b"/start", 4, NOWHERE, scene.began) else {
        panic!("the first of four parks");
    };
    scene.connect(Some(wait));
    store.add(b"/exit/num_members", 7).unwrap().1.wake(&mut Vec::new());
    scene.rank("/other", "/exit/last_member");
    assert!(
        scene
            .lines(Basis::Known)
            .contains(&"Barrier /start has 1 of 4; 1 waiting, for 1m 15s.".into())
    );
    assert_eq!(
        scene.lines(Basis::Inferred),
        ["/exit/num_members counts a barrier, and has 7; 1 waiting, for 1m 15s."]
    );
}

#[test]
fn waits_that_timed_out_still_name_the_rank() {
    let mut scene = Scene::new(Some(2));
    scene.rank("/addr/0", "/addr/0");
    let given_up = crate::jobs::GivenUp {
        waited: Duration::from_secs(30),
        timed_out: true,
        is_barrier: false,
    };
    for key in [b"/addr/0", b"/addr/1"] {
        scene.job.incidents().given_up.record(key[..].into(), given_up, scene.began);
    }
    assert_eq!(
        scene.lines(Basis::Known)[1],
        "1 wait on /addr/1 ended unanswered; the last timed out after 30s, 1m 15s ago."
    );
    assert_eq!(scene.after(1).missing[0].ranks.to_string(), "1");
}

#[test]
fn a_flood_of_junk_does_not_hide_a_quota() {
    let scene = Scene::new(None);
    let from = |host| (Ipv4Addr::from_bits(host), 1).into();
    (0..1000).for_each(|host| scene.job.note_refusal(from(host), &Refusal::Http, scene.began));
    let over = OverQuota { scope: Scope::Tenant, resource: Resource::Keys, limit: 10 };
    scene.job.note_refusal(from(5000), &over.into(), scene.began);
    let lines = scene.lines(Basis::Known);
    assert!(
        lines.iter().any(|line| line.contains("quota is used up (keys_max = 10)")),
        "{lines:?}"
    );
    assert!(lines.len() <= 4);
}

#[test]
fn keys_stay_text_and_short() {
    let mut scene = Scene::new(None);
    scene.rank("/a", b"\x1b[2J\n\xff\xe2\x80\xae");
    scene.rank("/a", [b'x'; 60_000]);
    for line in scene.lines(Basis::Known) {
        assert!(line.len() < 200 && line.bytes().all(|it| (b' '..=b'~').contains(&it)), "{line}");
    }
}
