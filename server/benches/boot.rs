//! How a relayed boot scales over threads, through the dialect, the store and the journal's file,
//! with no sockets: `cargo bench -p musterd --bench boot`.
//!
//! Each thread serves its share of one job's links, as a reactor would. The batches are made ahead.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use muster_wire::Limits;
use muster_wire::pytorch::Encoder;
use muster_wire::relay::{Control, Hello, Record, VERSION};
use musterd::accounts::Resource;
use musterd::dialect::{Budget, Context, Effects, Outbox, Privacy, Session, Step};
use musterd::jobs::{Caller, Job, JobRequest, Registry, Target};
use musterd::journal::Folder;
use musterd::reactor::simulation::{Network, SimulatedReactors};
use musterd::store::Address;
use musterd::{Allocator, Settings};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

const NODES: u32 = 4096;
const RANKS_A_NODE: u32 = 64;
const RUNS: usize = 9;
/// About as many as a reactor serves in one turn.
const LINKS_PER_FLUSH: usize = 16;

/// What one node sends, batch by batch. The first opens its link.
fn batches(node: u32) -> Vec<Vec<u8>> {
    let ranks = node * RANKS_A_NODE..(node + 1) * RANKS_A_NODE;
    let address = |rank: u32| format!("/default_pg/address/{}", rank % (NODES * RANKS_A_NODE));
    let request = Encoder::default;
    let each = |write: &dyn Fn(u32, &mut Vec<u8>)| {
        let mut records = Vec::new();
        ranks.clone().for_each(|rank| write(rank, &mut records));
        records
    };
    let wait = |id, clients, key: &str, out: &mut Vec<u8>| {
        Record::encode_park(id, clients, out);
        out.extend(request().wait(&[key]).bytes());
    };
    let add = |key: &str| each(&|_, out| out.extend(request().add(key, 1).bytes()));

    let (mut opening, mut arrival) = (Vec::new(), Vec::new());
    let host = format!("node{node}");
    Hello { version: VERSION, credential: b"", host: host.as_bytes() }.encode(&mut opening);
    Control::Open { session: node.into() }.encode(&mut opening);
    let joins = each(&|rank, out| Control::Join { rank: Some(rank) }.encode(out));
    let mut sets = each(&|rank, out| out.extend(request().set(address(rank), [7; 128]).bytes()));
    wait(0, RANKS_A_NODE, "init/", &mut sets);
    wait(0, RANKS_A_NODE, "all_arrived", &mut arrival);
    // Each with the frames that answer it, besides its ACK.
    let steps = [
        ([joins, add("init/")].concat(), RANKS_A_NODE),
        (sets, 1),
        (request().get("init/").bytes().to_vec(), 1),
        (each(&|rank, out| wait(rank, 1, &address(rank + 1), out)), RANKS_A_NODE),
        (each(&|rank, out| out.extend(request().get(address(rank + 1)).bytes())), RANKS_A_NODE),
        (add("arrived"), RANKS_A_NODE),
        (arrival, 0),
    ];
    let mut frames = 0;
    let batches = steps.into_iter().map(|(records, answers)| {
        let mut batch = Vec::new();
        Control::Seen { frames }.encode(&mut batch);
        batch.extend(records);
        Control::End.encode(&mut batch);
        frames += u64::from(answers) + 1;
        batch
    });
    [opening].into_iter().chain(batches).collect()
}

/// One run of one link, in the journal's turn.
fn serve(
    job: &Job,
    address: Address,
    session: &mut Session,
    mut input: &[u8],
    outbox: &mut Outbox,
) {
    let (limits, mut effects) = (Limits::default(), Effects::default());
    let mut cx = Context {
        job,
        limits: &limits,
        now: Instant::now(),
        address,
        peer: job.spec.address,
        privacy: Privacy::Plaintext,
        outbox,
        budget: &mut Budget::new(usize::MAX),
        effects: &mut effects,
    };
    let (who, can_share) = ((address.reactor, address.connection), session.can_share_turn());
    let mut run = || {
        let last = loop {
            match session.step(input, &mut cx).expect("nothing is refused") {
                Step::Served { bytes, .. } => input = &input[bytes..],
                Step::Paused => {}
                last => break last,
            }
        };
        session.end_run(&cx);
        last
    };
    if can_share {
        let turn = std::iter::repeat_with(|| job.journal.share_turn()).flatten().next().unwrap();
        assert_eq!(job.account.defer_during(run), Step::Idle);
        turn.commit(Some(who));
    } else {
        let turn = std::iter::repeat_with(|| job.journal.take_turn(Some(who))).flatten().next();
        assert_eq!(job.account.defer_during(&mut run), Step::Idle);
        turn.unwrap().commit();
    }
    cx.outbox.clear();
}

