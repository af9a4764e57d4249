//! The bootstrap root of rocSHMEM, MSCCL++ and NCCL. A connection brings one check-in, and the
//! answer goes out later on a connection of our own. The rings themselves are kept by the job.

pub mod communicators;
pub mod failures;
mod handover;
mod state;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use muster_wire::bootstrap::decode;
use muster_wire::fit::{Fit, all, byte_at, bytes_at};
use parking_lot::Mutex;

use super::client::Progress;
use super::{Context, Dial, Dialect, Effect, Operation, Role, Step};
use crate::jobs::{Job, ProtocolState, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Saver};
use communicators::Communicators;

/// A connection whose check-in is not yet whole.
pub struct Bootstrap;

impl Dialect for Bootstrap {
    const PINS: &[Protocol] = &[Protocol::Bootstrap];
    const ROLE: Role = Role::OneRequest;
    type Saved = saved::Bootstrap;

    /// Any 8 bytes, which come in one piece, then the socket type and the length of a check-in.
    fn recognise(first: &[u8]) -> Fit {
        if first.len() < 8 {
            return Fit::Possible;
        }
        all([
            bytes_at(first, 8, &[1, 0, 0, 0]),
            byte_at(first, 12, 1..=255),
            bytes_at(first, 13, &[0; 3]),
        ])
    }

    fn job_state() -> Option<Box<dyn ProtocolState>> {
        Some(Box::<Mutex<Communicators>>::default())
    }

    fn open(_: &Context<'_>) -> Self {
        Self
    }

    /// Serves the connection's check-in once it is whole, and closes the connection.
    fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
        let Some((check_in, bytes)) = decode(input)? else { return Ok(Step::Idle) };
        let (rank, to) = (check_in.rank, check_in.dial_back);
        if let Some(objection) = objection(to, cx.peer.ip(), &cx.job.spec.options.networks) {
            return Err(Refusal::DialBack(format!("rank {rank} listens at {to}, {objection}")));
        }
        let dial = |to, message| {
            cx.budget.spend(2);
            cx.effects.socket.push(Effect::Dial(Dial { to, message }));
        };
        communicators::check_in(cx.job, &check_in, cx.now, dial)?;
        cx.effects.socket.push(Effect::Close);
        Ok(Step::served(Operation::CheckIn, bytes))
    }

    fn leave(&mut self, _: Option<&Refusal>, _: &mut Context<'_>) -> Progress<()> {
        Progress::Done(())
    }

    fn save(&self, _: &mut Saver) -> Result<Self::Saved, Unfit> {
        Ok(saved::Bootstrap {})
    }

    fn restore(_: Self::Saved, _: &Job, _: Address, _: &mut Loader) -> Result<Self, Unfit> {
        Ok(Self)
    }
}

/// Why a client at `peer` may not have the server dial `to`. The address is only its claim.
fn objection(to: SocketAddr, peer: IpAddr, networks: &[IpNet]) -> Option<&'static str> {
    let host = to.ip();
    // A tenant chooses its own networks, so they must not open up what only the server can reach.
    let is_out_of_bounds = match host {
        _ if host.is_loopback() => !peer.is_loopback(),
        IpAddr::V4(ip) => ip.octets()[0] == 0 || ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unspecified() || ip.is_unicast_link_local(),
    };
    if to.port() == 0 || host.is_multicast() || (is_out_of_bounds && host != peer) {
        Some("which cannot be a rank's address as the server sees it")
    } else if host != peer && !networks.iter().any(|network| network.contains(&host)) {
        Some("which is neither the address that it came from nor in the job's networks")
    } else {
        None
    }
}
