//! Which version of each key a connection has fetched. A WAIT for the same version again probably
//! means the next one, which its writer has yet to send.

use std::sync::Arc;

use ahash::HashMap;

use crate::store::{Account, Charge, Resource};

/// Gloo fetches two keys for each peer of each group. This is 1,024 peers in eight groups.
const KEYS_MAX: usize = 1 << 14;
/// An entry of a table that has just doubled.
const KEY_BYTES: usize = 40;

#[derive(Default)]
pub struct Fetched {
    /// By a hash of the key. A collision can at worst cause a needless hold, or miss one.
    versions: HashMap<u64, u64>,
    charge: Option<Charge>,
    overflowed: bool,
}

impl Fetched {
    /// False once a fetch could not be remembered.
    pub fn is_complete(&self) -> bool {
        !self.overflowed
    }

    pub fn version(&self, key: &[u8]) -> Option<u64> {
        self.versions.get(&self.versions.hasher().hash_one(key)).copied()
    }

    pub fn remember(&mut self, key: &[u8], version: u64, account: &Arc<Account>) {
        let hash = self.versions.hasher().hash_one(key);
        if self.versions.contains_key(&hash) || self.make_room(account) {
            self.versions.insert(hash, version);
        } else {
            self.overflowed = true;
        }
    }

    fn make_room(&mut self, account: &Arc<Account>) -> bool {
        let keys = self.versions.len() + 1;
        if self.charge.is_none() {
            self.charge = account.charge(Resource::Bytes, 0).ok();
        }
        let pay = |charge: &mut Charge| charge.resize(keys * KEY_BYTES).is_ok();
        keys <= KEYS_MAX && self.charge.as_mut().is_some_and(pay)
    }
}
