//! Upgrading in place, always with the real binary on both sides unless the test is of a new one
//! that misbehaves.

mod dialects;
mod failures;
mod in_flight;
mod jobs;
mod refusals;
mod sample;
mod site;
mod supervision;
