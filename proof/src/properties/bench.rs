//! The values of `bench`'s flags, and the reports that it merges.

use std::fs;

use muster_bench::{Cpus, Slice, Spec, merge};

use super::parts;

/// Every parser is given the text. Cores and slices read back, a slice's ranks are the job's, and
/// a server's options mean the same in any order.
pub fn bench_flags(variant: u8, bytes: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(bytes);
    let cpus = text.parse().map(Cpus::numbers).inspect(|numbers| {
        let shown = Vec::from_iter(numbers.iter().map(usize::to_string)).join(",");
        assert_eq!(shown.parse::<Cpus>().unwrap().numbers(), *numbers);
    });
    let slice = text.parse::<Slice>().inspect(|slice| {
        assert_eq!(slice.to_string().parse::<Slice>().unwrap(), *slice);
        let job_ranks = u32::MAX >> (variant % 32);
        let ranks = slice.ranks(job_ranks);
        assert!(ranks.start <= ranks.end && ranks.end <= job_ranks);
    });
    let mut words = Vec::from_iter(text.split(','));
    words[1..].reverse();
    let [server, target] = [Spec::parse_server, Spec::parse_target].map(|parse| {
        let kind = |text: &str| parse(text).ok().map(|spec| format!("{:?}", spec.kind));
        assert_eq!(kind(text), kind(&words.join(",")));
        kind(text).is_some()
    });
    cpus.is_ok() || slice.is_ok() || server || target && words.len() > 1
}

/// Each part is a file. What merges has each slice once, can be shown in every form, and merges
/// again alone.
pub fn bench_reports(variant: u8, bytes: &[u8]) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let save = |(index, bytes): (usize, &[u8])| {
        let path = directory.path().join(index.to_string());
        fs::write(&path, bytes).unwrap();
        path
    };
    let Ok(mut report) = merge(&Vec::from_iter(parts(bytes).enumerate().map(save))) else {
        return false;
    };
    let slices = &report.setup.slices;
    assert!(slices.iter().zip(1..).all(|(it, index)| it.index == index), "{slices:?}");
    assert!(slices.iter().all(|it| it.count as usize == slices.len()), "{slices:?}");
    report.size_pools(1 << (variant % 32), 10.0);
    assert!(!report.to_string().is_empty() && !report.page().contains("<script"));
    merge(&[save((0, &serde_json::to_vec(&report).unwrap()))]).unwrap();
    true
}

pub mod examples {
    use fastrand::Rng;
    use muster_bench::Cpus;
    use serde_json::json;

    use crate::properties::examples::one_of;

    pub fn bench_flags(_: u8, rng: &mut Rng) -> Vec<u8> {
        let core = Cpus::of_this_thread().unwrap().numbers()[0];
        let values = [
            "muster,reactors=1",
            "muster,io=epoll,name=a=b,path=./musterd",
            "stock,python=python3",
            "node7:29500,admin=node7:29501",
            "https://node7:29501,name=a",
            "muster,journal=false",
            "2/4",
            "4294967295/4294967295",
            &format!("{core}-{core},{core}"),
        ];
        one_of(rng, &values).into()
    }

    pub fn bench_reports(_: u8, rng: &mut Rng) -> Vec<u8> {
        let times = json!({
            "name": "connect", "p50_seconds": 1, "p90_seconds": 2, "p99_seconds": 3,
            "max_seconds": 4, "buckets": [[10, 2], [4000, 1_u64 << rng.u8(..32)]],
        });
        let run = json!({
            "ready_seconds": 0.5, "server_cpu_seconds": 0.1, "connect_retries": 0,
            "syn_retransmits": 1, "generator_busy_share": 0.9, "phases": [times],
            "bystander": times, "bystander_own_delay_seconds": 0,
            "protection": "journal", "relay_cpu_seconds": 0.2,
            "pause": {
                "restart_seconds": 0.1, "first_answer_seconds": 0.2, "all_resumed_seconds": 0.3,
                "longest_unanswered_seconds": 0.4, "sessions_resumed": 1,
            },
        });
        let spread = json!({ "median": 1, "min": 1, "max": 1 });
        let result = |ranks| {
            json!({
                "scenario": "boot", "ranks": ranks, "jobs": 1, "server": "<script>", "runs": [run],
                "ready_seconds": spread, "worst_stall_seconds": spread,
                "generator_busy_share": spread, "generator_was_bottleneck": false,
            })
        };
        let sweep = json!({
            "scenario": "boot", "server": "a", "within_seconds": 60, "stopped_by": "time",
            "measured": { "ranks": 8, "ready_seconds": 0.5 }, "changes": ["more"],
            "projected": { "ranks": 16, "ready_seconds": 1, "exponent": 1 },
        });
        let (count, sweeps) = (rng.u32(1..3), Vec::from_iter(rng.bool().then_some(sweep)));
        let results = [result(4), result(one_of(rng, &[4, 8]))];
        let report = |index| {
            let setup = json!({
                "version": "0", "is_debug_build": false, "generator_io": "epoll",
                "generator_threads": 1, "is_isolated": false, "arrive_over_seconds": 0,
                "hold_seconds": 5, "meet": "m", "slices": [{ "index": index, "count": count }],
            });
            json!({ "setup": setup, "results": results, "sweeps": sweeps }).to_string()
        };
        Vec::from_iter((1..=count).map(report)).join("<|>").into()
    }
}
