//! The report as one page, which loads nothing else and runs no script.

use std::fmt::{self, Write};

use super::escape::Escaped;
use super::plot::{self, Bar, Colour, Line};
use super::sections::{MIB, Table, percentiles};
use super::summary::Spread;
use super::{Outcome, Report, Summary};

const STYLE: &str = include_str!("page.css");

/// A figure that is plotted.
struct Measure {
    title: &'static str,
    read: fn(&Summary) -> Option<Spread>,
    scale: f64,
}

const MEASURES: [Measure; 4] = [
    Measure { title: "Time to ready (ms)", read: |it| Some(it.ready_seconds), scale: 1e3 },
    Measure { title: "Server CPU (ms)", read: |it| it.server_cpu_seconds, scale: 1e3 },
    Measure {
        title: "Server memory growth (MiB)",
        read: |it| it.server_memory_growth_bytes,
        scale: 1.0 / MIB,
    },
    Measure {
        title: "Bystander's worst stall (ms)",
        read: |it| Some(it.worst_stall_seconds),
        scale: 1e3,
    },
];

impl Measure {
    fn of(&self, outcome: &Outcome) -> Option<Spread> {
        let Spread { median, min, max } = (self.read)(&outcome.summary)?;
        Some(Spread { median: median * self.scale, min: min * self.scale, max: max * self.scale })
    }
}

struct Page<'a> {
    html: String,
    report: &'a Report,
    /// In the order of their colours.
    servers: Vec<&'a str>,
}

impl Report {
    pub fn page(&self) -> String {
        let mut page = Page { html: String::new(), report: self, servers: Vec::new() };
        for outcome in &self.results {
            if !page.servers.contains(&outcome.server.as_str()) {
                page.servers.push(&outcome.server);
            }
        }
        page.write().expect("a string takes any text");
        page.html
    }
}

impl Page<'_> {
    fn write(&mut self) -> fmt::Result {
        let report = self.report;
        write!(
            self.html,
            r#"<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Muster bench</title><style>{STYLE}</style><h1>Muster bench</h1>"#
        )?;
        self.remark(&report.setup.lines().join(" "))?;
        report.questions().try_for_each(|(question, answers)| self.answer(&question, &answers))?;

        for outcomes in report.results.chunk_by(|a, b| a.case.scenario == b.case.scenario) {
            if outcomes.iter().any(|it| it.case != outcomes[0].case) {
                self.growth(outcomes)?;
            }
        }
        self.html.push_str("<h2>Results</h2>");
        self.table(&report.overview())?;
        report.notes().iter().try_for_each(|note| self.remark(note))?;
        report.further_tables().try_for_each(|table| self.table(&table))?;
        for outcomes in report.comparisons().filter(|_| report.sweeps.is_empty()) {
            self.comparison(outcomes)?;
        }
        self.html.push_str("<h2>Whether to trust them</h2>");
        self.table(&report.health())?;
        self.html.write_str("</html>\n")
    }

    fn answer(&mut self, question: &str, answers: &[(&str, String)]) -> fmt::Result {
        write!(self.html, "<h2>{}</h2><dl>", Escaped(question))?;
        for (label, answer) in answers {
            write!(self.html, "<dt>{label}</dt><dd>{}</dd>", Escaped(answer))?;
        }
        self.html.write_str("</dl>")
    }

    /// One scenario at several sizes.
    fn growth(&mut self, outcomes: &[Outcome]) -> fmt::Result {
        let scenario = outcomes[0].case.scenario;
        let sweeps = Vec::from_iter(self.report.sweeps.iter().filter(|it| it.scenario == scenario));
        write!(self.html, r#"<h2>{scenario}, by size</h2><p class="legend">"#)?;
        for server in &self.servers {
            let colour = self.colour(server);
            write!(self.html, r#"<span><b class="{colour}">●</b> {}</span>"#, Escaped(server))?;
        }
        if !sweeps.is_empty() {
            self.html.push_str("<span>Solid is measured; dashed is projected.</span>");
        }
        self.html.push_str(r#"</p><div class="plots">"#);
        for (index, measure) in MEASURES.iter().enumerate() {
            let measured = self.servers.iter().map(|server| {
                let own = outcomes.iter().filter(|it| it.server == *server);
                let point = |it: &Outcome| Some((it.case.ranks.into(), measure.of(it)?.median));
                let mut points: Vec<(f64, f64)> = own.filter_map(point).collect();
                points.sort_by(|a, b| a.0.total_cmp(&b.0));
                Line { colour: self.colour(server), points, is_projected: false }
            });
            // Only the time to ready is projected, and has a limit.
            let sweeps = if index == 0 { &sweeps[..] } else { &[] };
            let projected = sweeps.iter().filter_map(|sweep| {
                let (from, to) = sweep.measured.zip(sweep.projected)?;
                let ends = [(from.ranks, from.ready_seconds), (to.ranks, to.ready_seconds)];
                let points = ends.map(|(ranks, time)| (ranks.into(), time * measure.scale)).into();
                Some(Line { colour: self.colour(&sweep.server), points, is_projected: true })
            });
            let lines =
                Vec::from_iter(projected.chain(measured).filter(|it| !it.points.is_empty()));
            let limit = sweeps.first().map(|sweep| sweep.within_seconds * measure.scale);
            if !lines.is_empty() {
                plot::lines(&mut self.html, measure.title, &lines, limit)?;
            }
        }
        self.html.write_str("</div>")
    }

    /// One case on each server.
    fn comparison(&mut self, outcomes: &[Outcome]) -> fmt::Result {
        write!(self.html, r#"<h2>{}</h2><div class="plots">"#, outcomes[0].case)?;
        for measure in &MEASURES {
            let bars = Vec::from_iter(outcomes.iter().filter_map(|it| {
                Some(Bar {
                    label: &it.server,
                    colour: self.colour(&it.server),
                    spread: measure.of(it)?,
                })
            }));
            if !bars.is_empty() {
                plot::bars(&mut self.html, measure.title, &bars)?;
            }
        }
        self.html.push_str("</div>");
        self.table(&percentiles(outcomes))
    }

    fn table(&mut self, table: &Table) -> fmt::Result {
        self.html.push_str(r#"<div class="table"><table>"#);
        for (line, row) in table.rows.iter().enumerate() {
            let tag = if line == 0 { "th" } else { "td" };
            self.html.push_str("<tr>");
            for (column, cell) in row.iter().enumerate() {
                let class = if column < table.label_columns { "label" } else { "figure" };
                write!(self.html, r#"<{tag} class="{class}">{}</{tag}>"#, Escaped(cell))?;
            }
            self.html.push_str("</tr>\n");
        }
        self.html.write_str("</table></div>")
    }

    fn remark(&mut self, text: &str) -> fmt::Result {
        write!(self.html, r#"<p class="remark">{}</p>"#, Escaped(text))
    }

    fn colour(&self, server: &str) -> Colour {
        Colour(self.servers.iter().position(|it| *it == server).unwrap_or_default())
    }
}
