//! Who pays for what. Accounts form a tree: the server, its tenants, their jobs.

mod deferred;
mod eviction;
mod share;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub use eviction::{Eviction, Evictions};
pub use share::{Holding, share_of, total_for};

/// While an evicted job is being freed, others may count on this fraction of the limit.
const CREDIT_DIVISOR: u64 = 16;
/// The last such fraction of any limit is not spare.
const UNSPARED_DIVISOR: u64 = 4;
/// What a [`Charge`] can hold, and so the limit of an account that has none.
const AMOUNT_MAX: u64 = u64::MAX >> 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Jobs,
    Connections,
    /// Values and queues.
    Keys,
    /// Keys, values, queued items, waits and connection buffers.
    Bytes,
    Waits,
}

impl Resource {
    const ALL: [Self; 5] = [Self::Jobs, Self::Connections, Self::Keys, Self::Bytes, Self::Waits];
}

const RESOURCES: usize = Resource::ALL.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Server,
    Tenant,
    Job,
}

/// A charge that would have taken an account past its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub struct OverQuota {
    pub scope: Scope,
    pub resource: Resource,
    pub limit: u64,
}

impl fmt::Display for OverQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.limit;
        let setting = match (self.scope, self.resource) {
            (Scope::Server, Resource::Connections) => {
                return write!(f, "the server is short of descriptors ({limit} for connections)");
            }
            (Scope::Server, Resource::Bytes) => {
                return write!(f, "the server is short of memory (memory_max = {limit})");
            }
            (_, Resource::Jobs) => "jobs_max",
            (_, Resource::Connections) => "connections_max",
            (_, Resource::Keys) => "keys_max",
            (_, Resource::Bytes) => "bytes_max",
            (_, Resource::Waits) => return write!(f, "there are {limit} waits already"),
        };
        write!(f, "the tenant's quota is used up ({setting} = {limit})")
    }
}

/// Something that is still charged, though nobody needs it any more.
pub trait Reclaim: Send + Sync {
    /// Frees a little, so that a reactor can afford it. Returns false if there was nothing left.
    fn free_some(&self) -> bool;
}

pub struct Account {
    this: Weak<Self>,
    scope: Scope,
    parent: Option<Arc<Account>>,
    /// Below zero for a moment if one thread gives back what another has yet to post.
    used: [AtomicI64; RESOURCES],
    limits: [AtomicU64; RESOURCES],
    /// What it may hold whatever the limits.
    allowances: [AtomicU64; RESOURCES],
    /// Of this account and all below it.
    reclaimable: Mutex<Vec<Weak<dyn Reclaim>>>,
    server: Arc<ServerWide>,
}

#[derive(Default)]
struct ServerWide {
    has_tenants: AtomicBool,
    evictions: Evictions,
}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.scope, self.used)
    }
}

impl Account {
    pub fn server() -> Arc<Self> {
        Self::new(Scope::Server, None)
    }

    pub fn child(self: &Arc<Self>, scope: Scope) -> Arc<Self> {
        let child = Self::new(scope, Some(self.clone()));
        if scope == Scope::Job {
            self.evictions().add_job(child.this.clone());
        }
        child
    }

