//! A diagnosis in words: a few lines, however large the job.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::headline::{disagreement, duplication};
use super::relays::{self, RankStatus};
use super::{Diagnosis, Findings, Occurrences};
use crate::accounts::Resource;
use crate::jobs::incidents::Incidents;
use crate::jobs::{Disconnect, Job};
use crate::journal::Status;

/// Lines about one kind of thing, before the rest are only counted.
const EACH_KIND_MAX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The server saw it.
    Known,
    /// Read from how the keys are named.
    Inferred,
}

#[derive(Clone, Debug, Serialize)]
pub struct Line {
    pub basis: Basis,
    pub text: String,
}

struct Writer<'a> {
    diagnosis: &'a Diagnosis,
    job: &'a Job,
    lines: Vec<Line>,
}

pub fn write(
    diagnosis: &Diagnosis,
    job: &Job,
    findings: Findings,
    incidents: &Incidents,
    now: Instant,
) -> Vec<Line> {
    let mut writer = Writer { diagnosis, job, lines: Vec::new() };
    writer.connections(findings.relays);
    writer.conflicts();
    writer.failed_commands();
    writer.relayed_ranks();
    writer.gatherings();
    findings.facts.into_iter().for_each(|fact| writer.known(fact));
    writer.worker_errors(incidents.worker_errors.unlisted);
    writer.waits();
    writer.waiters();
    writer.missing_ranks();
    writer.refusals(incidents.refusals().unlisted);
    writer.disconnects(incidents.disconnects.unlisted);
    for it in incidents.dropped.incidents.iter().take(EACH_KIND_MAX) {
        let when = writer.ago(now - it.last);
        writer.known(format!("{} was dropped {when} {}.", it.subject, it.detail));
    }
    if let Some(first) = incidents.failed_dials.incidents.first() {
        let (hosts, when) = (incidents.failed_dials.incidents.len(), Occurrences::of(first, now));
        let (others, when) = (and_others(hosts - 1), writer.ago(when.last_seconds_ago));
        writer
            .known(format!("The server could not dial back to {}{others}, {when}.", first.subject));
    }
    writer.protection(now);
    writer.lines
}

pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

fn and_others(hosts: usize) -> String {
    if hosts == 0 { String::new() } else { format!(" and {}", counted(hosts, "other host")) }
}

/// To the second, or under ten seconds to a tenth.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        ..10 => format!("{:.1}s", duration.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

/// With a capital and a full stop.
pub fn sentence(mut text: String) -> String {
    text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    text + "."
}

/// What became of a launcher with this status, after "its".
pub fn fate(status: Option<i32>) -> String {
    match status {
        None => "launcher was killed, or lost its link".into(),
        Some(signal @ ..0) => format!("command died of signal {}", signal.unsigned_abs()),
        Some(status) => format!("command exited with status {status}"),
    }
}

pub fn ago(job: &Job, duration: Duration) -> String {
    format!("{} {}", span(duration), if job.has_ended() { "before the end" } else { "ago" })
}

