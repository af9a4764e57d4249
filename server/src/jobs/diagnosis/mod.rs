//! "Why is my job stuck?" `docs/guide/why.md` describes the answer.
//!
//! It runs on the asker's thread and locks a few keys at a time, so the reactors go on serving.

mod conflicts;
mod family;
mod gathering;
mod groups;
mod headline;
mod lines;
mod places;
mod ranges;
mod ranks;
mod relays;
mod rounds;
#[cfg(test)]
mod tests;
mod waiting;
mod waits;
mod workers;

use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use muster_api::Timestamp;
use serde::{Serialize, Serializer};

use conflicts::WorldSize;
use family::show_key;
pub use gathering::Gathering;
use lines::Line;
pub use lines::{ago, counted};
pub use places::Placement;
use places::{Placed, Placements};
pub use ranges::Ranges;
use ranks::Missing;
pub use relays::{RankStatus, RelayedRanks};
use rounds::Round;
use waiting::Waiting;
pub use waits::longest_wait;
use waits::{Awaited, Barrier, Survey};
use workers::WorkerError;

use super::incidents::Incident;
use super::launchers::Exited;
use super::{Disconnect, Job};

/// Entries in each list. Incidents have a bound of their own.
const LISTED_MAX: usize = 16;
/// Awaited keys whose families are looked into. Each costs a comparison with every key.
const LEADS_MAX: usize = 3;
/// Ranges of ranks in each finding. Its count covers them all.
const RANGES_MAX: usize = 256;

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub taken_at: Timestamp,
    pub stuck: bool,
    pub headline: String,
    pub lines: Vec<Line>,
    pub waiting: Vec<Waiting>,
    pub rounds: Vec<Round>,
    pub world_sizes: Vec<WorldSize>,
    pub duplicates: Option<Placed>,
    pub awaited: Vec<Awaited>,
    pub missing: Vec<Missing>,
    pub relayed_ranks: Vec<RelayedRanks>,
    pub exits: Vec<Exited>,
    pub barriers: Vec<Barrier>,
    pub gatherings: Vec<Gathering>,
    pub given_up: Vec<GivenUp>,
    pub disconnected: Vec<Disconnected>,
    pub refused: Vec<Refused>,
    pub worker_errors: Vec<WorkerError>,
}

/// What protocols add to a diagnosis.
#[derive(Default)]
pub struct Findings {
    /// Whole sentences.
    pub facts: Vec<String>,
    pub relays: usize,
    pub relayed_ranks: Vec<RelayedRanks>,
    pub placements: Placements,
    /// Whether any rank has come to the job by another way than its own node's relay.
    pub has_unnamed_ranks: bool,
}

/// How often something happened, and when, counting back from [`Diagnosis::taken_at`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Occurrences {
    pub count: u64,
    #[serde(serialize_with = "seconds")]
    pub first_seconds_ago: Duration,
    #[serde(serialize_with = "seconds")]
    pub last_seconds_ago: Duration,
}

#[derive(Clone, Debug, Serialize)]
pub struct GivenUp {
    pub key: String,
    pub timed_out: bool,
    #[serde(serialize_with = "seconds")]
    pub waited_seconds: Duration,
    #[serde(flatten)]
    pub when: Occurrences,
}

#[derive(Clone, Debug, Serialize)]
pub struct Disconnected {
    pub host: IpAddr,
    pub how: Disconnect,
    #[serde(flatten)]
    pub when: Occurrences,
}

#[derive(Clone, Debug, Serialize)]
pub struct Refused {
    pub host: IpAddr,
    pub reason: &'static str,
    pub cause: String,
    #[serde(flatten)]
    pub when: Occurrences,
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_millis() as f64 / 1000.0)
}

fn keep<T>(list: &mut Vec<T>, count: usize) {
    list.truncate(count);
    list.shrink_to_fit();
}

impl Occurrences {
    fn of<S, D>(incident: &Incident<S, D>, now: Instant) -> Self {
        let (first_seconds_ago, last_seconds_ago) = (now - incident.first, now - incident.last);
        Self { count: incident.count, first_seconds_ago, last_seconds_ago }
    }
}

impl Diagnosis {
    /// For a job of which nothing is left but one fact.
    pub fn only(fact: String, wall_clock: SystemTime) -> Self {
        Self {
            taken_at: Timestamp(wall_clock),
            stuck: false,
            headline: fact.clone(),
            lines: vec![Line { basis: lines::Basis::Known, text: fact }],
            waiting: Vec::new(),
            rounds: Vec::new(),
            world_sizes: Vec::new(),
            duplicates: None,
            awaited: Vec::new(),
            missing: Vec::new(),
            relayed_ranks: Vec::new(),
            exits: Vec::new(),
            barriers: Vec::new(),
            gatherings: Vec::new(),
            given_up: Vec::new(),
            disconnected: Vec::new(),
            refused: Vec::new(),
            worker_errors: Vec::new(),
        }
    }

