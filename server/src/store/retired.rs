//! A store that has been replaced, and is waiting to be freed off the reactors.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Store;

/// Its keys stay charged until it is freed. So an account that is about to refuse a charge frees it
/// first: a pause is better than a launch that fails for the keys of the one before.
pub struct Retired(Mutex<Option<Arc<Store>>>);

impl Retired {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        let account = store.account.clone();
        let retired = Arc::new(Self(Mutex::new(Some(store))));
        account.note_retired(&retired);
        retired
    }

    /// Returns only once the store is freed, also if another thread has begun that.
    pub fn free(&self) {
        *self.0.lock() = None;
    }
}
