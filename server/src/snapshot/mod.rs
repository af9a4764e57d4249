//! The state that one process hands to the next. `docs/internals/formats.md` has its form. A
//! journal's checkpoint is one job of it.
//!
//! These types are the format, and later releases must keep reading it. So they are not the types
//! that the server works with, and no stored name may change. A new field needs
//! `#[serde(default)]`. If a reader would go wrong by ignoring it, it also needs a new [`FORMAT`].

mod attendance;
mod clock;
mod connection;
mod incidents;
mod job;
mod launchers;
mod options;
mod protocols;
mod session;
mod store;

use std::io::{self, Read, Write};

pub use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use attendance::*;
pub use clock::{Clock, Moment, WallTime};
pub use connection::*;
pub use incidents::*;
pub use job::*;
pub use launchers::*;
pub use protocols::*;
pub use session::*;
pub use store::*;

/// What this release writes.
pub const FORMAT: u32 = 2;
pub const FORMATS_READ: [u32; 2] = [1, FORMAT];

/// A place in the list of descriptors that travels with the snapshot.
pub type Descriptor = usize;

/// Why a state cannot be saved or restored.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(pub &'static str);

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub admin: Descriptor,
    /// An epoll instance that lists, in order, the connections on which bytes have arrived since
    /// reading stopped. Each event carries a [`Connection::arrival_tag`].
    pub arrivals: Descriptor,
    pub tenants: Vec<Tenant>,
    pub leases: Vec<LiveJob>,
    /// Each tenant's oldest first.
    pub history: Vec<EndedJob>,
    pub resting_ports: Vec<RestingPort>,
    #[serde(default)]
    pub is_draining: bool,
    #[serde(default)]
    pub membership: Option<Membership>,
}

/// Who the server is in its pool, and whom it can ask if etcd is away.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    pub id: String,
    pub servers: Vec<PoolServer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PoolServer {
    pub id: String,
    pub url: String,
}

impl Snapshot {
    pub fn write(&self, to: impl Write) -> io::Result<()> {
        write(self, to)
    }

    pub fn read(from: impl Read) -> io::Result<Self> {
        read(from)
    }
}

/// Of any part of a snapshot.
pub fn write(part: &impl Serialize, to: impl Write) -> io::Result<()> {
    let mut encoder = rmp_serde::Serializer::new(to).with_struct_map().with_human_readable();
    part.serialize(&mut encoder).map_err(|error| match error {
        rmp_serde::encode::Error::InvalidValueWrite(error) => error.into(),
        other => io::Error::other(other),
    })
}

pub fn read<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    let mut decoder = rmp_serde::Deserializer::new(from).with_human_readable();
    T::deserialize(&mut decoder).map_err(io::Error::other)
}
