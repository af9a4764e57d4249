//! Which port a leased job gets.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::JobError;

/// When tenants share the server, the last eighth of the ports is not for one that has over half.
const RESERVE_DIVISOR: usize = 8;

pub struct Ports {
    /// Ports from outside it can be inherited, and are never dealt again.
    pub(super) range: RangeInclusive<u16>,
    pub(super) total: usize,
    pub(super) rest: Duration,
    pub(super) free: VecDeque<u16>,
    /// Some clients retry for ever, and must not land in whichever job has their port next.
    pub(super) resting: VecDeque<Resting>,
    /// By tenant: its ports in use and at rest.
    pub(super) held: BTreeMap<String, usize>,
}

pub(super) struct Resting {
    pub port: u16,
    pub tenant: String,
    pub until: Instant,
}

impl Ports {
    /// Deals from a random offset, so that a restarted server does not repeat its predecessor.
    pub fn new(range: RangeInclusive<u16>, rest: Duration) -> Self {
        let mut free: VecDeque<_> = range.clone().collect();
        free.rotate_left(fastrand::usize(0..=free.len()));
        Self {
            range,
            total: free.len(),
            rest,
            free,
            resting: VecDeque::new(),
            held: BTreeMap::new(),
        }
    }

    /// Returns what `bind` gave for the first free port that no other program has.
    pub fn take<T>(
        &mut self,
        tenant: &str,
        is_shared: bool,
        now: Instant,
        mut bind: impl FnMut(u16) -> io::Result<T>,
    ) -> Result<T, JobError> {
        self.wake_rested(now);
        let held = self.held.get(tenant).copied().unwrap_or(0);
        if is_shared && self.free.len() * RESERVE_DIVISOR < self.total && held * 2 > self.total {
            return Err(JobError::Quota(format!(
                "ports are short, and this tenant's live and recent jobs have {held} of {}",
                self.total
            )));
        }
        for _ in 0..self.free.len() {
            self.free.rotate_left(1);
            let Some(&port) = self.free.back() else { break };
            match bind(port) {
                Ok(bound) => {
                    self.free.pop_back();
                    self.held.insert(tenant.into(), held + 1);
                    return Ok(bound);
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => {
                    return Err(JobError::Unavailable(format!("cannot open port {port}: {error}")));
                }
            }
        }
        let (resting, elsewhere) = (self.resting.len(), self.free.len());
        Err(JobError::Unavailable(format!(
            "none of the {} job ports is free: {} have jobs, {resting} are resting after one, and \
             other programs have {elsewhere}; widen job_ports or shorten port_rest",
            self.total,
            self.total.saturating_sub(resting + elsewhere)
        )))
    }

    pub fn give_back(&mut self, port: u16, tenant: &str, now: Instant) {
        self.resting.push_back(Resting { port, tenant: tenant.into(), until: now + self.rest });
    }

    pub fn free(&mut self, now: Instant) -> usize {
        self.wake_rested(now);
        self.free.len()
    }

    fn wake_rested(&mut self, now: Instant) {
        while let Some(rested) = self.resting.pop_front_if(|resting| resting.until <= now) {
            self.free.extend(Some(rested.port).filter(|port| self.range.contains(port)));
            self.held.entry(rested.tenant).and_modify(|held| *held -= 1);
        }
    }
}
