//! A server on threads of this process.

use std::net::SocketAddr;
use std::process::Command;

use musterd::reactor::Quiesced;
use musterd::settings::IoChoice;
use musterd::{Server, Settings};
use parking_lot::{Condvar, Mutex};

use super::{Admin, Client, io_uring_works};

pub const REACTORS: usize = 3;
/// A test may hold about 220 descriptors, both ends counted. This many at once fit the usual limit
/// of 1,024 open files, however many cores the host has.
const TESTS_AT_ONCE_MAX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    AtHome,
    /// Connections are dealt out in rotation, so two that open in a row are on different reactors.
    Spread,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub io: IoChoice,
    pub layout: Layout,
}

impl Setup {
    pub fn run(self, test: fn(Self)) {
        let _seat = Seat::take();
        if self.io != IoChoice::Uring || io_uring_works() {
            test(self);
        }
    }

    pub fn spread_after(self) -> usize {
        if self.layout == Layout::Spread { 0 } else { usize::MAX }
    }

    /// The real binary on this driver.
    pub fn command(self, flags: &[&str]) -> Command {
        let mut command = super::musterd(flags);
        command.args(["--io", &format!("{:?}", self.io).to_lowercase()]);
        command
    }

    pub fn start(self) -> TestServer {
        self.start_with(|_| {})
    }

    pub fn start_with(self, adjust: impl FnOnce(&mut Settings)) -> TestServer {
        let spread_after = self.spread_after();
        let mut settings =
            Settings { io: self.io, reactors: REACTORS, spread_after, ..Settings::ephemeral() };
        adjust(&mut settings);
        let server = Server::start(settings).unwrap();
        TestServer { admin: Admin(server.admin_address()), server }
    }
}

pub struct TestServer {
    pub server: Server,
    pub admin: Admin,
}

impl TestServer {
    /// Of the first standing job.
    pub fn address(&self) -> SocketAddr {
        self.server.job_addresses()[0]
    }

    pub fn rank(&self) -> Client {
        Client::join(self.address())
    }

    pub fn ranks<const N: usize>(&self) -> [Client; N] {
        std::array::from_fn(|_| self.rank())
    }

    /// Stops every reactor until the result is dropped, so that input piles up in the kernel.
    pub fn freeze(&self) -> [Quiesced; REACTORS] {
        std::array::from_fn(|reactor| self.server.reactors().quiesce(reactor).unwrap())
    }
}

static SEATS_TAKEN: Mutex<usize> = Mutex::new(0);
static SEAT_FREED: Condvar = Condvar::new();

struct Seat;

impl Seat {
    fn take() -> Self {
        let mut taken = SEATS_TAKEN.lock();
        SEAT_FREED.wait_while(&mut taken, |taken| *taken >= TESTS_AT_ONCE_MAX);
        *taken += 1;
        Self
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        *SEATS_TAKEN.lock() -= 1;
        SEAT_FREED.notify_one();
    }
}