    fn new(scope: Scope, parent: Option<Arc<Self>>) -> Arc<Self> {
        let limits = [const { AtomicU64::new(u64::MAX) }; RESOURCES];
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            scope,
            server: parent.as_ref().map_or_else(Arc::default, |it| it.server.clone()),
            parent,
            used: Default::default(),
            limits,
            allowances: Default::default(),
            reclaimable: Mutex::default(),
        })
    }

    /// With none, all jobs are the default tenant's, and no room is left for another.
    pub fn set_has_tenants(&self, has_tenants: bool) {
        self.server.has_tenants.store(has_tenants, Relaxed);
    }

    pub fn has_tenants(&self) -> bool {
        self.server.has_tenants.load(Relaxed)
    }

    pub fn evictions(&self) -> &Evictions {
        &self.server.evictions
    }

    /// A limit below what is in use takes nothing away; it only refuses growth.
    pub fn set_limit(&self, resource: Resource, limit: Option<u64>) {
        self.limits[resource as usize].store(limit.unwrap_or(u64::MAX), Relaxed);
    }

    pub fn limit(&self, resource: Resource) -> Option<u64> {
        Some(self.limits[resource as usize].load(Relaxed)).filter(|&limit| limit != u64::MAX)
    }

    /// Lets this account hold up to `amount`, past its own limit and those above it. Only the
    /// server's descriptors still refuse, since they cannot be overdrawn.
    pub fn set_allowance(&self, resource: Resource, amount: u64) {
        self.allowances[resource as usize].store(amount, Relaxed);
    }

    pub fn allowance(&self, resource: Resource) -> u64 {
        self.allowances[resource as usize].load(Relaxed)
    }

    pub fn used(&self, resource: Resource) -> u64 {
        self.used[resource as usize].load(Relaxed).max(0) as u64
    }

    /// Takes `amount` from this account and all above it until the [`Charge`] is dropped.
    pub fn charge(
        self: &Arc<Self>,
        resource: Resource,
        amount: usize,
    ) -> Result<Charge, OverQuota> {
        self.take(resource, amount)?;
        Ok(Charge { account: self.clone(), held: Charge::pack(resource, amount) })
    }

    /// For what the server can do without. It evicts nobody, and leaves running jobs room to grow.
    pub fn charge_spare(self: &Arc<Self>, resource: Resource, amount: usize) -> Option<Charge> {
        let mut charge = Charge { account: self.clone(), held: Charge::pack(resource, 0) };
        charge.grow_into_spare(amount).then_some(charge)
    }

    /// For the store's own entries, which are too many to carry a [`Charge`] each.
    #[inline]
    pub(crate) fn take(&self, resource: Resource, amount: usize) -> Result<(), OverQuota> {
        let amount = (amount as u64).min(AMOUNT_MAX + 1);
        match self.try_defer(resource, amount as i64) {
            true => Ok(()),
            false => self.take_now(resource, amount),
        }
    }

    fn take_now(&self, resource: Resource, amount: u64) -> Result<(), OverQuota> {
        self.try_take(resource, amount, 0)
            .or_else(|refusal| self.make_room(resource, amount, refusal))?;
        self.allow_deferring(resource);
        Ok(())
    }

    fn can_spare(&self, resource: Resource, more: u64) -> bool {
        let limit = self.ceiling(resource);
        self.used(resource).saturating_add(more) <= limit - limit / UNSPARED_DIVISOR
    }

    /// Whether the server could spare a descriptor for a new job of this tenant.
    pub fn check_descriptor(&self) -> Result<(), OverQuota> {
        let resource = Resource::Connections;
        let has_room = || self.has_room(resource) || self.evictions().coming(resource) > 0;
        if has_room() || self.evictions().choose(self, resource, 1) {
            return Ok(());
        }
        Err(OverQuota { scope: Scope::Server, resource, limit: self.root().ceiling(resource) })
    }

    /// Whether one more would have to count on an eviction that is still under way.
    pub fn awaits_room(&self, resource: Resource) -> bool {
        !self.has_room(resource) && self.evictions().coming(resource) > 0
    }

    fn has_room(&self, resource: Resource) -> bool {
        let (server, Holding { tenant, job }) = (self.root(), self.holding(resource));
        let holding = Holding { tenant: tenant.map(|it| it + 1), job: job + 1 };
        let free = server.ceiling(resource).checked_sub(server.used(resource) + 1);
        free.is_some_and(|free| holding.is_within_share(free))
    }

    /// Has `unneeded` freed before this account, or one above it, refuses a charge.
    pub fn offer(&self, unneeded: &Weak<dyn Reclaim>) {
        for account in self.lineage() {
            let mut reclaimable = account.reclaimable.lock();
            reclaimable.retain(|it| it.strong_count() > 0);
            reclaimable.push(unneeded.clone());
        }
    }

    #[cold]
    fn make_room(
        &self,
        resource: Resource,
        amount: u64,
        mut refusal: OverQuota,
    ) -> Result<(), OverQuota> {
        if self.overdraw(resource, amount) {
            return Ok(());
        }
        loop {
            let has_freed = self.reclaim(refusal);
            // Also if it has not, since another thread may just have freed the last.
            match self.try_take(resource, amount, 0) {
                Ok(()) => return Ok(()),
                Err(again) if has_freed || again.scope != refusal.scope => refusal = again,
                Err(_) => break,
            }
        }
        let evictions = self.evictions();
        if refusal.scope != Scope::Server || evictions.is_chosen(self, resource) {
            return Err(refusal);
        }
        let credit_max = refusal.limit.div_ceil(CREDIT_DIVISOR);
        loop {
            let credit = evictions.coming(resource).min(credit_max);
            if self.try_take(resource, amount, credit).is_ok() {
                return Ok(());
            }
            if credit == credit_max || !evictions.choose(self, resource, amount) {
                break;
            }
        }
        if self.scope == Scope::Job {
            evictions.note_refusal(self, resource, self.used(resource).saturating_add(amount));
        }
        Err(refusal)
    }

    fn overdraw(&self, resource: Resource, amount: u64) -> bool {
        let is_allowed = |&used: &i64| used <= self.allowance(resource).min(AMOUNT_MAX) as i64;
        let add = |used: i64| used.checked_add_unsigned(amount).filter(is_allowed);
        if self.allowance(resource) == 0
            || (resource == Resource::Connections && !self.has_room(resource))
            || self.used[resource as usize].fetch_update(Relaxed, Relaxed, add).is_err()
        {
            return false;
        }
        for account in self.lineage().skip(1) {
            account.used[resource as usize].fetch_add(amount as i64, Relaxed);
        }
        true
    }

    /// Frees some of what was offered to the account that refused. Returns whether it did.
    fn reclaim(&self, refusal: OverQuota) -> bool {
        let refuser = self.lineage().find(|account| account.scope == refusal.scope);
        let could_help = matches!(refusal.resource, Resource::Keys | Resource::Bytes);
        refuser.filter(|_| could_help).is_some_and(|refuser| {
            let offered = refuser.reclaimable.lock().clone();
            offered.iter().filter_map(Weak::upgrade).any(|it| it.free_some())
        })
    }

    /// This account, and those above it.
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |account| account.parent.as_deref())
    }

    fn root(&self) -> &Self {
        self.lineage().last().unwrap_or(self)
    }

    #[inline]
    fn ceiling(&self, resource: Resource) -> u64 {
        self.limits[resource as usize].load(Relaxed).min(AMOUNT_MAX)
    }

    #[inline]
    fn holding(&self, resource: Resource) -> Holding {
        let mut holding = Holding::default();
        for account in self.lineage() {
            match account.scope {
                Scope::Job => holding.job = account.used(resource),
                Scope::Tenant if self.has_tenants() => {
                    // Each job's port is a descriptor too.
                    let is_descriptors = resource == Resource::Connections;
                    let ports = if is_descriptors { account.used(Resource::Jobs) } else { 0 };
                    holding.tenant = Some(account.used(resource) + ports);
                }
                Scope::Tenant | Scope::Server => {}
            }
        }
        holding
    }

    /// `credit` is what evicted jobs are about to give back.
    #[inline]
    fn try_take(&self, resource: Resource, amount: u64, credit: u64) -> Result<(), OverQuota> {
        self.post_deferred(resource);
        self.take_for(self, resource, amount, credit)
    }

    fn take_for(
        &self,
        asker: &Self,
        resource: Resource,
        amount: u64,
        credit: u64,
    ) -> Result<(), OverQuota> {
        let limit = self.ceiling(resource);
        let fits = |used: u64| match self.scope {
            Scope::Job | Scope::Tenant => used <= limit,
            // The accounts below have the amount already.
            Scope::Server => {
                let free = match resource {
                    Resource::Bytes => (limit + credit).checked_sub(used),
                    // Descriptors cannot be overdrawn, so credit must leave others some real ones.
                    _ => limit.checked_sub(used).map(|free| free + credit.min(free + 2)),
                };
                free.is_some_and(|free| {
                    amount == 0 || asker.holding(resource).is_within_share(free)
                })
            }
        };
        // Never adding what does not fit means that a refused giant cannot fail a neighbour.
        let used = &self.used[resource as usize];
        let add = |now: i64| now.checked_add_unsigned(amount).filter(|&it| fits(it.max(0) as u64));
        used.fetch_update(Relaxed, Relaxed, add).map_err(|_| OverQuota {
            scope: self.scope,
            resource,
            limit,
        })?;
        let Some(parent) = &self.parent else { return Ok(()) };
        parent.take_for(asker, resource, amount, credit).inspect_err(|_| {
            used.fetch_sub(amount as i64, Relaxed);
        })
    }

    #[inline]
    pub(crate) fn give_back(&self, resource: Resource, amount: usize) {
        if !self.try_defer(resource, -(amount as i64)) {
            self.give_back_now(resource, amount as i64);
        }
    }

    fn give_back_now(&self, resource: Resource, amount: i64) {
        self.post_deferred(resource);
        self.lineage().for_each(|it| _ = it.used[resource as usize].fetch_sub(amount, Relaxed));
        self.allow_deferring(resource);
    }
}

