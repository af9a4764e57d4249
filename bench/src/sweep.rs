//! Doubles the ranks until they are too slow or too many, and says what to change for more.

use std::time::Duration;

use anyhow::Result;

use crate::comparison::compare;
use crate::generator::TimedOut;
use crate::invocation::{Invocation, is_on_loopback};
use crate::report::{Case, Limit, Measured, Outcome, Projected, Sweep};
use crate::server::Spec;

/// Small enough for any scenario on any host.
const RANKS_FIRST: u32 = 64;
/// Small sizes are mostly fixed costs, so only the largest say how the time grows.
const FITTED_SIZES: usize = 3;
/// How far beyond the largest measured size a projection may go.
const PROJECTION_FACTOR_MAX: f64 = 16.0;

const TOO_FEW_SIZES: &str =
    "It takes two sizes, one of them ready in time. Raise --ranks, or allow more time.";

/// `wanted` is the largest size to try.
pub fn sweep(
    invocation: &Invocation,
    wanted: Case,
    within: Duration,
) -> Result<(Vec<Outcome>, Vec<Sweep>)> {
    let connections = invocation.limits.ranks_max() / u64::from(wanted.jobs);
    let room = connections.saturating_mul(invocation.ranks_per_connection().into());
    let largest = room.clamp(1, wanted.ranks.into()) as u32;
    invocation.limits.make_room(invocation.connections_here(Case { ranks: largest, ..wanted }))?;

    let (mut results, mut in_time) = (Vec::new(), invocation.servers.clone());
    for ranks in sizes(largest) {
        let case = Case { ranks, ..wanted };
        let outcomes = compare_survivors(invocation, case, &mut in_time)?;
        let is_in_time = |it: &Outcome| it.summary.ready_seconds.median <= within.as_secs_f64();
        in_time.retain(|spec| outcomes.iter().any(|it| it.server == spec.name && is_in_time(it)));
        results.extend(outcomes);
    }

    let conclude = |spec: &Spec| {
        let outcomes = Vec::from_iter(results.iter().filter(|it| it.server == spec.name));
        let stopped_by = match in_time.iter().any(|it| it.name == spec.name) {
            false => Limit::Time,
            true if largest < wanted.ranks => Limit::Host,
            true => Limit::Ranks,
        };
        let points = Vec::from_iter(outcomes.iter().map(|it| Measured {
            ranks: it.case.ranks,
            ready_seconds: it.summary.ready_seconds.median,
        }));
        let within_seconds = within.as_secs_f64();
        let projected = match obstacle(&outcomes, invocation.arguments.arrive_over, within_seconds)
        {
            Some(obstacle) => Err(obstacle),
            None => project(&points, within_seconds).ok_or(TOO_FEW_SIZES),
        };
        Sweep {
            scenario: wanted.scenario,
            server: spec.name.clone(),
            within_seconds,
            measured: points.iter().copied().rfind(|it| it.ready_seconds <= within_seconds),
            stopped_by,
            projected: projected.ok(),
            no_projection: projected.err().map(Into::into),
            changes: changes(invocation, spec, wanted, stopped_by, outcomes.last().copied()),
        }
    };
    let sweeps = invocation.servers.iter().map(conclude).collect();
    Ok((results, sweeps))
}

fn sizes(largest: u32) -> impl Iterator<Item = u32> {
    let doublings = std::iter::successors(Some(RANKS_FIRST), |ranks| ranks.checked_mul(2));
    doublings.take_while(move |&ranks| ranks < largest).chain([largest])
}

/// A server that runs into the time-out drops out, and the others start this size again.
fn compare_survivors(
    invocation: &Invocation,
    case: Case,
    servers: &mut Vec<Spec>,
) -> Result<Vec<Outcome>> {
    loop {
        match compare(invocation, case, servers) {
            Err((culprit, error)) if error.is::<TimedOut>() => {
                eprintln!("bench: {error:#}");
                servers.remove(culprit);
            }
            outcome => return outcome.map_err(|(_, error)| error),
        }
    }
}

/// Why the times of these runs, from the smallest size to the largest, say nothing of other sizes.
fn obstacle(
    outcomes: &[&Outcome],
    arrive_over: Duration,
    within_seconds: f64,
) -> Option<&'static str> {
    if !arrive_over.is_zero() {
        return Some("Spread arrivals set the time, whatever the size. Leave out --arrive-over.");
    }
    let in_time = outcomes.iter().rfind(|it| it.summary.ready_seconds.median <= within_seconds);
    let mut used = outcomes.iter().rev().take(FITTED_SIZES).chain(in_time);
    used.any(|it| it.summary.generator_was_bottleneck).then_some(
        "The generator was the bottleneck at the largest sizes, so their times are not the \
         server's. Give bench more cores than the server, with --load-cpus and --server-cpus.",
    )
}

