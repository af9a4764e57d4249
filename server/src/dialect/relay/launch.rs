//! What a link says of its node's launchers, and what it is told.

use std::net::SocketAddr;

use muster_wire::relay::{NO_WAIT, Notice, Report, Verdict};

use super::session::NodeSession;
use super::stalls;
use super::transcript::Transcript;
use crate::dialect::{Context, Effect};
use crate::jobs::Refusal;

/// The tag of a wake-up that says that there are notices. No wait has it.
pub const NOTICES: u32 = NO_WAIT;

/// Returns whether the journal needs the report.
pub fn serve(
    report: Report,
    session: &mut NodeSession,
    cx: &mut Context<'_>,
) -> Result<bool, Refusal> {
    let mut is_lasting = !matches!(report, Report::Alive(_) | Report::Admit(_));
    let (job, is_used, link_id) = (cx.job, cx.job.is_used(), session.link_id);
    let (mut launchers, wakes) = (job.launchers(), &mut cx.effects.wakes);
    let (earlier_wakes, mut answer, mut claimed) = (wakes.len(), None, None);
    match report {
        Report::User(user) => launchers.set_user(link_id, &user)?,
        Report::Hosts(hosts) => launchers.add_hosts(link_id, &hosts)?,
        Report::Claim { launcher, claim, asks } => {
            let verdict = launchers.claim(
                (link_id, launcher),
                (claim, job.asks_that_count(asks, cx.now)),
                is_used,
                &job.account,
                wakes,
            )?;
            is_lasting = matches!(verdict, Verdict::Granted(_));
            let is_duplicate = verdict == Verdict::Taken { has_succeeded: false };
            claimed = claim.rank.filter(|_| is_lasting || is_duplicate).zip(Some(is_duplicate));
            answer = Some(Notice::Verdict { launcher, verdict });
        }
        Report::Release { launcher, exit } => {
            launchers.release(link_id, launcher, exit, is_used, cx.now);
            let is_last = launchers.count() == 0;
            answer = Some(Notice::Released { launcher, is_last, was_reached: is_used });
        }
        Report::Master(master) => launchers.publish(link_id, master, wakes)?,
        Report::AskMaster => launchers.await_master(link_id)?,
        Report::Alive(probe) => launchers.note_alive(link_id, probe)?,
        Report::Stalls(report) => {
            drop(launchers);
            return stalls::note(report, session, cx).map(|()| false);
        }
        Report::Admit(host) => {
            let refusal = match () {
                _ if job.spec.options.relay_only || job.requires_tls() => {
                    Some(Refusal::Credential("the job's relays serve only their own node and user"))
                }
                // That is the relay's own host.
                _ if host.is_loopback() || job.admits_host(host) => None,
                _ if job.spec.is_closed => Some(Refusal::Stranger),
                _ => Some(Refusal::Network),
            };
            answer = Some(Notice::Admission { host, is_admitted: refusal.is_none() });
            let peer = SocketAddr::new(host, 0);
            cx.effects.socket.extend(refusal.map(|refusal| Effect::ReportFor(peer, refusal)));
        }
    }
    drop(launchers);
    if let Some((rank, is_duplicate)) = claimed {
        let node = session.node.lock();
        job.stalls().note_claim(rank, &node.host, is_duplicate);
    }
    let out = &mut session.transcript;
    cx.budget.spend(cx.effects.wakes.len() - earlier_wakes);
    answer.iter().for_each(|notice| out.say(&notice.encode(), cx));
    send_notices(link_id, out, cx);
    Ok(is_lasting)
}

pub fn send_notices(link_id: usize, out: &mut Transcript, cx: &mut Context<'_>) {
    let notices = cx.job.launchers().take_notices(link_id);
    let stuck = cx.job.stalls().take_notice(link_id);
    notices.chain(stuck).for_each(|notice| out.say(&notice.encode(), cx));
}
