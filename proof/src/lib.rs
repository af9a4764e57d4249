//! The simulator, and the properties that seeded tests and the fuzzer share. Internal to Muster;
//! `docs/internals/proof.md` says what they show.
#![cfg(feature = "test-support")]

pub mod node;
pub mod pool;
pub mod properties;
pub mod server;
pub mod simulator;
pub mod standby;
