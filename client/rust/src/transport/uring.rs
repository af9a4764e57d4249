//! A tokio-uring socket. The kernel finishes an operation whether or not its future is dropped, so
//! the futures are kept here and the next call resumes them.

use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use socket2::Socket;
use tokio::time;
use tokio_uring::BufResult;
use tokio_uring::net::TcpStream;

use super::tokio::Tokio;
use super::{Moved, Runtime, Transport, receive_bytes};

/// The kernel must own what it sends, so a request is copied, this much at a time.
const SEND_BYTES_MAX: usize = 256 << 10;

type InFlight = Pin<Box<dyn Future<Output = BufResult<usize, Vec<u8>>>>>;

/// Runs an [`AsyncClient`](crate::AsyncClient) on tokio-uring. The client stays on its thread, and
/// must be dropped before its runtime is.
///
/// ```no_run
/// use muster_client::{AsyncClient, Options, Uring};
///
/// tokio_uring::start(async {
///     let mut store = AsyncClient::<Uring>::connect("127.0.0.1:29500", &Options::new()).await?;
///     store.barrier("started", 8).await
/// })?;
/// # Ok::<(), muster_client::Error>(())
/// ```
pub struct Uring {
    stream: Rc<TcpStream>,
    sending: Option<InFlight>,
    receiving: Option<InFlight>,
}

impl Runtime for Uring {}

impl Transport for Uring {
    async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
        Tokio::resolve(address).await
    }

    async fn connect(socket: Socket, peer: SocketAddr, timeout: Duration) -> io::Result<Self> {
        // tokio-uring's own connect takes no prepared socket and cannot be cancelled.
        let stream = Tokio::connect(socket, peer, timeout).await?.0.into_std()?;
        // On a non-blocking socket, older kernels fail an operation rather than wait.
        stream.set_nonblocking(false)?;
        Ok(Self { stream: Rc::new(TcpStream::from_std(stream)), sending: None, receiving: None })
    }

    async fn sleep(pause: Duration) {
        Tokio::sleep(pause).await;
    }

    async fn send(&mut self, bytes: &[u8], timeout: Duration) -> Moved {
        let sending = self.sending.get_or_insert_with(|| {
            let piece = bytes[..bytes.len().min(SEND_BYTES_MAX)].to_vec();
            Box::pin(self.stream.write(piece).submit())
        });
        let (sent, _) = time::timeout(timeout, sending).await.ok()?;
        self.sending = None;
        Some(sent)
    }

    async fn receive(&mut self, inbox: &mut Vec<u8>, timeout: Duration) -> Moved {
        let receiving = self.receiving.get_or_insert_with(|| {
            let (stream, buffer) = (self.stream.clone(), Vec::with_capacity(receive_bytes(inbox)));
            Box::pin(async move { stream.read(buffer).await })
        });
        let (received, buffer) = time::timeout(timeout, receiving).await.ok()?;
        self.receiving = None;
        inbox.extend_from_slice(&buffer);
        Some(received)
    }
}

impl Drop for Uring {
    /// An operation in flight is made to complete. It holds the socket open, and as its runtime
    /// ends, tokio-uring would free the buffer before it cancels the operation.
    fn drop(&mut self) {
        let how = match (&self.sending, &self.receiving) {
            (Some(_), _) => Shutdown::Both,
            (None, Some(_)) => Shutdown::Read,
            (None, None) => return,
        };
        // This fails only if the connection has ended, which completes the operation too.
        let _ = self.stream.shutdown(how);
    }
}

impl fmt::Debug for Uring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uring").finish_non_exhaustive()
    }
}
