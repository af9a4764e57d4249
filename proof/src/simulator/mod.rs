//! Several jobs on several reactors, with every choice drawn from one seed: who speaks, how many
//! bytes cross, which reactor runs and for how long, when a wake-up is read, and who dies.

mod launch;
mod model;
mod script;
mod speech;
mod stage;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;

use crate::server::{Place, Server, TENANTS, assert_nothing_is_charged};
use launch::Launch;
pub use stage::Journal;
use stage::Stage;

const MOVES: usize = 3000;
const REACTORS_MAX: usize = 4;
/// Two share a tenant, and two a name.
const PLACES: [Place; 3] = [(TENANTS[0], "x"), (TENANTS[0], "y"), (TENANTS[1], "x")];
/// No lull takes this many rounds to come, unless something spins.
const ROUNDS_MAX: usize = 10_000;

/// Returns what happened, as an error if that ended in a panic.
pub fn simulate(seed: u64) -> Result<Journal, Journal> {
    let mut rng = Rng::with_seed(seed);
    let server = Server::new(rng.usize(2..=REACTORS_MAX));
    let mut stage = Stage { server, rng, journal: Journal::default() };
    match catch_unwind(AssertUnwindSafe(|| run(&mut stage))) {
        Ok(()) => Ok(stage.journal),
        Err(_) => Err(stage.journal),
    }
}

fn run(stage: &mut Stage) {
    let mut serials = 1..;
    let mut launches = PLACES.map(|place| Launch::begin(place, serials.next().unwrap(), stage));
    for _ in 0..MOVES {
        let launch = &mut launches[stage.rng.usize(..PLACES.len())];
        let reactor = stage.rng.usize(..stage.server.reactors());
        match stage.rng.u16(..1000) {
            0..250 => launch.speak(stage),
            250..500 => _ = launch.carry(stage, Rng::bool),
            500..780 => _ = stage.server.serve(reactor, stage.rng.usize(1..12)),
            780..870 => _ = stage.server.read_mail(reactor),
            870..930 => launch.add_rank(stage),
            930..960 => launch.kill_rank(stage),
            960..970 => launch.add_relay(stage),
            970..973 => launch.cut_link(stage),
            973 => {
                stage
                    .journal
                    .note("a job is ended and begun again", format_args!("{:?}", launch.place));
                stage.server.end(launch.place);
                *launch = Launch::begin(launch.place, serials.next().unwrap(), stage);
            }
            974 => {
                let reactors = stage.rng.usize(1..=REACTORS_MAX);
                stage.journal.note("an upgrade", format_args!("to {reactors} reactors"));
                stage.server.upgrade(reactors);
            }
            _ => lull(&mut launches, stage),
        }
    }

    launches.iter_mut().for_each(|launch| launch.leave(stage));
    lull(&mut launches, stage);
    for launch in &mut launches {
        while launch.has_relays() {
            launch.cut_link(stage);
        }
    }
    lull(&mut launches, stage);
    PLACES.into_iter().for_each(|place| stage.server.end(place));
    assert_nothing_is_charged(&stage.server.account());
}

/// Lets everything that is under way finish, and then audits each job.
fn lull(launches: &mut [Launch], stage: &mut Stage) {
    let mut round = || {
        let mut has_moved = false;
        for launch in &mut *launches {
            has_moved |= launch.carry(stage, |_| true);
        }
        for reactor in 0..stage.server.reactors() {
            has_moved |= stage.server.read_mail(reactor);
            has_moved |= stage.server.serve(reactor, stage.rng.usize(1..50));
        }
        // Time passes only now. A first request that stalled half sent may fairly be misjudged.
        has_moved || stage.server.advance(Duration::from_secs(1))
    };
    assert!((0..ROUNDS_MAX).any(|_| !round()), "the server never becomes idle");
    stage.journal.note("a lull", format_args!("each job is audited"));
    launches.iter_mut().for_each(|launch| launch.audit(&stage.server));
}