impl Writer<'_> {
    fn known(&mut self, text: String) {
        self.lines.push(Line { basis: Basis::Known, text });
    }

    fn inferred(&mut self, text: String) {
        self.lines.push(Line { basis: Basis::Inferred, text });
    }

    fn ago(&self, duration: Duration) -> String {
        ago(self.job, duration)
    }

    fn protection(&mut self, now: Instant) {
        if !self.job.journal.is_on() {
            return;
        }
        let status = self.job.journal.status().clone();
        if let Some((cause, at)) = status.last_recovery {
            let (cause, when) = (cause.label(), self.ago(now - at));
            self.known(match status.recoveries {
                1 => format!("The job survived a {cause} of its server {when}."),
                all => {
                    format!("The job survived a {cause} of its server {when}, and {all} in all.")
                }
            });
        }
        if self.job.has_ended() {
            return;
        }
        self.known(match status {
            Status { standby: Some(url), .. } => format!("It is protected by its standby {url}."),
            _ if self.job.journal.is_held_for_standby() => {
                "Its ranks get no replies until its standby or etcd answers this server. If that \
                 lasts, the standby may have taken the job over: ask another server."
                    .into()
            }
            Status { has_file: true, .. } => "It is protected by its journal on disk.".into(),
            Status { fault: Some(fault), .. } => format!("It is not protected: {fault}."),
            _ => "It is not protected: it has no standby or journal file yet.".into(),
        });
    }

    fn failed_commands(&mut self) {
        let failed = self.diagnosis.exits.iter().filter(|exit| exit.status != Some(0));
        for exit in failed.take(EACH_KIND_MAX) {
            let whose = exit.rank.map_or("A".into(), |rank| format!("Rank {rank}'s"));
            self.known(format!("{whose} {}, on {}.", fate(exit.status), exit.host));
        }
    }

    fn conflicts(&mut self) {
        let conflicts = [disagreement(self.diagnosis, self.job), duplication(self.diagnosis)];
        conflicts.into_iter().flatten().for_each(|text| self.known(sentence(text)));
    }

    /// What the store's own counts do not say.
    fn waiters(&mut self) {
        for round in self.diagnosis.rounds.iter().take(EACH_KIND_MAX) {
            self.known(format!("{round}."));
        }
        let reported =
            self.diagnosis.waiting.iter().filter(|it| it.is_polled || it.named.count > 0);
        reported.take(EACH_KIND_MAX).for_each(|it| self.known(sentence(it.to_string())));
    }

    fn connections(&mut self, links: usize) {
        let used = |resource| self.job.account.used(resource);
        let (connections, waits) = (used(Resource::Connections), used(Resource::Waits));
        let expected = self.job.ranks().map(|ranks| format!(", for {}", counted(ranks, "rank")));
        let mut expected = expected.unwrap_or_default();
        if links > 0 {
            let clients = counted(self.job.clients(), "client");
            expected = format!(" ({}; {clients} in all){expected}", counted(links, "relay"));
        }
        let Diagnosis { gatherings, rounds, waiting, .. } = self.diagnosis;
        self.known(match (self.job.clients_ever(), waits) {
            (0, _) if self.diagnosis.exits.iter().any(|exit| exit.status != Some(0)) => {
                "No client has ever joined.".into()
            }
            (0, _) => {
                "No client has ever joined. Check the address that the ranks were given.".into()
            }
            (_, 0) if !(gatherings.is_empty() && rounds.is_empty() && waiting.is_empty()) => {
                format!("{}{expected}.", counted(connections, "connection"))
            }
            (_, 0) => {
                format!("{}{expected}; nobody waiting here.", counted(connections, "connection"))
            }
            _ => format!("{}{expected}; {waits} waiting.", counted(connections, "connection")),
        });
    }

    fn gatherings(&mut self) {
        let gatherings = &self.diagnosis.gatherings;
        for it in gatherings.iter().take(EACH_KIND_MAX) {
            let absent = match it.missing.count() {
                0 => String::new(),
                1 => format!(" Rank {} has not checked in.", it.missing),
                _ => format!(" Ranks {} have not checked in.", it.missing),
            };
            let (what, longest) = (&it.what, span(it.longest_seconds));
            self.known(format!(
                "{what} has {} of {}, after {longest}.{absent}",
                it.arrived, it.expected
            ));
        }
        let more = gatherings.len().saturating_sub(EACH_KIND_MAX);
        if more > 0 {
            self.known(format!("{} incomplete too.", counted(more, "other gathering")));
        }
    }

    fn worker_errors(&mut self, unlisted: u64) {
        let errors = &self.diagnosis.worker_errors;
        for it in errors.iter().take(EACH_KIND_MAX) {
            let (rank, host, when) = (it.rank, it.host, self.ago(it.when.last_seconds_ago));
            self.known(format!("Rank {rank} on {host} reported an error {when}: {}", it.message));
        }
        let more =
            unlisted + errors.iter().skip(EACH_KIND_MAX).map(|it| it.when.count).sum::<u64>();
        if more > 0 {
            self.known(format!("{} reported too.", counted(more, "other error")));
        }
    }

    fn relayed_ranks(&mut self) {
        for alike in relays::by_state(&self.diagnosis.relayed_ranks) {
            let what = match alike[0].state {
                RankStatus::Disconnected => "disconnected",
                RankStatus::CutOff => "cut off with the relay",
                RankStatus::Unreported => "no word from any relay",
                RankStatus::NotConnected => "launched, and not connected",
                RankStatus::Connected => "connected",
            };
            for it in alike.iter().take(EACH_KIND_MAX) {
                let plural = if it.count == 1 { "" } else { "s" };
                let on = it.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
                let ago = it.seconds_ago.map(|it| format!(" {}", self.ago(it))).unwrap_or_default();
                self.known(format!("Rank{plural} {}{on}: {what}{ago}.", it.ranks));
            }
            let more: u64 = alike.iter().skip(EACH_KIND_MAX).map(|it| it.count).sum();
            if more > 0 {
                self.known(format!("{}: {what}.", counted(more, "other rank")));
            }
        }
    }

    fn waits(&mut self) {
        let Diagnosis { awaited, barriers, given_up, .. } = self.diagnosis;
        for it in awaited.iter().take(EACH_KIND_MAX) {
            let (key, longest) = (&it.key, span(it.longest_seconds));
            self.known(match it.keys {
                1 => format!("{key} is awaited by {}, for {longest}.", it.waiters),
                keys => format!(
                    "{keys} keys {key} are awaited {} times in all, for up to {longest}.",
                    it.waiters
                ),
            });
        }
        for it in barriers.iter().take(EACH_KIND_MAX) {
            let arrived =
                it.arrived.map_or("an unreadable count".into(), |count| count.to_string());
            let waiting = format!("{} waiting, for {}", it.waiters, span(it.longest_seconds));
            match it.world_size {
                Some(size) => {
                    self.known(format!("Barrier {} has {arrived} of {size}; {waiting}.", it.key))
                }
                None => self.inferred(format!(
                    "{} counts a barrier, and has {arrived}; {waiting}.",
                    it.key
                )),
            }
        }
        let more_keys: usize = awaited.iter().skip(EACH_KIND_MAX).map(|it| it.keys).sum();
        let more = more_keys + barriers.len().saturating_sub(EACH_KIND_MAX);
        if more > 0 {
            self.known(format!("{} awaited too.", counted(more, "other key")));
        }

        if let Some(it) = given_up.iter().max_by_key(|it| it.when.count) {
            let how = if it.timed_out { "timed out" } else { "disconnected" };
            self.known(format!(
                "{} on {} ended unanswered; the last {how} after {}, {}.",
                counted(it.when.count, "wait"),
                it.key,
                span(it.waited_seconds),
                self.ago(it.when.last_seconds_ago)
            ));
        }
    }

    fn missing_ranks(&mut self) {
        for it in &self.diagnosis.missing {
            let noun = if it.group.is_some() { "Member" } else { "Rank" };
            let of = it.group.as_ref().map(|name| format!(" of process group {name}"));
            let of = of.unwrap_or_default();
            let who = match it.count {
                1 => format!("{noun} {}{of} is missing", it.ranks),
                count => format!("{noun}s {}{of} are missing ({count} in all)", it.ranks),
            };
            let beyond = match self.job.ranks() {
                _ if it.group.is_some() => " Members count from 0, whatever their ranks.".into(),
                None => " Give the job --ranks to see any above those.".into(),
                Some(_) if it.perhaps.is_empty() => String::new(),
                Some(_) => format!(" So is {}, unless these keys are a subgroup's.", it.perhaps),
            };
            self.inferred(format!(
                "{who}: {} wrote {}.{beyond}",
                counted(it.written, "other"),
                it.keys
            ));
        }
    }

    /// One line for each reason, of which there are few.
    fn refusals(&mut self, unlisted: u64) {
        let refused = &self.diagnosis.refused;
        for (index, first) in refused.iter().enumerate() {
            if refused[..index].iter().any(|earlier| earlier.reason == first.reason) {
                continue;
            }
            let alike = || refused.iter().filter(|it| it.reason == first.reason);
            let last = alike().min_by_key(|it| it.when.last_seconds_ago).unwrap_or(first);
            self.known(format!(
                "Refused {} from {}{}, last {}: {}.",
                counted(alike().map(|it| it.when.count).sum::<u64>(), "connection"),
                last.host,
                and_others(alike().count() - 1),
                self.ago(last.when.last_seconds_ago),
                last.cause
            ));
        }
        if unlisted > 0 {
            self.known(format!(
                "Refused {} from hosts not listed.",
                counted(unlisted, "connection")
            ));
        }
    }

    fn disconnects(&mut self, unlisted: u64) {
        // A host that vanished or reset says more than one that closed. Otherwise, first gone first.
        let mut disconnects: Vec<_> = self.diagnosis.disconnected.iter().collect();
        disconnects.sort_by_key(|it| std::cmp::Reverse(it.how));
        for it in disconnects.iter().take(EACH_KIND_MAX) {
            let connections = counted(it.when.count, "connection");
            let what = match it.how {
                Disconnect::Closed => format!("closed {connections}"),
                Disconnect::Reset => format!("reset {connections}"),
                Disconnect::Unreachable => format!("stopped answering on {connections}"),
            };
            let last = if it.when.count > 1 { "the last " } else { "" };
            self.known(format!(
                "{} {what}, {last}{}.",
                it.host,
                self.ago(it.when.last_seconds_ago)
            ));
        }
        let more =
            unlisted + disconnects.iter().skip(EACH_KIND_MAX).map(|it| it.when.count).sum::<u64>();
        if more > 0 {
            self.known(format!("{} ended too.", counted(more, "other connection")));
        }
    }
}
