//! Upgrading in place: one process hands its sockets and its state to the next.
//! `docs/internals/formats.md` gives the conversation, and `snapshot` the state.
//!
//! Until the commit every socket is the old process's, and any failure leaves it as it was. After
//! the commit every socket is the new one's.

pub mod channel;
mod predecessor;
mod successor;
mod supervisor;
mod upgrader;

pub use predecessor::Predecessor;
pub use upgrader::{UpgradeError, Upgrader};

/// Tells a new process that its standard input leads to the old one.
const VARIABLE: &str = "MUSTERD_HANDOVER";
const VERSION: &str = env!("CARGO_PKG_VERSION");
