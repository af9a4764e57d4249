//! Why a command failed, and the exit status that says so.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Other = 1,
    Usage = 2,
    NotFound = 3,
    Denied = 4,
    Conflict = 5,
    Quota = 6,
    /// The only kind that the same request may overcome unaided.
    Unavailable = 7,
    JobsRemain = 8,
    // As `env` and `timeout` number them, clear of the statuses that commands tend to use.
    Launcher = 125,
    CommandUnusable = 126,
    CommandNotFound = 127,
}

#[derive(Debug)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
    /// The server shed the request, and did nothing about it.
    pub is_overload: bool,
}

impl Kind {
    /// Of a failure in the relay's process.
    pub fn with_status(status: u8) -> Self {
        let kinds = [Self::Usage, Self::NotFound, Self::Denied, Self::Conflict, Self::Quota];
        let mut kinds = kinds.into_iter().chain([Self::Unavailable]);
        kinds.find(|&kind| kind as u8 == status).unwrap_or(Self::Other)
    }

    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { kind: self, message: message.into(), is_overload: false }
    }
}

impl Failure {
    pub fn other(cause: impl ToString) -> Self {
        Kind::Other.because(cause.to_string())
    }

    pub fn overload(message: String) -> Self {
        Self { kind: Kind::Unavailable, message, is_overload: true }
    }

    /// Under `run`, the low statuses belong to the command.
    pub fn of_the_launcher(self) -> Self {
        match self.kind {
            Kind::CommandUnusable | Kind::CommandNotFound => self,
            _ => Kind::Launcher.because(self.message),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