/// `points` go from the smallest size to the largest.
fn project(points: &[Measured], within_seconds: f64) -> Option<Projected> {
    let [first, .., last] = points[points.len().saturating_sub(FITTED_SIZES)..] else {
        return None;
    };
    let growth = f64::from(last.ranks) / f64::from(first.ranks);
    // Every rank costs something, so growth that seems slower than linear cannot last.
    let exponent = (last.ready_seconds / first.ready_seconds).log(growth).max(1.0);
    let in_time = points.iter().rfind(|point| point.ready_seconds <= within_seconds)?;

    let factor = (within_seconds / in_time.ready_seconds).powf(exponent.recip());
    let (factor, ready_seconds) = if factor > PROJECTION_FACTOR_MAX {
        (PROJECTION_FACTOR_MAX, in_time.ready_seconds * PROJECTION_FACTOR_MAX.powf(exponent))
    } else {
        (factor, within_seconds)
    };
    // No projection may claim a size that was measured to be too slow.
    let ranks_max = if in_time == &last { u32::MAX } else { last.ranks - 1 };
    let ranks = ((f64::from(in_time.ranks) * factor) as u32).min(ranks_max);
    Some(Projected { ranks, ready_seconds, exponent })
}

/// What stands between this host and the wanted size. `last` is the largest size that ran.
fn changes(
    invocation: &Invocation,
    spec: &Spec,
    wanted: Case,
    limit: Limit,
    last: Option<&Outcome>,
) -> Vec<String> {
    let mut shortfalls = invocation.limits.shortfalls(invocation.connections_here(wanted).into());
    if is_on_loopback(spec) {
        let to_one_port = wanted.ranks.div_ceil(invocation.ranks_per_node(spec).unwrap_or(1));
        shortfalls.extend(invocation.limits.queue_shortfalls(to_one_port.into()));
    }
    let for_wanted = |shortfall| format!("For {} ranks: {shortfall}", wanted.ranks);
    let mut changes = Vec::from_iter(shortfalls.into_iter().map(for_wanted));

    let Some(last) = last.filter(|_| limit != Limit::Ranks) else { return changes };
    let advice = if last.runs.iter().any(|run| run.syn_retransmits > Some(0)) {
        "Connections were dropped and tried again, which takes a second or more: \
         run `musterd --check` on the server's host, or spread the arrivals"
    } else if last.summary.generator_was_bottleneck {
        "The generator was the bottleneck, so the server may do better: \
         give bench more cores, or more hosts with --slice"
    } else if limit == Limit::Time {
        "The generator had time to spare, so the server, the network or the scenario's own pauses \
         set the pace: if the server's cores were busy, give it more"
    } else {
        return changes;
    };
    changes.push(advice.into());
    changes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::scenario::Scenario;

    fn projected(points: &[(u32, f64)], within_seconds: f64) -> Option<(u32, f64)> {
        let point = |&(ranks, ready_seconds)| Measured { ranks, ready_seconds };
        let projected = project(&Vec::from_iter(points.iter().map(point)), within_seconds)?;
        Some((projected.ranks, projected.ready_seconds))
    }

    #[test]
    fn sizes_double_and_end_at_the_largest() {
        assert_eq!(Vec::from_iter(sizes(300)), [64, 128, 256, 300]);
        assert_eq!(Vec::from_iter(sizes(128)), [64, 128]);
        assert_eq!(Vec::from_iter(sizes(5)), [5]);
    }

    #[test]
    fn a_projection_follows_the_growth_of_the_largest_sizes() {
        assert_eq!(
            projected(&[(1, 0.9), (100, 1.0), (200, 2.0), (400, 4.0)], 8.0),
            Some((800, 8.0))
        );
        assert_eq!(projected(&[(100, 1.0), (200, 4.0)], 16.0), Some((400, 16.0)));
        assert_eq!(projected(&[(100, 1.0), (200, 4.0)], 2.25), Some((150, 2.25)));
    }

    #[test]
    fn a_busy_generator_at_a_fitted_size_forbids_a_projection() {
        let outcome = |busy_share: f64| {
            let times =
                json!({ "p50_seconds": 0, "p90_seconds": 0, "p99_seconds": 0, "max_seconds": 0 });
            let run = json!({
                "ready_seconds": 1, "generator_busy_share": busy_share, "connect_retries": 0,
                "phases": [], "bystander": times, "bystander_own_delay_seconds": 0,
            });
            let case = Case { scenario: Scenario::Boot, ranks: 1, jobs: 1 };
            Outcome::new(case, String::new(), vec![serde_json::from_value(run).unwrap()])
        };
        let is_forbidden = |shares: [f64; 4]| {
            obstacle(&shares.map(outcome).each_ref(), Duration::ZERO, 8.0).is_some()
        };
        assert!(!is_forbidden([1.0, 0.5, 0.5, 0.5]));
        assert!(is_forbidden([0.5, 1.0, 0.5, 0.5]));
        assert!(is_forbidden([0.5, 0.5, 0.5, 1.0]));
    }

    #[test]
    fn a_projection_is_modest() {
        assert_eq!(projected(&[(100, 1.0)], 8.0), None);
        assert_eq!(projected(&[(100, 9.0), (200, 18.0)], 8.0), None);
        assert_eq!(projected(&[(100, 1.0), (200, 1.0)], 2.0), Some((400, 2.0)));
        assert_eq!(projected(&[(100, 1.0), (200, 2.0)], 1e6), Some((3200, 32.0)));
        assert_eq!(projected(&[(50, 8.0), (100, 1.0), (200, 9.0)], 8.0), Some((199, 8.0)));
    }
}
