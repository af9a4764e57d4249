//! The primitives behind the wait claim and the mailbox. `tests/loom.rs` compiles those two files
//! against loom's versions of these names.

pub use std::sync::Mutex;
pub use std::sync::atomic::AtomicU32;
