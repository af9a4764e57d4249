//! Telling a late launcher of the present attempt from the first launcher of the next.
//!
//! A rank that comes twice shows a relaunch. A new rank shows nothing, and a killed launcher's hold
//! looks live until it lapses. So a launcher is let in only once another has been heard from since
//! it began to ask, which no dead one can be.

use std::time::{Duration, Instant};

use super::JobError;
use super::lease::Lease;
use super::request::HoldRequest;

/// Launchers that leave a newcomer waiting for this long are dead. Ours renew every 20 s at least.
pub(super) const SILENCE_MAX: Duration = Duration::from_secs(30);

impl Lease {
    /// Whether `hold` belongs to a later launch than the job's, which must not see its keys. An
    /// error says to ask again.
    pub(super) fn is_relaunched_by(
        &mut self,
        hold: &HoldRequest,
        now: Instant,
    ) -> Result<bool, JobError> {
        // XGBoost's workers train with no connection, so only their launchers show that they live.
        let is_training = self.holds.count() > 0 && self.job.tracker().needed_until().is_some();
        let is_vacant = self.job.vacant_since().is_some() && !is_training;
        let rival = self.holds.rival_of(hold);
        let is_repeat = rival.is_some();
        // After a launcher that finished in good order, its peers may be finishing too.
        let rival_remains = rival.is_some_and(|rival| self.holds.remembers(rival));
        if is_vacant && (rival_remains || self.holds.all_gone().is_some()) {
            return Ok(true);
        }
        // With no rank, it is an onlooker or an elastic agent, which is there to join what runs.
        let joins_what_runs = hold.rank.is_none() && !is_vacant;
        if joins_what_runs || !self.holds.is_stranger(hold) {
            return if is_repeat && !is_vacant {
                Err(self.rank_taken(hold))
            } else {
                Ok(is_repeat)
            };
        }
        if !is_repeat && self.holds.heard_within(hold.waited(), now) {
            return Ok(false);
        }
        if self.holds.listen(now) >= SILENCE_MAX && is_vacant {
            return Ok(true);
        }
        Err(match is_repeat {
            true => self.rank_taken(hold),
            false => JobError::Unconfirmed(format!(
                "the job {} awaits a sign of life from its launchers, which may have been killed",
                self.job.name()
            )),
        })
    }

    pub(super) fn rank_taken(&self, hold: &HoldRequest) -> JobError {
        JobError::RankTaken(format!(
            "the job {} is running and has a rank {} already; end it or use another name",
            self.job.name(),
            hold.rank.unwrap_or_default()
        ))
    }
}
