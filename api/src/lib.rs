//! The JSON of `docs/reference/api.md`, for the server, its pool and its clients alike.
//!
//! Writers and readers may be of different releases. So a new field needs a default, a reply's
//! unknown fields are no error, and words such as `state` stay text, since servers may add to them.

mod hosts;
mod job;
mod replies;
mod requests;
mod roster;
mod selection;
mod status;
mod timeline;
mod timestamp;
mod token_hint;

pub use hosts::{HostFault, HostList, HostRecord};
pub use job::{
    AboutJob, FAILED, Failure, Job, LinkTerms, Options, SUCCEEDED, UNPROTECTED, bracketed,
    full_name, split_full_name, split_round,
};
pub use replies::{
    Diagnosis, Drain, Dropped, ErrorDetail, ErrorReply, Exit, JobList, Line, OVERLOAD_PAUSE,
    Process, Upgraded,
};
pub use requests::{JobRequest, LaunchRequest, UpgradeRequest};
pub use roster::{Grid, RankGroup, Roster, RosterHost};
pub use selection::{Only, Selection, Sort};
pub use status::{ServerStatus, Status, TenantStatus, Usage};
pub use timeline::{CurvePoint, SlowHost, Timeline};
pub use timestamp::Timestamp;
pub use token_hint::TokenHint;
