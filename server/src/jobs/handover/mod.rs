//! The registry into a snapshot and back. Each job's sockets are left to the caller.

mod incidents;
mod job;
mod launchers;
mod records;

use std::sync::Arc;

use super::creation::charge_for_lease;
use super::holds::Holds;
use super::live_job::{Kind, LiveJob};
use super::ports::PortUser;
use super::table::JobTable;
use super::tenants::Table;
use super::{Job, Registry, Runtime, Tenant, Tenants};
use crate::accounts::Resource;
use crate::snapshot::{self as saved, Clock, Descriptor, Snapshot, Sockets, Unfit};
use crate::store::{Loader, Saver};

impl<R: Runtime> Registry<R> {
    /// Nothing may change meanwhile: neither the reactors nor the job API may be running.
    pub fn save(
        &self,
        admin: Descriptor,
        arrivals: Descriptor,
        mut sockets: impl FnMut(&Job, &mut Saver) -> Result<Sockets, Unfit>,
    ) -> Result<Snapshot, Unfit> {
        let Self {
            runtime,
            account: _,
            tenants,
            settings: _,
            descriptors: _,
            table,
            is_draining: _,
            journals: _,
        } = self;
        let (clock, table) = (Clock(runtime.now()), table.lock());
        // A standing job that has failed has no state, and the new process opens it afresh.
        let JobTable {
            live,
            history,
            ports,
            unfreed: _,
            failed_standing: _,
            homes: _,
            journaled: _,
        } = &*table;
        let mut leases = Vec::new();
        for live_job in live.values() {
            let job = &live_job.job;
            if job.has_failed() {
                return Err(Unfit("a job has just failed, and is still being ended"));
            } else if job.journal.is_held_for_standby() {
                return Err(Unfit("a job's replies wait for its standby"));
            }
            let mut saver = Saver::new(job.store(), clock);
            let sockets = sockets(job, &mut saver)?;
            leases.push(live_job.terms(clock).save_with(job, saver, Some(sockets))?);
        }
        Ok(Snapshot {
            admin,
            arrivals,
            tenants: tenants.all().iter().map(|tenant| tenant.save()).collect(),
            leases,
            history: history.save(),
            resting_ports: ports.save(clock),
            is_draining: self.is_draining(),
            membership: None,
        })
    }

    /// For a new registry. Apply the settings only afterwards, so that no quota refuses what exists.
    pub fn restore(
        &self,
        snapshot: Snapshot,
        mut sockets: impl FnMut(&Arc<Job>, Sockets, &mut Loader) -> Result<(), Unfit>,
    ) -> Result<(), Unfit> {
        let Snapshot {
            admin: _,
            arrivals: _,
            tenants,
            leases,
            history,
            resting_ports,
            is_draining,
            membership: _,
        } = snapshot;
        self.set_draining(is_draining);
        let (clock, mut table) = (Clock(self.runtime.now()), self.table.lock());
        let mut leased_ports = Vec::new();
        for live_job in leases {
            let restore_sockets = |job: &_, its: Option<_>, loader: &mut _| {
                sockets(job, its.ok_or(Unfit("a job has no sockets"))?, loader)
            };
            let (live_job, position) = self.restore_job(live_job, clock, restore_sockets)?;
            let job = &live_job.job;
            if live_job.kind == Kind::Leased {
                let user = PortUser::new(&job.tenant.name, job.name());
                leased_ports.push((job.spec.address.port(), user));
            }
            position.into_iter().for_each(|position| job.journal.continue_from(position));
            table.insert(live_job, clock.0);
        }
        table.ports.restore(leased_ports, resting_ports, clock);
        table.history.restore(history, self.settings.history_max);
        for saved::Tenant { name, jobs_max, connections_max, keys_max, bytes_max } in tenants {
            let account = &self.tenants.inherit(&name).account;
            account.set_limit(Resource::Jobs, jobs_max);
            account.set_limit(Resource::Connections, connections_max);
            account.set_limit(Resource::Keys, keys_max);
            account.set_limit(Resource::Bytes, bytes_max);
        }
        self.account.set_limit(Resource::Connections, Some(self.descriptors_left(&table)));
        Ok(())
    }

