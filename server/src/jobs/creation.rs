//! Making a job: its charges, its port and its home reactor.

use std::net::SocketAddr;
use std::sync::Arc;

use muster_api::Timestamp;

use super::holds::Holds;
use super::live_job::{Kind, LiveJob, Summary};
use super::ports::PortUser;
use super::registry::Transaction;
use super::{
    Job, JobError, JobKey, JobRequest, JobSpec, Registry, Runtime, Tenant, split_full_name,
};
use crate::accounts::{Account, Charge, OverQuota, Resource, Scope};
use crate::settings::JobOptions;

/// What an empty job takes: its shards, its incidents and its entries in the tables.
const JOB_BYTES: usize = 8 << 10;
/// In choosing a home, a job weighs as much as this many connections: its ranks are on their way.
pub(super) const JOB_WEIGHT: usize = 16;

/// What has been granted to a job that is about to open.
struct Grant {
    kind: Kind,
    options: JobOptions,
    account: Arc<Account>,
    holds: Holds,
    is_launched: bool,
    charges: Vec<Charge>,
}

impl<R: Runtime> Registry<R> {
    pub fn add_standing(
        &self,
        options: &JobOptions,
        bound: (R::Listener, SocketAddr),
    ) -> Result<Summary, JobError> {
        let tenant = self.tenants.default_tenant();
        let options = settle_tls(options, &tenant)?;
        let account = tenant.account.child(Scope::Job);
        // Jobs that came back from their journals may hold more than `memory_max`.
        account.set_allowance(Resource::Bytes, u64::MAX);
        let holds = Holds::new(&account)?;
        account.set_allowance(Resource::Bytes, 0);
        let grant = Grant {
            kind: Kind::Standing,
            options,
            holds,
            account,
            is_launched: false,
            charges: Vec::new(),
        };
        let name = bound.1.to_string();
        self.transact(|transaction| {
            Ok(self.open(transaction, &name, tenant, grant, bound).summary())
        })
    }

    /// A standing job that failed starts again as a new job, so that none of its state survives.
    pub(super) fn reopen_failed_standing(&self) {
        let failed_standing = std::mem::take(&mut self.table.lock().failed_standing);
        for spec in failed_standing {
            let (job, address) = (&spec.name, spec.address);
            let bound =
                self.runtime.bind(address).map_err(|it| JobError::Unavailable(it.to_string()));
            match bound.and_then(|bound| self.add_standing(&spec.options, bound)) {
                Ok(_) => tracing::info!(target: "lifecycle", job, %address, "listening again"),
                Err(error) => {
                    tracing::error!(job, %error, "cannot reopen a standing job for now");
                    self.table.lock().failed_standing.push(spec);
                }
            }
        }
    }

    pub(super) fn lease(
        &self,
        transaction: &mut Transaction<'_>,
        name: &str,
        tenant: Arc<Tenant>,
        request: &JobRequest,
    ) -> Result<Summary, JobError> {
        self.check_drain(transaction.table, &tenant, request)?;
        // From the history, since a relaunch may get its lease only on a later try.
        let is_recent = |at: Timestamp| self.runtime.wall_clock() < at.0 + self.settings.job_idle;
        let replaced = |name| transaction.table.history.replaced(&tenant.name, name);
        let replaced = replaced(name).or_else(|| replaced(split_full_name(name).0));
        let options = match replaced.filter(|old| old.ended_at.is_some_and(is_recent)) {
            Some(old) => settle_tls(&request.options_replacing(&old.options), &tenant)?,
            None => settle_tls(&request.options, &tenant)?,
        };
        let account = tenant.account.child(Scope::Job);
        let charges = charge_for_lease(&tenant, &options)?;
        let mut holds = Holds::new(&account)?;
        if let Some(hold) = &request.hold {
            holds.take(hold, transaction.now)?;
        }
        tenant.account.check_descriptor()?;

        let ip = self.settings.leases_on();
        let bind = |port| self.runtime.bind(SocketAddr::new(ip, port));
        let round_of = request.launch.as_ref().and_then(|launch| launch.round_of.as_deref());
        let user = PortUser::new(&tenant.name, round_of.unwrap_or(split_full_name(name).0));
        let has_tenants = self.account.has_tenants();
        let bound = transaction.table.ports.take(user, has_tenants, transaction.now, bind)?;
        let is_launched = request.launch.is_some();
        let grant = Grant { kind: Kind::Leased, options, account, holds, is_launched, charges };
        let live_job = self.open(transaction, name, tenant, grant, bound);
        live_job.job.attendance.note_owner(&request.owner);
        let summary = live_job.summary_for(request);
        let Summary { tenant, id, port, .. } = &summary;
        tracing::info!(target: "lifecycle", job = name, tenant, id, port, "job created");
        Ok(summary)
    }

    fn open<'s>(
        &self,
        transaction: &'s mut Transaction<'_>,
        name: &str,
        tenant: Arc<Tenant>,
        Grant { kind, options, account, holds, is_launched, charges }: Grant,
        (listener, address): (R::Listener, SocketAddr),
    ) -> &'s LiveJob {
        let (homes, loads) = (&mut transaction.table.homes, self.runtime.loads());
        let home = (0..homes.len())
            .min_by_key(|&it| loads[it].saturating_add(homes[it] * JOB_WEIGHT))
            .unwrap_or(0);
        homes[home] += 1;
        let (id, reactors) = (fastrand::u64(..), homes.len());
        let job_key = JobKey::new(name.to_owned(), tenant.name.clone());
        let launched_as = is_launched.then(|| name.into());
        let (name, launch_id) = split_full_name(name);
        let (name, launch_id) = (name.into(), launch_id.map(Into::into));
        let is_closed = kind == Kind::Leased && self.account.has_tenants();
        let spec = JobSpec { id, name, launch_id, address, options, is_closed, home, reactors };
        let job = Arc::new(Job::new(spec, tenant, account, R::protocol_states(), transaction.now));
        job.reset_between_launches(match kind {
            Kind::Standing => self.settings.standing_reset,
            Kind::Leased => is_launched || holds.count() > 0,
        });
        self.runtime.serve(job.clone(), listener);
        let created_at = self.runtime.wall_clock();
        let live_job = LiveJob {
            job,
            kind,
            holds,
            launched_as,
            created_at,
            joined_at: None,
            _charges: charges,
        };
        transaction.table.live.entry(job_key).or_insert(live_job)
    }
}

/// On the tenant and not the job, so that they return the moment that the job ends.
pub(super) fn charge_for_lease(
    tenant: &Tenant,
    options: &JobOptions,
) -> Result<Vec<Charge>, OverQuota> {
    let bytes = JOB_BYTES + size_of_val(&options.networks[..]);
    Ok(vec![
        tenant.account.charge(Resource::Jobs, 1)?,
        tenant.account.charge(Resource::Bytes, bytes)?,
    ])
}

/// Decides `tls` where it was left open.
pub(super) fn settle_tls(options: &JobOptions, tenant: &Tenant) -> Result<JobOptions, JobError> {
    let has_authority = tenant.tls().for_ranks.is_some();
    if options.tls == Some(true) && !has_authority {
        let tenant = &tenant.name;
        return Err(JobError::Invalid(format!("tls needs a client_ca for the tenant {tenant}")));
    }
    Ok(JobOptions { tls: options.tls.or(Some(has_authority)), ..options.clone() })
}
