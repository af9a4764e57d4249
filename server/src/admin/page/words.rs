//! Numbers, states and links, as both views write them.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use maud::{Markup, html};
use muster_api::{Job, Timestamp};
use url::form_urlencoded::Serializer;

/// A state's mark, which tells it apart without colour, and its class in the style sheet.
pub fn look(state: &str) -> (&'static str, &'static str) {
    match state {
        "failed" | "unhealthy" => ("×", "bad"),
        "lost" | "unreachable" | "stuck" => ("!", "bad"),
        "unreported" => ("?", "missing"),
        "not_connected" | "draining" => ("○", "missing"),
        "launched" => ("+", "over"),
        "disconnected" | "ended" => ("–", "over"),
        "succeeded" => ("✓", "over"),
        _ => ("·", "good"),
    }
}

pub fn state(state: &str) -> Markup {
    let (mark, class) = look(state);
    html! { span.state { i.cell.(class) aria-hidden="true" { (mark) } (state.replace('_', " ")) } }
}

pub fn job_state(job: &Job) -> &str {
    match &job.outcome {
        _ if job.stuck => "stuck",
        Some(outcome) => outcome,
        None => &job.state,
    }
}

/// With its id, so that it leads to that attempt even after a relaunch.
pub fn job_link(full_name: &str, tenant: &str, id: &str) -> Markup {
    let pairs = [("job", full_name), ("tenant", tenant), ("id", id)];
    let view = Serializer::new(String::new()).extend_pairs(pairs).finish();
    html! { a href={ "#" (view) } { (full_name) } }
}

pub fn bytes(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// In its two largest units.
pub fn seconds(seconds: f64) -> String {
    if seconds < 10.0 {
        return format!("{seconds:.1}s");
    }
    let whole = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    Vec::from_iter(whole.split(' ').take(2)).join(" ")
}

pub fn ago(at: Timestamp) -> Markup {
    let age = SystemTime::now().duration_since(at.0).unwrap_or_default().as_secs();
    let age = if age < 10 { format!("{age}s") } else { seconds(age as f64) };
    html! { time datetime=(at) title=(at) { (age) " ago" } }
}

/// A table that scrolls sideways by itself on a narrow screen.
pub fn table(id: &str, headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.table id=(id) { table {
            thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
            tbody { (rows) }
        } }
    }
}