/// From when all links are open until every rank is at the barrier, with a thread for each of `jobs`.
fn boot(jobs: &[&Arc<Job>], nodes: &[Vec<Vec<u8>>]) -> Duration {
    let (in_step, is_one_job) =
        (Barrier::new(jobs.len()), Arc::ptr_eq(jobs[0], jobs[jobs.len() - 1]));
    let work = |thread: usize| {
        let share = nodes.len() / jobs.len();
        // A job of its own has the first nodes, and one more for the last rank's neighbour.
        let first = if is_one_job { thread * share } else { 0 };
        let (job, mut outbox) = (jobs[thread], Outbox::default());
        if !is_one_job {
            let beyond = format!("/default_pg/address/{}", share as u32 * RANKS_A_NODE);
            _ = job.store().set(beyond.as_bytes(), &[7; 128]);
        }
        let mut sessions = Vec::from_iter((0..share).map(|_| Session::default()));
        let mut began = Instant::now();
        for (batch, _) in nodes[0].iter().enumerate() {
            for (link, session) in sessions.iter_mut().enumerate() {
                let address = Address { reactor: thread as u32, connection: link as u64, tag: 0 };
                serve(job, address, session, &nodes[first + link][batch], &mut outbox);
                if (link + 1) % LINKS_PER_FLUSH == 0 {
                    _ = job.journal.try_flush();
                }
            }
            _ = job.journal.flush();
            in_step.wait();
            began = if batch == 0 { Instant::now() } else { began };
        }
        let (elapsed, links) = (began.elapsed(), if is_one_job { nodes.len() } else { share });
        assert_eq!(job.account.used(Resource::Waits), links as u64 * u64::from(RANKS_A_NODE));
        elapsed
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..jobs.len()).map(|it| scope.spawn(move || work(it))));
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

/// `job_of_thread` gives each thread one of two new jobs.
fn time(job_of_thread: &[usize], nodes: &[Vec<Vec<u8>>]) -> f64 {
    let (folder, settings) =
        (tempfile::tempdir().unwrap(), Settings { reactors: 2, ..Settings::default() });
    let reactors = SimulatedReactors::new(Network::default(), 2, 0, Limits::default(), None);
    let registry = Registry::new(reactors, settings, 1000);
    registry.keep_journals_in(Folder(folder.path().into()));
    let request = serde_json::from_str(r#"{"launch": {"relayed": true}}"#).unwrap();
    let request = JobRequest::parse(request).unwrap();
    for name in ["first", "second"] {
        let target = Target { caller: &Caller::Operator, name, id: None };
        assert_eq!(registry.create(target, &request).unwrap().0.protection, "journal");
    }
    let jobs = registry.journaled();
    boot(&Vec::from_iter(job_of_thread.iter().map(|&it| &jobs[it])), nodes).as_secs_f64()
}

fn main() {
    let nodes = Vec::from_iter((0..NODES).map(batches));
    let runs = [(); RUNS].map(|()| [&[0][..], &[0, 0], &[0, 1]].map(|jobs| time(jobs, &nodes)));
    let show = |name: &str, figure: fn([f64; 3]) -> f64| {
        let mut figures = runs.map(figure);
        figures.sort_by(f64::total_cmp);
        println!("{name}: {:.2} ({:.2}-{:.2})", figures[RUNS / 2], figures[0], figures[RUNS - 1]);
    };
    show("µs for each rank, on one thread", |it| it[0] * 1e6 / f64::from(NODES * RANKS_A_NODE));
    show("two threads over one", |it| it[0] / it[1]);
    show("the same with a job each, which is the most that this host allows", |it| it[0] / it[2]);
}
