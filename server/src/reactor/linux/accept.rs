//! Taking connections from a listener that is ready, for both drivers.
//!
//! io_uring only watches the listener. Its multishot accept loses a connection and reports a false
//! descriptor when the completion queue overflows, on Linux 6.1 before 6.1.79 and on 6.5 to early
//! 6.7 (liburing's bug 1062).

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::Linux;
use crate::reactor::driver::{ACCEPTS_MAX, Events, Flow};

pub enum Backlog {
    Empty,
    NotEmpty,
    /// The reactor wants no more for now.
    Declined,
}

/// An error is for want of a resource. One that concerns a single connection is passed over.
pub fn accept_some(
    socket: BorrowedFd<'_>,
    listener: usize,
    events: &mut impl Events<Linux>,
) -> io::Result<Backlog> {
    use Errno as E;
    for _ in 0..ACCEPTS_MAX {
        let accepted = net::accept_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        match accepted.map(|accepted| events.accepted(listener, accepted)) {
            Ok(Flow::Enough) => return Ok(Backlog::Declined),
            Err(E::AGAIN) => return Ok(Backlog::Empty),
            Err(error @ (E::MFILE | E::NFILE | E::NOBUFS | E::NOMEM | E::INVAL | E::PERM)) => {
                return Err(error.into());
            }
            Ok(Flow::More) | Err(_) => {}
        }
    }
    Ok(Backlog::NotEmpty)
}
