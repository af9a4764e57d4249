//! Requests, as a client writes them.

use super::{MAGIC, Opcode, STARTUP_KEY};

/// Collects the bytes of a run of requests. It checks no limit: those are the server's.
///
/// ```
/// # use muster_wire::pytorch::Encoder;
/// let bytes = Encoder::default().ping([1, 2, 3, 4]).num_keys().take();
/// assert_eq!(bytes, [13, 1, 2, 3, 4, 7]);
/// ```
#[derive(Debug, Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    key_prefix: Vec<u8>,
}

impl Encoder {
    /// An encoder that puts `key_prefix` in front of every key.
    pub fn with_key_prefix(key_prefix: impl Into<Vec<u8>>) -> Self {
        Self { bytes: Vec::new(), key_prefix: key_prefix.into() }
    }

    pub fn key_prefix(&self) -> &[u8] {
        &self.key_prefix
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Removes and returns the bytes written so far.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// Forgets the bytes written so far, and keeps at most `capacity_max` of their memory.
    pub fn clear(&mut self, capacity_max: usize) {
        self.bytes.clear();
        self.bytes.shrink_to(capacity_max);
    }

    pub fn validate(&mut self) -> &mut Self {
        self.opcode(Opcode::Validate).raw(&MAGIC.to_le_bytes())
    }

    pub fn ping(&mut self, nonce: [u8; 4]) -> &mut Self {
        self.opcode(Opcode::Ping).raw(&nonce)
    }

    /// Adds 1 to [`STARTUP_KEY`], the one key that takes no prefix.
    pub fn startup_add(&mut self) -> &mut Self {
        self.opcode(Opcode::Add).blob(STARTUP_KEY).raw(&1_i64.to_le_bytes())
    }

    pub fn set(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::Set).key(key).blob(value)
    }

    pub fn compare_set(
        &mut self,
        key: impl AsRef<[u8]>,
        expected: impl AsRef<[u8]>,
        desired: impl AsRef<[u8]>,
    ) -> &mut Self {
        self.opcode(Opcode::CompareSet).key(key).blob(expected).blob(desired)
    }

    pub fn get(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::Get).key(key)
    }

    pub fn add(&mut self, key: impl AsRef<[u8]>, delta: i64) -> &mut Self {
        self.opcode(Opcode::Add).key(key).raw(&delta.to_le_bytes())
    }

    pub fn check(&mut self, keys: &[impl AsRef<[u8]>]) -> &mut Self {
        self.opcode(Opcode::Check).keys(keys)
    }

    pub fn wait(&mut self, keys: &[impl AsRef<[u8]>]) -> &mut Self {
        self.opcode(Opcode::Wait).keys(keys)
    }

    pub fn num_keys(&mut self) -> &mut Self {
        self.opcode(Opcode::NumKeys)
    }

    pub fn delete_key(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::DeleteKey).key(key)
    }

    pub fn append(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::Append).key(key).blob(value)
    }

    pub fn multi_get(&mut self, keys: &[impl AsRef<[u8]>]) -> &mut Self {
        self.opcode(Opcode::MultiGet).keys(keys)
    }

    pub fn multi_set(&mut self, pairs: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> &mut Self {
        self.opcode(Opcode::MultiSet).size(pairs.len());
        pairs.iter().fold(self, |encoder, (key, value)| encoder.key(key).blob(value))
    }

    pub fn cancel_wait(&mut self) -> &mut Self {
        self.opcode(Opcode::CancelWait)
    }

    pub fn queue_push(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::QueuePush).key(key).blob(value)
    }

    pub fn queue_pop(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::QueuePop).key(key)
    }

    pub fn queue_len(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.opcode(Opcode::QueueLen).key(key)
    }

    pub fn list_keys(&mut self) -> &mut Self {
        self.opcode(Opcode::ListKeys)
    }

    pub fn barrier(&mut self, key: impl AsRef<[u8]>, world_size: i64) -> &mut Self {
        self.opcode(Opcode::Barrier).key(key).raw(&world_size.to_le_bytes())
    }

    fn opcode(&mut self, opcode: Opcode) -> &mut Self {
        self.raw(&[opcode as u8])
    }

    fn keys(&mut self, keys: &[impl AsRef<[u8]>]) -> &mut Self {
        keys.iter().fold(self.size(keys.len()), Self::key)
    }

    fn key(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        let key = key.as_ref();
        self.size(self.key_prefix.len() + key.len());
        self.bytes.extend_from_slice(&self.key_prefix);
        self.raw(key)
    }

    fn blob(&mut self, blob: impl AsRef<[u8]>) -> &mut Self {
        let blob = blob.as_ref();
        self.size(blob.len()).raw(blob)
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.raw(&(size as u64).to_le_bytes())
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }
}
