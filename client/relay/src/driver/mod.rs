//! The relay as a process: the sockets around the core, and how launchers share it.
//!
//! ```text
//! launchers --- abstract Unix socket ---+
//!                                       +--- one event loop --- link --- musterd
//! ranks ------- 127.0.0.1 -- acceptor --+
//!                               |       |
//!          a thread that reads /proc    |
//! other hosts - MASTER_PORT ------------+
//! ```

mod acceptor;
mod buffer;
mod connection;
mod control;
mod join;
mod launchers;
mod link;
pub mod owner;
mod pending;
mod public;
pub mod rank;
mod ranks;
mod serve;
mod stalls;
mod stand_in;
mod tls;
mod uplink;

pub use control::{Departure, JoinRequest, MasterRole};
pub use join::{Delay, JoinError, Joined, Linked};
pub use launchers::claim_pause;
pub use link::{DialError, Link};
pub use pending::PendingLaunchers;
pub use public::ask_which_job;
pub use serve::{Attempt, open_relay, serve};
pub use tls::Trust;
pub use uplink::{Redial, redial_pauses};

use mio::Token;

/// What an event is about.
#[derive(Clone, Copy)]
enum Source {
    Link,
    /// The ranks' listener, or the thread that says who they are.
    Acceptor,
    LaunchersListener,
    PublicListener,
    Launcher(usize),
    PublicCaller(usize),
    Rank(usize),
}

impl From<Source> for Token {
    fn from(source: Source) -> Self {
        Self(match source {
            Source::Link => 0,
            Source::Acceptor => 1,
            Source::LaunchersListener => 2,
            Source::PublicListener => 3,
            Source::Launcher(key) => 4 + 3 * key,
            Source::PublicCaller(key) => 5 + 3 * key,
            Source::Rank(key) => 6 + 3 * key,
        })
    }
}

impl From<Token> for Source {
    fn from(Token(number): Token) -> Self {
        match number {
            0 => Self::Link,
            1 => Self::Acceptor,
            2 => Self::LaunchersListener,
            3 => Self::PublicListener,
            _ => {
                [Self::Launcher, Self::PublicCaller, Self::Rank][(number - 4) % 3]((number - 4) / 3)
            }
        }
    }
}

/// A line for the user, through the launcher of `rank` if that is known.
struct UserMessage {
    rank: Option<u32>,
    text: String,
}

fn host_name() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().into()
}

fn would_block(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::WouldBlock
}
