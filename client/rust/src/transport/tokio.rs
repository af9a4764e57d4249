//! A tokio socket. Its reads and writes have no effect unless they complete.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time;

use super::{Moved, Runtime, Transport, receive_bytes, refuse_self_connection};

/// Runs an [`AsyncClient`](crate::AsyncClient) on tokio, which must have I/O and time enabled.
/// The client and its futures are `Send`.
///
/// ```
/// use muster_client::{AsyncClient, Options, Tokio};
///
/// # let server = musterd::Server::start(musterd::Settings::ephemeral())?;
/// # let address = &server.job_addresses()[0].to_string();
/// # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
/// let mut reader = AsyncClient::<Tokio>::connect(address, &Options::new()).await?;
/// let mut writer = AsyncClient::<Tokio>::connect(address, &Options::new()).await?;
///
/// let id = tokio::spawn(async move { reader.get("id").await });
/// writer.set("id", "4f2a").await?;
/// assert_eq!(id.await??, b"4f2a");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// # })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Tokio(pub(super) TcpStream);

impl Runtime for Tokio {}

impl Transport for Tokio {
    async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(lookup_host(address).await?.collect())
    }

    async fn connect(socket: Socket, peer: SocketAddr, timeout: Duration) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let socket = TcpSocket::from_std_stream(socket.into());
        let stream = time::timeout(timeout, socket.connect(peer)).await??;
        refuse_self_connection(stream.local_addr()?, peer)?;
        Ok(Self(stream))
    }

    async fn sleep(pause: Duration) {
        time::sleep(pause).await;
    }

    async fn send(&mut self, bytes: &[u8], timeout: Duration) -> Moved {
        time::timeout(timeout, self.0.write(bytes)).await.ok()
    }

    async fn receive(&mut self, inbox: &mut Vec<u8>, timeout: Duration) -> Moved {
        inbox.reserve(receive_bytes(inbox));
        time::timeout(timeout, self.0.read_buf(inbox)).await.ok()
    }
}
