//! Jobs and their lifetimes. Nothing here touches a socket or reads the clock.

mod incidents;
mod job;
mod refusal;

pub use incidents::{GivenUp, Parting};
pub use job::{Charter, Job, JobId};
pub use refusal::{Reason, Refusal};