    /// Returns the job, which is in no table yet, and its journal's position if it has one.
    pub(super) fn restore_job(
        &self,
        from: saved::LiveJob,
        clock: Clock,
        restore_sockets: impl FnOnce(&Arc<Job>, Option<Sockets>, &mut Loader) -> Result<(), Unfit>,
    ) -> Result<(LiveJob, Option<u64>), Unfit> {
        let saved::LiveJob {
            job,
            is_standing,
            created_at,
            holds,
            launched_as,
            store,
            sessions,
            journal,
            sockets,
        } = from;
        let (tenant, reactors) = (self.tenants.inherit(&job.tenant), self.settings.reactors);
        let job = Arc::new(Job::restore(job, tenant, reactors, R::protocol_states(), clock)?);
        let age = self.runtime.wall_clock().duration_since(created_at.into());
        job.attendance.set_age(age.unwrap_or_default(), clock.0);
        let mut loader = Loader::new(job.store(), store, clock)?;
        job.sessions().restore(sessions, &job, &mut loader)?;
        restore_sockets(&job, sockets, &mut loader)?;
        loader.finish()?;
        job.journal.status().recoveries = journal.as_ref().map_or(0, |it| it.recoveries);

        let (kind, _charges) = match is_standing {
            true => (Kind::Standing, Vec::new()),
            false => (Kind::Leased, charge_for_lease(&job.tenant, &job.spec.options)?),
        };
        // Format 1 shows a launch only by its holds.
        let launched_as = launched_as.or((!holds.launchers.is_empty()).then(|| job.full_name()));
        let holds = Holds::restore(holds, &job.account, clock)?;
        // A snapshot does not say when the job was last joined, so that may have been just now.
        let (created_at, joined_at) = (created_at.into(), Some(clock.0));
        let live_job = LiveJob { job, kind, holds, launched_as, created_at, joined_at, _charges };
        Ok((live_job, journal.map(|it| it.position)))
    }
}

/// What only the registry knows of a job, so that the rest can be saved with it unlocked.
pub(super) struct Terms {
    is_standing: bool,
    created_at: saved::WallTime,
    holds: saved::Holds,
    launched_as: Option<String>,
}

impl LiveJob {
    pub(super) fn terms(&self, clock: Clock) -> Terms {
        let Self { job: _, kind, holds, launched_as, created_at, joined_at: _, _charges } = self;
        Terms {
            is_standing: *kind == Kind::Standing,
            created_at: (*created_at).into(),
            holds: holds.save(clock),
            launched_as: launched_as.clone(),
        }
    }
}

impl Terms {
    pub(super) fn save_with(
        self,
        job: &Job,
        mut saver: Saver,
        sockets: Option<Sockets>,
    ) -> Result<saved::LiveJob, Unfit> {
        let Self { is_standing, created_at, holds, launched_as } = self;
        let (sessions, position) = (job.sessions().save(&mut saver)?, job.journal.position());
        let recoveries = job.journal.status().recoveries;
        Ok(saved::LiveJob {
            job: job.save(saver.clock),
            is_standing,
            created_at,
            holds,
            launched_as,
            store: saver.finish(),
            sessions,
            journal: job.journal.is_on().then_some(saved::Journal { position, recoveries }),
            sockets,
        })
    }
}

impl Tenants {
    fn inherit(&self, name: &str) -> Arc<Tenant> {
        let Table { by_name, tokens: _ } = &mut *self.table.write();
        by_name.entry(name.into()).or_insert_with(|| Tenant::new(name, &self.server)).clone()
    }
}

impl Tenant {
    fn save(&self) -> saved::Tenant {
        let Self { name, account, tls: _, access: _ } = self;
        saved::Tenant {
            name: name.clone(),
            jobs_max: account.limit(Resource::Jobs),
            connections_max: account.limit(Resource::Connections),
            keys_max: account.limit(Resource::Keys),
            bytes_max: account.limit(Resource::Bytes),
        }
    }
}
