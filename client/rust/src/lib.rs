//! A client for Muster, and for the TCPStore server of PyTorch.
//!
//! ```
//! use muster_client::{Client, Error, Options};
//! use std::time::Duration;
//!
//! # let server = musterd::Server::start(musterd::Settings::ephemeral())?;
//! # let address = &server.job_addresses()[0].to_string();
//! let mut store = Client::connect(address, &Options::new().prefix("job-7"))?;
//! store.set("rank/0", "10.0.0.1:4000")?;
//! assert_eq!(store.get("rank/0")?, b"10.0.0.1:4000");
//!
//! store.set_wait_timeout(Duration::from_millis(10));
//! assert!(matches!(store.get("rank/1"), Err(Error::TimedOut)));
//! assert_eq!(store.add("arrived", 1)?, 1); // The connection is still good.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Type | Runs on | Cargo feature |
//! |---|---|---|
//! | [`Client`] | the calling thread | |
//! | [`AsyncClient<Tokio>`](AsyncClient) | tokio | `tokio`, on by default |
//! | [`AsyncClient<Uring>`](AsyncClient) | tokio-uring, on Linux | `tokio-uring` |
//!
//! A client is one connection and makes one call at a time. Keys and values are bytes, and a key
//! names the same entry as it does for a PyTorch client.

#![warn(missing_docs)]

mod backoff;
mod blocking;
mod client;
mod connection;
mod dial;
mod error;
mod options;
mod session;
mod transport;

pub use blocking::Client;
pub use client::AsyncClient;
pub use error::Error;
pub use options::Options;
pub use transport::Runtime;
#[cfg(feature = "tokio")]
pub use transport::tokio::Tokio;
#[cfg(all(feature = "tokio-uring", target_os = "linux"))]
pub use transport::uring::Uring;
