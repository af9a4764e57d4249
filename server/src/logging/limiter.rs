//! How often one place in the code may log, so that a storm of one event cannot bury the rest.

use std::collections::HashMap;
use std::hash::Hash;
use std::mem;
use std::time::{Duration, Instant};

/// Lines in a row: enough to show every rank of a small job failing.
pub(super) const BURST_LINES: u32 = 50;
/// After the burst, five lines a second.
const LINE_INTERVAL: Duration = Duration::from_millis(200);

/// Holds an entry for each call site that has logged, so the program's text bounds its size.
pub(super) struct Limiter<Site>(HashMap<Site, Allowance>);

struct Allowance {
    /// When the whole burst is available again. Each line moves it one interval later.
    restored_at: Instant,
    suppressed: u64,
}

impl<Site> Default for Limiter<Site> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<Site: Clone + Eq + Hash> Limiter<Site> {
    pub(super) fn admit(&mut self, site: Site, now: Instant) -> bool {
        let allowance = self.0.entry(site).or_insert(Allowance { restored_at: now, suppressed: 0 });
        let restored_at = allowance.restored_at.max(now) + LINE_INTERVAL;
        if restored_at > now + LINE_INTERVAL * BURST_LINES {
            allowance.suppressed += 1;
            return false;
        }
        allowance.restored_at = restored_at;
        true
    }

    /// The lines that each site lost since the last call.
    pub(super) fn take_suppressed(&mut self) -> Vec<(Site, u64)> {
        let sites = self.0.iter_mut().filter(|(_, allowance)| allowance.suppressed > 0);
        sites
            .map(|(site, allowance)| (site.clone(), mem::take(&mut allowance.suppressed)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_site_gets_a_burst_and_then_a_trickle() {
        let mut limiter = Limiter::default();
        let start = Instant::now();
        let mut admitted_of_100 = |site, seconds| {
            (0..100).filter(|_| limiter.admit(site, start + Duration::from_secs(seconds))).count()
        };
        assert_eq!(admitted_of_100("noisy", 0), 50);
        assert_eq!(admitted_of_100("noisy", 1), 5);
        assert_eq!(admitted_of_100("other", 1), 50);
        assert_eq!(admitted_of_100("noisy", 3600), 50);

        let mut suppressed = limiter.take_suppressed();
        suppressed.sort_unstable();
        assert_eq!(suppressed, [("noisy", 195), ("other", 50)]);
        assert_eq!(limiter.take_suppressed(), []);
    }
}
