//! A timeline: how a job started, in a few figures and a short curve.

use std::cmp::Reverse;

use muster_api::{CurvePoint, SlowHost, Timeline, split_round};

use super::census::{Census, HostView};
use super::seconds;
use crate::jobs::Summary;

const SLOWEST_MAX: usize = 8;
/// Less than this is the ordinary spread of a start.
const SLOW_MILLIS: u64 = 1000;
/// The curve has a point at the end of each of so many equal parts of its time, and of its arrivals.
/// So both a burst and a long pause keep their shape.
const CURVE_PARTS: u128 = 32;

struct Arrival {
    millis: u64,
    hosts: u64,
    ranks: u64,
}

pub fn of(census: &Census, job: &Summary) -> Timeline {
    let mut arrivals = Vec::from_iter(census.hosts.iter().flat_map(arrivals_of));
    arrivals.sort_unstable_by_key(|arrival| arrival.millis);
    let slowest = latest(census, SLOW_MILLIS, SLOWEST_MAX).into_iter().map(|host| SlowHost {
        host: host.name.clone(),
        late_seconds: seconds(host.late_millis),
        is_awaited: host.is_awaited,
    });
    Timeline {
        hosts: census.hosts.len() as u64,
        ranks_joined: census.hosts.iter().map(|host| u64::from(host.noted.ranks_joined)).sum(),
        first_arrival_seconds: arrivals.first().map(|it| seconds(it.millis)),
        last_arrival_seconds: arrivals.last().map(|it| seconds(it.millis)),
        slowest: slowest.collect(),
        longest_wait_seconds: seconds(census.longest_wait_millis),
        restarts: job.recoveries.saturating_sub(census.failovers),
        failovers: census.failovers,
        round: split_round(&job.name).map(|(.., number)| number),
        curve: curve(&arrivals),
    }
}

/// Up to `count` of the hosts that were `millis` or more behind, the latest first.
pub fn latest(census: &Census, millis: u64, count: usize) -> Vec<&HostView> {
    let mut late = Vec::from_iter(census.hosts.iter().filter(|host| host.late_millis >= millis));
    late.sort_by_key(|host| Reverse(host.late_millis));
    late.truncate(count);
    late
}

/// Times are kept for a host's first and last rank, so those in between count with the last.
fn arrivals_of(host: &HostView) -> impl Iterator<Item = Arrival> {
    let (times, ranks) = (host.noted.times, u64::from(host.noted.ranks_joined));
    let each = [
        (host.arrived(), 1, 0),
        (times.first_rank, 0, ranks.min(1)),
        (times.last_rank, 0, ranks.saturating_sub(1)),
    ];
    each.into_iter().filter_map(|(at, hosts, ranks)| Some(Arrival { millis: at?, hosts, ranks }))
}

fn curve(arrivals: &[Arrival]) -> Vec<CurvePoint> {
    let Some((first, last)) = arrivals.first().zip(arrivals.last()) else { return Vec::new() };
    let span = u128::from(last.millis - first.millis) + 1;
    let part = |index: usize, millis: u64| {
        let of_time = u128::from(millis - first.millis) * CURVE_PARTS / span;
        (of_time, index as u128 * CURVE_PARTS / arrivals.len() as u128)
    };
    let (mut points, mut point) = (Vec::<CurvePoint>::new(), CurvePoint::default());
    for (index, &Arrival { millis, hosts, ranks }) in arrivals.iter().enumerate() {
        let (hosts, ranks) = (point.hosts + hosts, point.ranks + ranks);
        point = CurvePoint { seconds: seconds(millis), hosts, ranks };
        let next = arrivals.get(index + 1).map(|next| part(index + 1, next.millis));
        if index == 0 || next != Some(part(index, millis)) {
            points.pop_if(|earlier| earlier.seconds == point.seconds);
            points.push(point);
        }
    }
    points
}
