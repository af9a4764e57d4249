//! The grid of ranks or hosts, and the join curve.

use std::collections::BTreeMap;

use maud::{Markup, html};
use muster_api::{CurvePoint, Grid};

use super::words::{look, seconds, state};

/// Another server's answer sets the size, so it is bounded here too.
const CELLS_MAX: usize = 1024;

/// `noun` is what the cells stand for.
pub fn grid(noun: &str, grid: &Grid, counts: &BTreeMap<String, u64>) -> Markup {
    let cells = grid.runs.iter().flat_map(|(state, cells)| (0..*cells).map(move |_| state));
    let (each, total) = (grid.per_cell.max(1), counts.values().sum::<u64>());
    let title = |cell: u64, state: &str| {
        let (first, state) = (cell.saturating_mul(each), state.replace('_', " "));
        match each {
            1 => format!("{noun} {first}: {state}"),
            _ => format!("{noun}s {first}-{}: {state}", first.saturating_add(each - 1)),
        }
    };
    html! {
        p.legend {
            @for (name, count) in counts { span { (state(name)) " " b { (count) } } }
        }
        div.grid id={ (noun) "-grid" } role="img" aria-label={ (total) " " (noun) "s by state" } {
            @for (cell, name) in (0..).zip(cells.take(CELLS_MAX)) {
                @let (mark, class) = look(name);
                i.cell.(class) title=(title(cell, name)) { (mark) }
            }
        }
        @if each > 1 { p.note { "A cell is " (each) " " (noun) "s, and shows the worst of them." } }
    }
}

/// Ranks that had connected, as a share of `expected`, and hosts that had come.
pub fn join_curve(curve: &[CurvePoint], expected: Option<u32>) -> Markup {
    let Some(last) = curve.last() else { return html! { p.note { "Nobody has come yet." } } };
    let (ranks, span) = (last.ranks.max(expected.unwrap_or(0).into()), last.seconds.max(0.1));
    let steps = |count: fn(&CurvePoint) -> u64, all: u64| {
        let step = |point: &CurvePoint| {
            let (x, y) = (point.seconds / span * 96.0, count(point) as f64 / all.max(1) as f64);
            format!("H{x:.2}V{:.2}", 98.0 - y * 96.0)
        };
        format!("M0 98{}H100", String::from_iter(curve.iter().map(step)))
    };
    let summary = format!("{} of {ranks} ranks connected", last.ranks);
    html! {
        p.legend {
            span { i.line.ranks {} (summary) }
            span { i.line.hosts {} (crate::jobs::counted(last.hosts, "host")) " came" }
        }
        svg #curve viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label=(summary) {
            path.hosts d=(steps(|it| it.hosts, last.hosts)) {}
            path.ranks d=(steps(|it| it.ranks, ranks)) {}
        }
        p.axis { span { "created" } span { "after " (seconds(span)) } }
    }
}
