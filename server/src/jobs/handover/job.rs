//! One job, but for its keys and sockets.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::accounts::Scope;
use crate::jobs::incidents::Incidents;
use crate::jobs::job::Occupancy;
use crate::jobs::launchers::Launchers;
use crate::jobs::{Job, JobSpec, ProtocolStates, Tenant};
use crate::snapshot::{self as saved, Clock, Unfit};

impl Job {
    pub(in crate::jobs) fn save(&self, clock: Clock) -> saved::Job {
        let Self {
            spec: JobSpec { id, name, launch_id, address, options: _, is_closed, home, reactors: _ },
            tenant,
            account: _,
            journal: _,
            attendance,
            ranks: _,
            requests,
            ended: _,
            failed: _,
            occupancy,
            incidents,
            stalls: _,
            launchers,
            secret: _,
            launch_secret: _,
            states,
        } = self;
        let Occupancy {
            store: _,
            retired: _,
            clients,
            clients_ever,
            peak,
            resets,
            reset_armed,
            vacated,
            used,
        } = *occupancy.lock();
        let vacated = clock.save(vacated);
        let mut saved = saved::Job {
            id: *id,
            name: name.clone(),
            launch_id: launch_id.clone(),
            tenant: tenant.name.clone(),
            address: *address,
            options: self.options(),
            is_closed: *is_closed,
            home: *home,
            credential: self.credential(),
            launch_secret: Some(self.launch_secret()),
            requests: requests.load(Relaxed),
            occupancy: saved::Occupancy {
                clients,
                clients_ever,
                peak,
                resets,
                reset_armed,
                vacated,
                used,
            },
            launchers: launchers.lock().save(clock),
            incidents: incidents.lock().save(clock),
            attendance: attendance.save(),
            protocols: saved::Protocols::default(),
        };
        states.iter().for_each(|state| state.save(&mut saved.protocols, clock));
        saved
    }

    pub(in crate::jobs) fn restore(
        from: saved::Job,
        tenant: Arc<Tenant>,
        reactors: usize,
        states: ProtocolStates,
        clock: Clock,
    ) -> Result<Self, Unfit> {
        let saved::Job {
            id,
            name,
            launch_id,
            tenant: _,
            address,
            options,
            is_closed,
            home,
            credential,
            launch_secret,
            requests,
            occupancy,
            mut protocols,
            launchers,
            incidents,
            attendance,
        } = from;
        let account = tenant.account.child(Scope::Job);
        let spec = JobSpec {
            id,
            name,
            launch_id,
            address,
            options,
            is_closed,
            home: home % reactors,
            reactors,
        };
        let mut job = Self::new(spec, tenant, account.clone(), states, clock.0);
        let read =
            |it: &str| u128::from_str_radix(it, 16).or(Err(Unfit("a credential is garbled")));
        job.secret = read(&credential)?;
        job.launch_secret = launch_secret.as_deref().map_or(Ok(job.launch_secret), read)?;
        job.count_requests(requests);

        let saved::Occupancy { clients, clients_ever, peak, resets, reset_armed, vacated, used } =
            occupancy;
        let (store, retired, vacated) = (job.store(), Vec::new(), clock.load(vacated));
        *job.occupancy.get_mut() = Occupancy {
            store,
            retired,
            clients,
            clients_ever,
            peak,
            resets,
            reset_armed,
            vacated,
            used,
        };
        job.states.iter().try_for_each(|state| state.restore(&mut protocols, &job, clock))?;
        *job.launchers() = Launchers::restore(launchers, &job.tenant, &account, clock)?;
        job.launchers().attendance = Some(job.attendance.clone());
        job.attendance.restore(attendance);
        *job.incidents() = Incidents::restore(incidents, clock);
        Ok(job)
    }
}
