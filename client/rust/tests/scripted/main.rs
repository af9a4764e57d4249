//! The client against a scripted server, which can force the races and faults that a real one
//! produces only by chance.

mod asynchronous;
mod blocking;
mod connecting;
mod peer;
