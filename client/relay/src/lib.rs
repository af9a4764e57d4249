//! The per-node relay: local ranks speak PyTorch's protocol to it, and it carries them all to the
//! server over one connection. Internal to Muster; nothing here is a stable interface.

mod core;
pub mod driver;

pub use core::{ClientId, Clients, Fault, LinkError, Relay, read_welcome};
