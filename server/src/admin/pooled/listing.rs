//! `GET /v1/jobs` in a pool: every server's jobs, as one list.

use std::cmp::Reverse;
use std::collections::HashSet;

use muster_api::{Job, JobList};

use super::PoolRequest;
use super::peers::has_moved;
use crate::admin::reply::{Answer, Reply};
use crate::pool::Outage;
use crate::server::FairQueue;

impl PoolRequest<'_> {
    pub(super) async fn list(&self, merges: &FairQueue) -> Answer {
        let _permit = merges.acquire().await;
        let answers = self.member.ask_all(self.member.others().await, &self.copy());
        let here = self.answer_here().await;
        let Ok(JobList { mut jobs, .. }) = here.parse() else { return Err(here) };
        let mut gaps = Vec::from_iter(self.member.gap_before_joining());
        for (server, answer) in answers.join_all().await {
            match answer.and_then(|it| {
                Reply::relayed(it).parse::<JobList>().map_err(|cause| server.failed(cause))
            }) {
                Ok(theirs) => jobs.extend(theirs.jobs),
                Err(outage) => gaps.push(outage.to_string()),
            }
        }
        jobs.retain(|job| !has_moved(job));
        if self.call.query.lists_ended()
            && let Err(outage) = self.add_lost(&mut jobs).await
        {
            gaps.push(format!("lost jobs are unknown while {outage}"));
        }
        jobs.sort_by_cached_key(|Job { ended_at, name, tenant, host, .. }| {
            (ended_at.is_some(), Reverse(*ended_at), name.clone(), tenant.clone(), host.clone())
        });
        self.call.query.selection().apply(&mut jobs);
        Ok(Reply::ok(&JobList { jobs, gaps: Some(gaps) }))
    }

    /// A server that has come back knows better how its own jobs ended.
    async fn add_lost(&self, jobs: &mut Vec<Job>) -> Result<(), Outage> {
        let lost = self.member.lost_jobs(None).await?.into_iter().map(|lost| lost.attempt.job);
        let listed: HashSet<_> = jobs.iter().map(|job| job.id.clone()).collect();
        jobs.extend(
            lost.filter(|job| self.call.caller.sees(&job.tenant) && !listed.contains(&job.id)),
        );
        Ok(())
    }
}
