//! The token by which a running launch reaches its own jobs, whatever becomes of its tenant's.

use subtle::ConstantTimeEq;

use super::{Caller, Job, Registry, Runtime, Target};

/// How many digits of a job's id the names of its rounds have.
pub(super) const ID_DIGITS_IN_ROUNDS: usize = 8;

/// `launch/TENANT/NAME/ID/SECRET`. It has no `Debug`, so that it cannot be printed by accident.
#[derive(Clone)]
pub struct LaunchToken {
    pub tenant: String,
    name: String,
    pub id: String,
    secret: String,
}

impl LaunchToken {
    pub fn parse(token: &[u8]) -> Option<Self> {
        let mut parts = str::from_utf8(token).ok()?.strip_prefix("launch/")?.splitn(4, '/');
        let mut next = || parts.next().map(String::from);
        Some(Self { tenant: next()?, name: next()?, id: next()?, secret: next()? })
    }

    /// Whether a request for this name and id is about the launch's job or one of its rounds.
    pub fn reaches(&self, name: &str, id: Option<&str>) -> bool {
        let round = self.id.get(..ID_DIGITS_IN_ROUNDS).map(|id| format!(".{id}.round-"));
        id == Some(&self.id) || round.is_some_and(|round| name.contains(&round))
    }
}

impl Job {
    pub fn launch_token(&self) -> String {
        let (tenant, name, id) = (&self.tenant.name, self.name(), self.id_text());
        format!("launch/{tenant}/{name}/{id}/{}", self.launch_secret())
    }

    /// Not the credential, which a link may carry in the clear and which opens one job alone.
    pub(super) fn launch_secret(&self) -> String {
        format!("{:032x}", self.launch_secret)
    }
}

impl<R: Runtime> Registry<R> {
    pub fn gave_out(&self, token: &LaunchToken) -> bool {
        let Some(tenant) = self.tenants.named(&token.tenant) else { return false };
        let caller = &Caller::Tenant(tenant);
        let table = self.table.lock();
        let found = table.matching(Target { caller, name: &token.name, id: Some(&token.id) });
        found.into_iter().any(|job_key| {
            table.live[job_key].job.launch_secret().as_bytes().ct_eq(token.secret.as_bytes()).into()
        })
    }
}
