//! The one sentence that leads a diagnosis: the likeliest cause that is known, and who waits.
//!
//! It names no rank on the evidence of a program's own keys. The lines do, as an inference.

use muster_wire::relay::is_exit_barrier;

use super::groups::Group;
use super::lines::{ago, counted, fate, sentence, span};
use super::places::{Hosts, Placed, Placements};
use super::ranges::Ranges;
use super::relays::RankStatus;
use super::waiting::Waiting;
use super::{Diagnosis, Findings};
use crate::jobs::Job;
use crate::jobs::launchers::{Exited, RankClaim};

struct Evidence<'a> {
    diagnosis: &'a Diagnosis,
    job: &'a Job,
    placements: &'a Placements,
    has_unnamed_ranks: bool,
}

pub fn write(diagnosis: &Diagnosis, job: &Job, findings: &Findings) -> String {
    let Findings { placements, has_unnamed_ranks, .. } = findings;
    let it = Evidence { diagnosis, job, placements, has_unnamed_ranks: *has_unnamed_ranks };
    let wait = diagnosis.waiting.iter().find(|it| !it.may_be_working());
    let trouble = match (diagnosis.rounds.first(), wait) {
        (Some(round), _) => return format!("{}{round}.", it.tense("")),
        (_, Some(wait)) => Some(it.cause_of(wait)),
        _ => it.trouble_with_no_wait().or_else(|| findings.facts.first().map(first_sentence)),
    };
    let poll = diagnosis.waiting.first();
    let poll =
        poll.map(|it| format!("{it}, which is a hang only if the program cannot go on without it"));
    match trouble.or(poll) {
        Some(trouble) => sentence(it.tense(&trouble)),
        None => it.all_is_well(),
    }
}

fn first_sentence(fact: impl AsRef<str>) -> String {
    let fact = fact.as_ref();
    fact.split_once(". ").map_or(fact.trim_end_matches('.'), |(first, _)| first).into()
}

/// What the ranks gave as the world's size, if that is why they cannot meet.
pub fn disagreement(diagnosis: &Diagnosis, job: &Job) -> Option<String> {
    let given = diagnosis.world_sizes.iter().take(2);
    let given = Vec::from_iter(given.map(|it| format!("{} gave {}", it.given_by, it.size)));
    let has = job.ranks().map(|ranks| format!("the job has {}", counted(ranks, "rank")));
    let sizes = match &given[..] {
        [] => return None,
        [one] => format!("{one}, but {}", has?),
        several => several.join(", but "),
    };
    Some(format!("the world sizes disagree: {sizes}"))
}

pub fn duplication(diagnosis: &Diagnosis) -> Option<String> {
    let Placed { ranks, count, on } = diagnosis.duplicates.as_ref()?;
    let (noun, were) = if *count == 1 { ("rank", "was") } else { ("ranks", "were") };
    Some(format!("{noun} {} {were} started more than once,{on}", ranks.counting(*count)))
}

