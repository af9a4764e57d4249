//! The registry's smaller tables: holds, ports and the jobs that have ended.

use std::sync::Arc;

use ahash::HashSet;
use muster_api::Failure;

use crate::accounts::{Account, Resource};
use crate::jobs::history::{Ended, History, StoredDiagnosis};
use crate::jobs::holds::{ENTRY_BYTES, HoldEnd, Holds};
use crate::jobs::live_job::Kind;
use crate::jobs::ports::{PortUser, Ports, Resting};
use crate::jobs::records::Record;
use crate::jobs::{Summary, Timestamp};
use crate::snapshot::{self as saved, Clock, LastHold, Unfit};

impl Holds {
    pub(super) fn save(&self, clock: Clock) -> saved::Holds {
        let Self { live, ranks, last, charge: _ } = self;
        saved::Holds {
            live: live
                .iter()
                .map(|(id, lapses)| saved::Hold { id: id.clone(), lapses: clock.save(*lapses) })
                .collect(),
            ranks: ranks
                .iter()
                .map(|(&rank, hold)| saved::TakenRank { rank, hold: hold.clone() })
                .collect(),
            launchers: Vec::new(),
            last: last.map(|last| match last {
                HoldEnd::Dropped => LastHold::Dropped,
                HoldEnd::Lapsed(at) => LastHold::Lapsed(clock.save(at)),
            }),
        }
    }

    pub(super) fn restore(
        from: saved::Holds,
        account: &Arc<Account>,
        clock: Clock,
    ) -> Result<Self, Unfit> {
        let saved::Holds { live, ranks, launchers: _, last } = from;
        let entries = live.len() + ranks.len();
        Ok(Self {
            charge: account.charge(Resource::Bytes, entries * ENTRY_BYTES)?,
            live: live.into_iter().map(|hold| (hold.id, clock.load(hold.lapses))).collect(),
            ranks: ranks.into_iter().map(|taken| (taken.rank, taken.hold)).collect(),
            last: last.map(|last| match last {
                LastHold::Dropped => HoldEnd::Dropped,
                LastHold::Lapsed(at) => HoldEnd::Lapsed(clock.load(at)),
            }),
        })
    }
}

impl Ports {
    pub(super) fn save(&self, clock: Clock) -> Vec<saved::RestingPort> {
        let Self {
            range: _,
            total: _,
            rest: _,
            free: _,
            resting,
            in_use: _,
            by_tenant: _,
            by_user: _,
        } = self;
        let save = |Resting { port, user, until }: &Resting| saved::RestingPort {
            port: *port,
            tenant: user.tenant.clone(),
            job: user.job.clone(),
            until: clock.save(*until),
        };
        resting.iter().map(save).collect()
    }

    /// `taken` has the live jobs' ports. Any of the ports may be outside today's range.
    pub(super) fn restore(
        &mut self,
        mut taken: Vec<(u16, PortUser)>,
        resting: Vec<saved::RestingPort>,
        clock: Clock,
    ) {
        self.in_use.extend(taken.iter().cloned());
        for saved::RestingPort { port, tenant, job, until } in resting {
            let user = PortUser { tenant, job };
            taken.push((port, user.clone()));
            self.resting.push_back(Resting { port, user, until: clock.load(until) });
        }
        let ports: HashSet<_> = taken.iter().map(|(port, _)| *port).collect();
        self.free.retain(|port| !ports.contains(port));
        taken.iter().for_each(|(_, user)| self.count(user));
    }
}

impl History {
    pub(super) fn save(&self) -> Vec<saved::EndedJob> {
        let oldest_first = self.0.values().flat_map(|jobs| jobs.iter().rev());
        oldest_first.map(|ended| ended.save()).collect()
    }

    pub(super) fn restore(&mut self, from: Vec<saved::EndedJob>, jobs_max: usize) {
        for job in from {
            let saved::EndedRecord { user, scheduler_id, outcome, first_failure, reports, faults } =
                job.record;
            let summary = Summary {
                name: job.name,
                launch_id: job.launch_id,
                tenant: job.tenant,
                id: job.id,
                kind: if job.is_standing { Kind::Standing } else { Kind::Leased }.label().into(),
                state: "ended".into(),
                host: job.host,
                port: job.port,
                options: job.options,
                closed: job.is_closed,
                created_at: Timestamp(job.created_at.into()),
                ended_at: job.ended_at.map(|at| Timestamp(at.into())),
                end_reason: job.end_reason,
                connections: job.connections,
                clients_seen: job.clients_seen,
                waiters: job.waiters,
                keys: job.keys,
                bytes: job.bytes,
                holds: job.holds,
                protection: muster_api::UNPROTECTED.into(),
                recoveries: job.recoveries,
                stuck: false,
                user,
                scheduler_id,
                outcome,
                first_failure: first_failure.map(|(host, rank, status)| Failure {
                    host,
                    rank,
                    status,
                }),
                link: None,
                other_fields: Default::default(),
            };
            let ended = self.push(summary, jobs_max);
            ended.diagnosis.get_or_init(|| StoredDiagnosis::Inherited(job.diagnosis));
            let faults = serde_json::from_str(&faults).unwrap_or_default();
            ended.record.get_or_init(|| Record { reports, faults });
            ended.weigh();
        }
    }
}

impl Ended {
    fn save(&self) -> saved::EndedJob {
        let (job, diagnosis, none) = (self.summary.clone(), &self.diagnosis, Record::default());
        let Record { reports, faults } = self.record.get().unwrap_or(&none);
        saved::EndedJob {
            name: job.name,
            launch_id: job.launch_id,
            tenant: job.tenant,
            id: job.id,
            is_standing: job.kind == Kind::Standing.label(),
            host: job.host,
            port: job.port,
            options: job.options,
            is_closed: job.closed,
            created_at: job.created_at.0.into(),
            ended_at: job.ended_at.map(|at| at.0.into()),
            end_reason: job.end_reason,
            connections: job.connections,
            clients_seen: job.clients_seen,
            waiters: job.waiters,
            keys: job.keys,
            bytes: job.bytes,
            holds: job.holds,
            recoveries: job.recoveries,
            diagnosis: serde_json::json!(diagnosis.get()),
            record: saved::EndedRecord {
                user: job.user,
                scheduler_id: job.scheduler_id,
                outcome: job.outcome,
                first_failure: job.first_failure.map(|it| (it.host, it.rank, it.status)),
                reports: reports.clone(),
                faults: serde_json::json!(faults).to_string(),
            },
        }
    }
}