/// An amount held against an account, given back on drop.
#[derive(Debug)]
pub struct Charge {
    account: Arc<Account>,
    /// The amount, and the resource in the lowest byte. Each rank has five charges or so, and
    /// padding would be a third of them.
    held: u64,
}

impl Charge {
    fn pack(resource: Resource, amount: usize) -> u64 {
        (amount as u64) << 8 | resource as u64
    }

    fn resource(&self) -> Resource {
        Resource::ALL[usize::from(self.held as u8)]
    }

    #[inline]
    pub fn amount(&self) -> usize {
        (self.held >> 8) as usize
    }

    /// Shrinking always succeeds. A refused growth leaves the charge as it was.
    #[inline]
    pub fn resize(&mut self, amount: usize) -> Result<(), OverQuota> {
        if amount > self.amount() {
            self.account.take(self.resource(), amount - self.amount())?;
            self.held = Self::pack(self.resource(), amount);
        }
        self.shrink_to(amount);
        Ok(())
    }

    /// As [`Account::charge_spare`]. Returns whether the charge is now at least `amount`.
    pub fn grow_into_spare(&mut self, amount: usize) -> bool {
        let (resource, more) = (self.resource(), amount.saturating_sub(self.amount()) as u64);
        let has_grown = self.account.lineage().all(|it| it.can_spare(resource, more))
            && self.account.try_take(resource, more, 0).is_ok();
        if has_grown {
            self.held = Self::pack(resource, amount.max(self.amount()));
        }
        has_grown
    }

    #[inline]
    pub fn shrink_to(&mut self, amount: usize) {
        if amount < self.amount() {
            self.account.give_back(self.resource(), self.amount() - amount);
            self.held = Self::pack(self.resource(), amount);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