impl Evidence<'_> {
    fn tense(&self, text: &str) -> String {
        if self.job.has_ended() { format!("As the job ended: {text}") } else { text.into() }
    }

    fn cause_of(&self, wait: &Waiting) -> String {
        if let Some(sizes) = disagreement(self.diagnosis, self.job) {
            return sizes;
        }
        if is_exit_barrier(&wait.whole_key) {
            let (nodes, waited) = (counted(wait.clients, "node"), span(wait.longest_seconds));
            let cause = self.failure(true).map(|it| format!("{it}; ")).unwrap_or_default();
            return format!("{cause}{nodes} finished and waited {waited} so far for the rest");
        }
        let duplicates = duplication(self.diagnosis).filter(|_| !self.have_all_come());
        let cause = duplicates.or_else(|| self.failure(true));
        // Ranks that have left or have yet to come may be no members of the subgroup.
        if let (None, Some(Group::Sub(name))) = (&cause, Group::of(&wait.whole_key))
            && let Some(members) = self.missing_members(wait)
        {
            let (noun, have) =
                if members.count() == 1 { ("member", "has") } else { ("members", "have") };
            let who = wait.who_has_waited();
            return format!("{noun} {members} of process group {name} {have} not joined it; {who}");
        }
        // A rank that has written its share of a program's own keys may leave when it likes.
        let needs_all = wait.arrived.is_some() || Group::of(&wait.whole_key).is_some();
        let suspects = self.diagnosis.missing.first().filter(|_| !needs_all).map(|it| &it.ranks);
        let cause =
            cause.or_else(|| self.early_exit(suspects)).or_else(|| self.departure(suspects));
        let cause = cause.or_else(|| self.absence());
        match cause.or_else(|| self.not_joined(wait)).or_else(|| self.overshoot(wait)) {
            Some(cause) => format!("{cause}; {wait}"),
            None => wait.to_string(),
        }
    }

    fn trouble_with_no_wait(&self) -> Option<String> {
        let Diagnosis { gatherings, worker_errors, given_up, relayed_ranks, .. } = self.diagnosis;
        if let Some(it) = gatherings.first() {
            let absent = Placed::new(it.missing.clone(), Hosts::default());
            let absent = match absent.count {
                0 => String::new(),
                _ => format!("; {absent} {} not checked in", absent.verb("has", "have")),
            };
            let (what, waited) = (&it.what, span(it.longest_seconds));
            return Some(format!(
                "{what} has {} of {} after {waited}{absent}",
                it.arrived, it.expected
            ));
        }
        let error = worker_errors.first();
        let error = error.map(|it| format!("rank {} on {} reported an error", it.rank, it.host));
        // Programs probe for keys with short waits, so one counts only once every client has gone.
        let unanswered = given_up.first().filter(|_| self.job.clients() == 0).map(|it| {
            format!("a wait for {} ended unanswered after {}", it.key, span(it.waited_seconds))
        });
        let is_cut_off = relayed_ranks.iter().any(|it| it.state == RankStatus::CutOff);
        (self.failure(false).or(error))
            .or_else(|| self.departure(None).filter(|_| is_cut_off))
            .or(unanswered)
            .or_else(|| self.absence().filter(|_| self.job.clients() > 0))
    }

    /// The exits whose ranks no later launcher has taken.
    fn exits(&self, is_wanted: impl Fn(&Exited) -> bool) -> Vec<&Exited> {
        let launchers = self.job.launchers();
        let is_back = |rank| launchers.ranks.get(&rank) == Some(&RankClaim::Held);
        let exits = self.diagnosis.exits.iter();
        exits.filter(|it| is_wanted(it) && !it.rank.is_some_and(is_back)).collect()
    }

    fn failure(&self, is_awaited: bool) -> Option<String> {
        // torchrun goes on without an agent that it has lost.
        let has_agents = self.job.launchers().has_agents;
        if has_agents && !is_awaited && !self.job.has_ended() {
            return None;
        }
        let failed = self.exits(|it| it.status != Some(0));
        let (first, others) = failed.split_first()?;
        let others = match others.len() {
            0 => String::new(),
            count => format!(", and then {} failed", counted(count, "other")),
        };
        Some(format!("{}{others}", exit(first)))
    }

    fn early_exit(&self, suspects: Option<&Ranges>) -> Option<String> {
        let is_suspect = |rank| suspects.is_none_or(|it| it.contains(rank));
        self.exits(|it| it.rank.is_some_and(is_suspect)).first().map(|it| exit(it))
    }

    fn ranks_that_are(&self, state: RankStatus) -> Option<Placed> {
        let alike = self.diagnosis.relayed_ranks.iter().filter(|it| it.state == state);
        let mut ranges = Vec::from_iter(alike.clone().flat_map(|it| it.ranks.0.iter().copied()));
        ranges.sort_unstable();
        let hosts = Hosts::of(alike.filter_map(|it| it.host.as_deref()));
        Some(Placed::new(Ranges::joined(ranges), hosts)).filter(|it| it.count > 0)
    }

    /// The first to go, since the rest usually follow from it.
    fn departure(&self, suspects: Option<&Ranges>) -> Option<String> {
        let gone =
            self.diagnosis.relayed_ranks.iter().filter(|it| it.state < RankStatus::Unreported);
        let gone = gone.filter(|it| suspects.is_none_or(|suspects| suspects.overlaps(&it.ranks)));
        let first = gone.max_by_key(|it| it.seconds_ago)?;
        let who = Placed::new(first.ranks.clone(), Hosts::of(first.host.as_deref()));
        let how = match first.state {
            RankStatus::CutOff => {
                who.verb("was cut off with its relay", "were cut off with their relay")
            }
            _ => "disconnected",
        };
        Some(format!("{who} {how} {}", ago(self.job, first.seconds_ago?)))
    }

    fn absence(&self) -> Option<String> {
        let launched = self.ranks_that_are(RankStatus::NotConnected).map(|who| {
            format!(
                "{who} {} not connected",
                who.verb("was launched and has", "were launched and have")
            )
        });
        // Ranks that no relay can name may be those.
        let unknown =
            self.ranks_that_are(RankStatus::Unreported).filter(|_| !self.has_unnamed_ranks);
        let unknown = unknown.map(|who| format!("no node has reported {who}"));
        match (unknown, launched) {
            (Some(unknown), Some(launched)) => Some(format!("{unknown}, and {launched}")),
            (unknown, launched) => unknown.or(launched),
        }
    }

    fn missing_members(&self, wait: &Waiting) -> Option<&Ranges> {
        let group = Group::of(&wait.whole_key)?;
        let mut missing = self.diagnosis.missing.iter();
        missing.find(|it| it.of.as_ref() == Some(&group)).map(|it| &it.ranks)
    }

    /// In the default group a member's number is its rank.
    fn not_joined(&self, wait: &Waiting) -> Option<String> {
        let who = self.placements.place(self.missing_members(wait)?.clone());
        let ranks =
            self.job.ranks().filter(|&ranks| who.ranks.0.first().is_some_and(|it| it[0] >= ranks));
        Some(match ranks {
            Some(ranks) => format!(
                "the default process group expects more than the job's {}",
                counted(ranks, "rank")
            ),
            None => {
                format!("{who} {} not joined the default process group", who.verb("has", "have"))
            }
        })
    }

    fn overshoot(&self, wait: &Waiting) -> Option<String> {
        let ranks = self.job.ranks().filter(|_| wait.world_size.is_none())?;
        (wait.arrived? > i64::from(ranks)).then(|| {
            format!("a barrier has counted more than the job's {}", counted(ranks, "rank"))
        })
    }

    fn have_all_come(&self) -> bool {
        let came = self.placements.ranks.iter().filter(|it| it.is_connected).map(|it| it.rank);
        let came = Ranges::of_unsorted(came.collect());
        self.job.ranks().is_some_and(|ranks| came.0 == [[0, ranks - 1]])
    }

    fn all_is_well(&self) -> String {
        const ELSEWHERE: &str = "if the job hangs, look outside the store, as in a collective";
        let (job, clients) = (self.job, self.job.clients());
        if !job.is_used() {
            let never = if job.has_ended() { "ever joined" } else { "joined yet" };
            let refused = self.diagnosis.refused.first();
            return match (refused, self.absence()) {
                (Some(it), _) => {
                    format!("No client has {never}; one from {} was refused.", it.host)
                }
                (_, Some(absence)) if !job.has_ended() => sentence(absence),
                _ if job.has_ended() && !self.diagnosis.exits.is_empty() => {
                    "No command failed, and none used the store.".into()
                }
                _ => format!("No client has {never}."),
            };
        }
        if job.has_ended() {
            return match job.has_failed() {
                true => "The server had to end the job, with nobody waiting.".into(),
                false => "The job ended with nobody waiting, and no command had failed.".into(),
            };
        }
        match job.ranks() {
            _ if clients == 0 => "Idle: every client has left.".into(),
            Some(ranks) if self.have_all_come() => {
                format!(
                    "Healthy: all {} came and none is waiting; {ELSEWHERE}.",
                    counted(ranks, "rank")
                )
            }
            Some(ranks) if clients < u64::from(ranks) => format!(
                "Nobody is waiting, with {} connected for {}.",
                counted(clients, "client"),
                counted(ranks, "rank")
            ),
            _ => format!(
                "Healthy: {} connected and none is waiting; {ELSEWHERE}.",
                counted(clients, "client")
            ),
        }
    }
}

fn exit(exit: &Exited) -> String {
    let whose = exit.rank.map_or("a".into(), |rank| format!("rank {rank}'s"));
    format!("{whose} {}, on {}", fate(exit.status), exit.host)
}
