//! The report's words and tables, which the text and the page both show.

use std::collections::BTreeSet;

use super::summary::Spread;
use super::{Limit, Outcome, Pause, Report, Run, Setup, Sweep};

pub const MIB: f64 = (1 << 20) as f64;
/// A server that waits for a core longer than this, for each second that it runs, has company.
const CORE_WAIT_SHARE_MAX: f64 = 0.5;

/// The first row is the header. The first `label_columns` hold words, and the rest figures.
pub struct Table {
    pub label_columns: usize,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn new(label_columns: usize, header: &[&str], body: impl Iterator<Item = Vec<String>>) -> Self {
        let header = header.iter().map(|&name| name.to_owned()).collect();
        Self { label_columns, rows: std::iter::once(header).chain(body).collect() }
    }
}

/// At least three digits of a figure, and all that stand before the point.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().take_while(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

impl Setup {
    pub(super) fn lines(&self) -> Vec<String> {
        let on = |cpus: &Option<Vec<usize>>| {
            cpus.as_ref().map_or("not pinned".into(), |cpus| format!("on cores {cpus:?}"))
        };
        let (cpu, kernel) = (or_dash(self.cpu.clone()), or_dash(self.kernel.clone()));
        let (io, threads) = (self.generator_io, self.generator_threads);
        let (load, servers) = (on(&self.load_cpus), on(&self.server_cpus));
        let slices = Vec::from_iter(self.slices.iter().map(ToString::to_string)).join(", ");
        let per_node = self.ranks_per_node.unwrap_or(1);
        let relay = if self.has_relay_processes { "a relay process" } else { "a relay" };
        let remarks = [
            (self.is_isolated, "In a network namespace of its own.".into()),
            (
                self.arrive_over_seconds > 0.0,
                format!("Arrivals over {} s.", self.arrive_over_seconds),
            ),
            (
                self.ranks_per_node.is_some(),
                format!("{per_node} ranks to {relay}, on Muster only."),
            ),
            (!slices.is_empty(), format!("Slices: {slices}.")),
            (self.is_debug_build, "This is a debug build; measure with --release.".into()),
        ];
        let mut lines = vec![
            format!("bench {} on {cpu}, Linux {kernel}.", self.version),
            format!("Ranks: {io}, {threads} thread(s), {load}. Servers: {servers}."),
        ];
        lines.extend(remarks.into_iter().filter_map(|(holds, remark)| holds.then_some(remark)));
        lines
    }
}

impl Report {
    pub(super) fn overview(&self) -> Table {
        let header = [
            "storm",
            "server",
            "ready (ms)",
            "server CPU (ms)",
            "memory (+MiB)",
            "worst stall (ms)",
        ];
        let row = |outcome: &Outcome| {
            let cell = |spread, scale| outcome.cell(spread, scale);
            let summary = &outcome.summary;
            vec![
                outcome.case.to_string(),
                outcome.server.clone(),
                cell(Some(summary.ready_seconds), 1e3),
                cell(summary.server_cpu_seconds, 1e3),
                cell(summary.server_memory_growth_bytes, 1.0 / MIB),
                cell(Some(summary.worst_stall_seconds), 1e3),
            ]
        };
        Table::new(2, &header, self.results.iter().map(row))
    }

    /// Those that follow the overview, where they have any rows.
    pub(super) fn further_tables(&self) -> impl Iterator<Item = Table> {
        let tables = [self.relays(), self.pauses(), self.ratios()];
        tables.into_iter().filter(|table| table.rows.len() > 1)
    }

