//! How a client connects and how long it waits.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// PyTorch's default, for connecting and for waiting alike.
const RENDEZVOUS_TIMEOUT_DEFAULT: Duration = Duration::from_secs(300);
/// Far above the stalls of a server in a storm, and well below the wait time-out.
const REPLY_TIMEOUT_DEFAULT: Duration = Duration::from_secs(60);

type SocketSetup = dyn Fn(BorrowedFd<'_>, SocketAddr) -> io::Result<()> + Send + Sync;

/// Settings for a connection. Any time-out may be [`Duration::MAX`], for none.
///
/// ```
/// # use std::time::Duration;
/// let options = muster_client::Options::new()
///     .prefix("job-7")
///     .connect_timeout(Duration::from_secs(30))
///     .wait_timeout(Duration::from_secs(600));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) key_prefix: String,
    pub(crate) connect_timeout: Duration,
    pub(crate) wait_timeout: Duration,
    pub(crate) reply_timeout: Duration,
    pub(crate) socket_setup: Option<Arc<SocketSetup>>,
}

impl Options {
    /// No prefix, and the default time-outs.
    pub fn new() -> Self {
        Self {
            // PyTorch's client puts this in front of every key.
            key_prefix: "/".to_owned(),
            connect_timeout: RENDEZVOUS_TIMEOUT_DEFAULT,
            wait_timeout: RENDEZVOUS_TIMEOUT_DEFAULT,
            reply_timeout: REPLY_TIMEOUT_DEFAULT,
            socket_setup: None,
        }
    }

    /// Turns each key into `prefix/key`, as PyTorch's `PrefixStore` does. Calls nest:
    /// `.prefix("a").prefix("b")` matches `PrefixStore("b", PrefixStore("a", store))`.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.key_prefix.extend([prefix, "/"]);
        self
    }

    /// How long to keep trying to connect; 300 s by default. Zero means one attempt. An attempt
    /// allows each of its steps at least a second, so the last one can run over.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long a call may wait for other clients before it fails with
    /// [`Error::TimedOut`](crate::Error::TimedOut); 300 s by default. With zero, a call succeeds
    /// only if it need not wait.
    pub fn wait_timeout(mut self, timeout: Duration) -> Self {
        self.wait_timeout = timeout;
        self
    }

    /// How long the server may stall, when nothing is being waited for, before a call fails with
    /// [`Error::Unresponsive`](crate::Error::Unresponsive); 60 s by default.
    pub fn reply_timeout(mut self, timeout: Duration) -> Self {
        self.reply_timeout = timeout;
        self
    }

    /// Calls `setup` with each new socket and the address it is about to connect to: the place to
    /// bind a source address or turn on keep-alive. An error from it ends the connecting.
    pub fn socket_setup(
        mut self,
        setup: impl Fn(BorrowedFd<'_>, SocketAddr) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.socket_setup = Some(Arc::new(setup));
        self
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("key_prefix", &self.key_prefix)
            .field("connect_timeout", &self.connect_timeout)
            .field("wait_timeout", &self.wait_timeout)
            .field("reply_timeout", &self.reply_timeout)
            .finish_non_exhaustive()
    }
}
