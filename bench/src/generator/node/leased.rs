//! A link as `muster run` makes it: the relay's own code leases the job, dials it and speaks TLS.
//!
//! That code blocks until it has the link, so it runs on tokio's spare threads.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, bail};
use muster_relay::driver::{Link, Redial, open_relay};
use muster_relay::{Clients, LinkError, Relay};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::spawn_blocking;

use super::link::NodeLink;
use crate::generator::task::ThreadState;
use crate::generator::{Dialer, Store};
use crate::sys;

pub struct LeasedLink {
    link: AsyncFd<Link>,
    way_back: Arc<dyn Redial>,
}

impl NodeLink for LeasedLink {
    async fn open(thread: &ThreadState, dialer: Dialer) -> Result<(Self, Relay)> {
        let Store::ToLease { api, name, request } = thread.load.jobs[dialer.job].store.clone()
        else {
            bail!("the job is not one for its nodes to lease");
        };
        let join = move || {
            let (link, attempt) = api.link(&name, request)?;
            anyhow::Ok((open_relay(&link, attempt.user)?, link, attempt.way_back))
        };
        let (relay, link, way_back) = spawn_blocking(join).await??;
        Ok((Self { link: sys::watch(link)?, way_back }, relay))
    }

    fn send(&mut self, relay: &mut Relay) -> Result<bool> {
        Ok(self.link.get_mut().send(relay)?)
    }

    async fn receive(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<()> {
        if !self.link.get_ref().is_readable {
            self.link.ready(Interest::READABLE | Interest::WRITABLE).await?.clear_ready();
        }
        self.receive_now(thread, relay, ranks)
    }

    fn receive_now(
        &mut self,
        _: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<()> {
        let link = self.link.get_mut();
        link.is_readable = true;
        let unwrap = |error: io::Error| error.downcast::<LinkError>();
        link.receive(relay, ranks).map_err(|it| unwrap(it).map_or_else(Error::from, Error::from))
    }

    async fn replace(
        &mut self,
        thread: &ThreadState,
        relay: &mut Relay,
        ranks: &mut impl Clients,
    ) -> Result<bool> {
        let way_back = self.way_back.clone();
        let waited = thread.load.kill.as_ref().map_or(Duration::ZERO, |kill| kill.since_kill());
        let found = spawn_blocking(move || way_back.redial(false, waited)).await?;
        let Some(mut link) = found.map_err(Error::msg)? else { return Ok(false) };
        link.resume(relay, ranks);
        self.link = sys::watch(link)?;
        Ok(true)
    }
}