    /// Each question that was asked, with its labelled answers.
    pub(super) fn questions(&self) -> impl Iterator<Item = (String, Vec<(&'static str, String)>)> {
        let sweeps = self.sweeps.iter().map(|it| (it.question(), it.answers()));
        sweeps.chain(self.pools.iter().map(|it| (it.question(), it.answers())))
    }

    fn relays(&self) -> Table {
        let rows = self.results.iter().filter_map(|outcome| {
            let (case, cpu) = (outcome.case, Some(outcome.summary.relay_cpu_seconds?));
            let ranks = f64::from(case.ranks) * f64::from(case.jobs);
            let figures = [1e3, 1e6 / ranks].map(|scale| outcome.cell(cpu, scale));
            Some([[case.to_string(), outcome.server.clone()], figures].concat())
        });
        Table::new(2, &["storm", "server", "relays' CPU (ms)", "for each rank (µs)"], rows)
    }

    fn pauses(&self) -> Table {
        const FIGURES: [fn(Pause) -> f64; 4] = [
            |it| it.restart_seconds,
            |it| it.first_answer_seconds,
            |it| it.all_resumed_seconds,
            |it| it.longest_unanswered_seconds,
        ];
        let killed = self.results.iter().filter(|it| it.runs[0].pause.is_some());
        let rows = killed.map(|outcome| {
            let pauses = || outcome.runs.iter().filter_map(|run| run.pause);
            let figures = FIGURES.map(|it| outcome.cell(Spread::of(pauses().map(it)), 1e3));
            [&[outcome.case.to_string(), outcome.server.clone()][..], &figures].concat()
        });
        let header = [
            "from the kill (ms)",
            "server",
            "restarted",
            "first answer",
            "all resumed",
            "longest unanswered",
        ];
        Table::new(2, &header, rows)
    }

    fn ratios(&self) -> Table {
        let rows = self.results.iter().filter_map(|outcome| {
            let ratios = outcome.ratios.as_ref()?;
            let labels = [outcome.case.to_string(), format!("{} / {}", ratios.of, outcome.server)];
            let figures = [ratios.ready, ratios.server_cpu, ratios.worst_stall];
            Some(labels.into_iter().chain(figures.map(|it| or_dash(it.map(figure)))).collect())
        });
        let header = ["storm", "ratio of medians", "ready", "server CPU", "worst stall"];
        Table::new(2, &header, rows)
    }

    /// Whether the figures can be trusted.
    pub(super) fn health(&self) -> Table {
        let row = |outcome: &Outcome| {
            let total = |count: fn(&Run) -> Option<u64>| {
                let counts = outcome.runs.iter().map(count);
                or_dash(counts.reduce(add_counts).flatten().map(|sum| sum.to_string()))
            };
            let millis = |seconds| or_dash(outcome.median(seconds).map(|it| figure(it * 1e3)));
            let summary = &outcome.summary;
            let verdict = if summary.generator_was_bottleneck { ", the bottleneck" } else { "" };
            vec![
                outcome.case.to_string(),
                outcome.server.clone(),
                outcome.protection(),
                total(|run| Some(run.connect_retries)),
                total(|run| run.syn_retransmits),
                total(|run| run.listen_overflows),
                millis(|run| run.server_core_wait_seconds),
                millis(|run| Some(run.bystander_own_delay_seconds)),
                format!("{:.0}%{verdict}", summary.generator_busy_share.median * 100.0),
            ]
        };
        let header = [
            "storm",
            "server",
            "protection",
            "retries",
            "SYNs resent",
            "overflows",
            "core wait (ms)",
            "own delay (ms)",
            "generator busy",
        ];
        Table::new(3, &header, self.results.iter().map(row))
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let runs = self.results.first().map_or(0, |outcome| outcome.runs.len());
        let mut notes = Vec::new();
        if runs > 1 {
            notes
                .push(format!("Figures are medians (least-most) of {runs} runs; counts are sums."));
        }
        if self.results.iter().any(|outcome| outcome.summary.generator_was_bottleneck) {
            let note = "Where the generator was the bottleneck, the server could be ready sooner. \
                        Give bench more cores or hosts.";
            notes.push(note.into());
        }
        if self.results.iter().any(|outcome| outcome.runs[0].pause.is_some()) {
            notes.push("The bystander's figures end at the kill.".into());
        }
        if self.results.iter().any(Outcome::was_short_of_cores) {
            let note = "A server spent much of a storm waiting for a core. Pin it and the load \
                        apart, on a host that is otherwise idle.";
            notes.push(note.into());
        }
        notes
    }
}

impl Outcome {
    fn cell(&self, spread: Option<Spread>, scale: f64) -> String {
        or_dash(spread.map(|Spread { median, min, max }| {
            let [median, min, max] = [median, min, max].map(|it| figure(it * scale));
            if self.runs.len() > 1 { format!("{median} ({min}-{max})") } else { median }
        }))
    }

    /// Every kind that a run had.
    fn protection(&self) -> String {
        let kinds = BTreeSet::from_iter(self.runs.iter().filter_map(|run| run.protection.clone()));
        or_dash(kinds.into_iter().reduce(|all, kind| format!("{all}, {kind}")))
    }

    pub(super) fn median(&self, figure: fn(&Run) -> Option<f64>) -> Option<f64> {
        Some(Spread::of(self.runs.iter().filter_map(figure))?.median)
    }

    fn was_short_of_cores(&self) -> bool {
        let share =
            self.median(|run| Some(run.server_core_wait_seconds? / run.server_cpu_seconds?));
        share > Some(CORE_WAIT_SHARE_MAX)
    }
}

pub fn add_counts(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    Some(a?.saturating_add(b?))
}

/// Each percentile's median over the runs.
pub fn percentiles(outcomes: &[Outcome]) -> Table {
    let rows = outcomes.iter().flat_map(|outcome| {
        outcome.runs[0].percentiles().enumerate().map(move |(line, (name, _))| {
            let median = |column: usize| {
                let of_runs = outcome.runs.iter().filter_map(|run| run.percentiles().nth(line));
                let spread = Spread::of(of_runs.map(|(_, times)| times.figures()[column]));
                or_dash(spread.map(|spread| figure(spread.median * 1e3)))
            };
            [outcome.server.clone(), name.into()].into_iter().chain((0..4).map(median)).collect()
        })
    });
    Table::new(2, &["server", "phase (ms)", "p50", "p90", "p99", "max"], rows)
}

impl Sweep {
    fn question(&self) -> String {
        let Self { scenario, server, within_seconds, .. } = self;
        format!("How many ranks of {scenario} are ready within {within_seconds} s on {server}?")
    }

    /// Each with its label.
    fn answers(&self) -> Vec<(&'static str, String)> {
        let measured = self.measured.map_or("No size was ready in time.".into(), |measured| {
            let why = match self.stopped_by {
                Limit::Time => "The next size was too slow.",
                Limit::Host => "This host's limits allow no more.",
                Limit::Ranks => "No more were asked for.",
            };
            let millis = figure(measured.ready_seconds * 1e3);
            format!("{} ranks, in {millis} ms. {why}", measured.ranks)
        });
        let why_not = self.no_projection.as_deref().unwrap_or_default();
        let projected = self.projected.map_or(format!("Nothing. {why_not}"), |projected| {
            let is_cut_short = projected.ready_seconds < self.within_seconds;
            let bound = if is_cut_short { "At least" } else { "About" };
            format!(
                "{bound} {} ranks, if the time keeps growing as ranks^{:.2}. This was not run.",
                projected.ranks, projected.exponent
            )
        });
        let changes = self.changes.iter().map(|change| ("Change", change.clone()));
        [("Measured", measured), ("Projected", projected)].into_iter().chain(changes).collect()
    }
}
