//! Prometheus's text format, for series that are written from live state.

use std::fmt::{Display, Write};

use metrics_exporter_prometheus::formatting::{write_help_line, write_type_line};

use crate::reactor::Durations;

pub type Labels<'a> = &'a [(&'a str, &'a str)];

pub struct Exposition(pub String);

/// The series of one metric.
pub struct Family<'a> {
    text: &'a mut String,
    name: &'static str,
}

impl Exposition {
    pub fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "counter", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "histogram", help)
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> Family<'_> {
        write_help_line(&mut self.0, name, None, None, help);
        write_type_line(&mut self.0, name, None, None, kind);
        Family { text: &mut self.0, name }
    }
}

impl Family<'_> {
    pub fn value(&mut self, value: impl Display) {
        self.series(&[], value);
    }

    pub fn series(&mut self, labels: Labels<'_>, value: impl Display) {
        self.line("", labels, value);
    }

    /// `bounds` are the buckets' upper ends, in microseconds.
    pub fn distribution(&mut self, labels: Labels<'_>, bounds: &[u64], durations: &Durations) {
        for &bound in bounds {
            let seconds = (bound as f64 / 1e6).to_string();
            self.line(
                "_bucket",
                &[labels, &[("le", &seconds)]].concat(),
                durations.count_up_to(bound),
            );
        }
        self.line("_bucket", &[labels, &[("le", "+Inf")]].concat(), durations.count());
        self.line("_sum", labels, durations.total().as_secs_f64());
        self.line("_count", labels, durations.count());
    }

    fn line(&mut self, suffix: &str, labels: Labels<'_>, value: impl Display) {
        // Writing to a `String` cannot fail.
        write!(self.text, "{}{suffix}", self.name).ok();
        for (index, (label, text)) in labels.iter().enumerate() {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            write!(self.text, "{}{label}=\"{text}\"", if index == 0 { '{' } else { ',' }).ok();
        }
        writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" }).ok();
    }
}