    pub fn of(job: &Job, stuck_after: Duration, now: Instant, wall_clock: SystemTime) -> Self {
        let store = job.store();
        let survey = Survey::of(&store);
        let mut incidents = job.incidents().clone();
        // A wait that timed out is of no interest once its key has come.
        incidents
            .given_up
            .incidents
            .retain(|it| it.detail.is_barrier || !store.contains(&it.subject));

        let awaited = survey.awaited(now);
        let given_up_keys = incidents.given_up.incidents.iter().map(|it| &it.subject);
        let wanted: Vec<_> =
            survey.awaited.iter().map(|it| &it.0).chain(given_up_keys.clone()).collect();
        let leads: Vec<_> = match &awaited[..] {
            [] => given_up_keys.take(LEADS_MAX).collect(),
            groups => groups.iter().take(LEADS_MAX).map(|group| &group.example).collect(),
        };
        let facts = ranks::Job { store: &store, ranks: job.ranks(), connections: job.clients() };
        let mut missing = ranks::missing(&facts, &leads, &wanted);

        let mut gatherings = job.gatherings(now);
        gatherings.sort_by(|a, b| (b.longest_seconds, &a.what).cmp(&(a.longest_seconds, &b.what)));

        let suspects = missing.iter().find(|it| it.group.is_none()).map(|it| &it.ranks);
        let mut findings = Findings::default();
        job.states.iter().for_each(|state| state.diagnose(job, suspects, now, &mut findings));
        let mut relayed_ranks = std::mem::take(&mut findings.relayed_ranks);
        relayed_ranks
            .retain(|it| it.state != RankStatus::NotConnected || !findings.has_unnamed_ranks);

        let stalled = Vec::from_iter(job.stalls().nodes.values().cloned());
        let waiting = waiting::all(job, &store, &survey, &stalled, now);
        let world_sizes = match waiting.is_empty() {
            true => Vec::new(),
            false => conflicts::world_sizes(&store, job.ranks(), &findings.placements),
        };
        if !world_sizes.is_empty() {
            // The ranks that their keys suggest may not exist.
            missing.clear();
            relayed_ranks.retain(|it| it.state != RankStatus::Connected);
        }

        let exits = job.launchers().exits().to_vec();
        let mut diagnosis = Self {
            taken_at: Timestamp(wall_clock),
            stuck: longest_wait(job, now).is_some_and(|longest| longest >= stuck_after),
            headline: String::new(),
            lines: Vec::new(),
            waiting,
            rounds: rounds::incomplete(&stalled, now),
            world_sizes,
            duplicates: conflicts::duplicates(job, &findings.placements),
            relayed_ranks,
            missing,
            exits,
            barriers: survey.barriers(&store, now),
            gatherings,
            given_up: (incidents.given_up.incidents.iter())
                .map(|it| GivenUp {
                    key: show_key(&it.subject),
                    timed_out: it.detail.timed_out,
                    waited_seconds: it.detail.waited,
                    when: Occurrences::of(it, now),
                })
                .collect(),
            disconnected: (incidents.disconnects.incidents.iter())
                .map(|it| Disconnected {
                    host: it.subject.0,
                    how: it.subject.1,
                    when: Occurrences::of(it, now),
                })
                .collect(),
            refused: (incidents.refusals().incidents.iter())
                .map(|it| Refused {
                    host: it.subject.0,
                    reason: it.subject.1.label(),
                    cause: it.detail.clone(),
                    when: Occurrences::of(it, now),
                })
                .collect(),
            worker_errors: workers::errors(&incidents, now),
            awaited,
        };
        diagnosis.headline = headline::write(&diagnosis, job, &findings);
        diagnosis.lines = lines::write(&diagnosis, job, findings, &incidents, now);
        diagnosis.shorten();
        diagnosis
    }

    /// The lines have counted everything, and the history keeps only what is left here.
    fn shorten(&mut self) {
        keep(&mut self.awaited, LISTED_MAX);
        keep(&mut self.barriers, LISTED_MAX);
        self.relayed_ranks = relays::by_state(&self.relayed_ranks)
            .flat_map(|alike| alike.iter().take(LISTED_MAX).cloned())
            .collect();
        self.relayed_ranks.iter_mut().for_each(|it| keep(&mut it.ranks.0, RANGES_MAX));
        keep(&mut self.worker_errors, LISTED_MAX);
        keep(&mut self.gatherings, LISTED_MAX);
        self.gatherings.iter_mut().for_each(|it| keep(&mut it.missing.0, RANGES_MAX));
        self.awaited.iter_mut().for_each(|awaited| awaited.example = Default::default());
        self.waiting.iter_mut().for_each(|waiting| waiting.whole_key = Default::default());
        self.missing.iter_mut().for_each(|missing| keep(&mut missing.ranks.0, RANGES_MAX));
    }
}
