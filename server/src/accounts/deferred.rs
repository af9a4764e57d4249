//! Counting many small charges on one thread, and posting only their sum.
//!
//! Posting writes to memory that every reactor shares, at each of three levels. While all of them
//! have room to spare, a small charge can wait. A thread holds nothing that another could lack, so
//! there is nothing to recall before a refusal. If another takes all the rest meanwhile, a limit is
//! passed by what was deferred.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::{Account, RESOURCES, Resource};

/// A thread defers at most this fraction of a limit, so 256 of them fit in its last quarter.
const DEFERRED_DIVISOR: u64 = 1024;
const DEFERRED_MAX: u64 = 64 << 10;

#[derive(Clone, Copy)]
struct Deferred {
    amount: i64,
    /// How far `amount` may go from zero.
    room: u64,
}

const NOTHING: Deferred = Deferred { amount: 0, room: 0 };

thread_local! {
    static ACCOUNT: Cell<*const Account> = const { Cell::new(std::ptr::null()) };
    static DEFERRED: [Cell<Deferred>; RESOURCES] = const { [const { Cell::new(NOTHING) }; RESOURCES] };
}

/// Posts what is left, also in a panic.
struct Deferring<'a>(&'a Account);

impl Drop for Deferring<'_> {
    fn drop(&mut self) {
        Resource::ALL.into_iter().for_each(|resource| self.0.post_deferred(resource));
        ACCOUNT.set(std::ptr::null());
    }
}

impl Account {
    /// Until `work` returns, [`Account::used`] may lack some of what it has taken and given back.
    #[inline]
    pub fn defer_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let _deferring = ACCOUNT.get().is_null().then(|| {
            ACCOUNT.set(self);
            Deferring(self)
        });
        work()
    }

    #[inline]
    fn with_deferred<T>(&self, of: Resource, work: impl FnOnce(&Cell<Deferred>) -> T) -> Option<T> {
        std::ptr::eq(ACCOUNT.get(), self).then(|| DEFERRED.with(|all| work(&all[of as usize])))
    }

    /// Returns false if the caller must post it.
    #[inline]
    pub(super) fn try_defer(&self, resource: Resource, change: i64) -> bool {
        let defer = |deferred: &Cell<Deferred>| {
            let Deferred { amount, room } = deferred.get();
            let amount = amount.saturating_add(change);
            let fits = room > 0 && amount.unsigned_abs() <= room;
            fits.then(|| deferred.set(Deferred { amount, room }))
        };
        self.with_deferred(resource, defer).flatten().is_some()
    }

    /// Nothing more is deferred until [`Account::allow_deferring`].
    #[inline]
    pub(super) fn post_deferred(&self, resource: Resource) {
        let amount = self.with_deferred(resource, |it| it.replace(NOTHING).amount).unwrap_or(0);
        if amount != 0 {
            self.lineage().for_each(|it| _ = it.used[resource as usize].fetch_add(amount, Relaxed));
        }
    }

    pub(super) fn allow_deferring(&self, resource: Resource) {
        let room_in = |account: &Account| {
            let room = account.ceiling(resource) / DEFERRED_DIVISOR;
            if account.can_spare(resource, room) { room } else { 0 }
        };
        self.with_deferred(resource, |deferred| {
            let room = self.lineage().map(room_in).fold(DEFERRED_MAX, u64::min);
            deferred.set(Deferred { room, ..deferred.get() });
        });
    }
}
