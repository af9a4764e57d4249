//! A job's memory of what went wrong.

use crate::jobs::incidents::{Incident, Incidents, Log};
use crate::jobs::{GivenUp, Parting, Reason};
use crate::snapshot::{self as saved, Bytes, Clock};

impl Incidents {
    pub(super) fn save(&self, clock: Clock) -> saved::Incidents {
        let Self { partings, given_up, failed_dials, worker_errors, dropped, refusals } =
            self.clone();
        saved::Incidents {
            partings: partings.save(clock, |(host, how), ()| ((host, how.into()), ())),
            given_up: given_up.save(clock, |key, GivenUp { waited, timed_out, is_barrier }| {
                (Bytes::copy_from_slice(&key), saved::GivenUp { waited, timed_out, is_barrier })
            }),
            failed_dials: failed_dials.save(clock, |host, ()| (host, ())),
            worker_errors: worker_errors.save(clock, |worker, text| (worker, text)),
            dropped: dropped.save(clock, |what, state| (what, state)),
            refusals: refusals
                .save(clock, |(host, why), cause| ((host, why.label().into()), cause)),
        }
    }

    pub(super) fn restore(from: saved::Incidents, clock: Clock) -> Self {
        let saved::Incidents { partings, given_up, failed_dials, worker_errors, dropped, refusals } =
            from;
        // Only a later release can have a reason that this one lacks. The cause still says it.
        let reason = |label: String| {
            Reason::ALL.iter().copied().find(|it| it.label() == label).unwrap_or(Reason::Malformed)
        };
        Self {
            partings: Log::restore(partings, clock, |(host, how), ()| ((host, how.into()), ())),
            given_up: Log::restore(given_up, clock, |key, detail| {
                let saved::GivenUp { waited, timed_out, is_barrier } = detail;
                (key[..].into(), GivenUp { waited, timed_out, is_barrier })
            }),
            failed_dials: Log::restore(failed_dials, clock, |host, ()| (host, ())),
            worker_errors: Log::restore(worker_errors, clock, |worker, text| (worker, text)),
            dropped: Log::restore(dropped, clock, |what, state| (what, state)),
            refusals: Log::restore(refusals, clock, |(host, why), cause| {
                ((host, reason(why)), cause)
            }),
        }
    }
}

impl<Subject, Detail> Log<Subject, Detail> {
    fn save<S, D>(
        self,
        clock: Clock,
        convert: impl Fn(Subject, Detail) -> (S, D),
    ) -> saved::Log<S, D> {
        let Self { incidents, unlisted } = self;
        let incidents =
            incidents.into_iter().map(|Incident { subject, detail, count, first, last }| {
                let (subject, detail) = convert(subject, detail);
                saved::Incident {
                    subject,
                    detail,
                    count,
                    first: clock.save(first),
                    last: clock.save(last),
                }
            });
        saved::Log { incidents: incidents.collect(), unlisted }
    }

    fn restore<S, D>(
        from: saved::Log<S, D>,
        clock: Clock,
        convert: impl Fn(S, D) -> (Subject, Detail),
    ) -> Self {
        let incidents = from.incidents.into_iter().map(|incident| {
            let (subject, detail) = convert(incident.subject, incident.detail);
            let (first, last) = (clock.load(incident.first), clock.load(incident.last));
            Incident { subject, detail, count: incident.count, first, last }
        });
        Self { incidents: incidents.collect(), unlisted: from.unlisted }
    }
}

impl From<Parting> for saved::Parting {
    fn from(parting: Parting) -> Self {
        match parting {
            Parting::Closed => Self::Closed,
            Parting::Reset => Self::Reset,
            Parting::Unreachable => Self::Unreachable,
        }
    }
}

impl From<saved::Parting> for Parting {
    fn from(parting: saved::Parting) -> Self {
        match parting {
            saved::Parting::Closed => Self::Closed,
            saved::Parting::Reset => Self::Reset,
            saved::Parting::Unreachable => Self::Unreachable,
        }
    }
}
