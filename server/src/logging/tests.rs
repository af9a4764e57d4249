//! Events in, lines out.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tracing::{debug, info, warn};

use super::*;

const HOSTILE: &str = "a\nb\r\x1b[2J\x7f\u{9b}\u{2028}\u{202e}\" x=\\é";

/// Runs `events` with no writer thread, as if the reader had stalled, and then writes all that is
/// owed. Returns the metrics.
fn run(format: LogFormat, mut sink: impl Write, events: impl FnOnce()) -> String {
    let log = Arc::new(Log::new(format, Level::INFO));
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        tracing::subscriber::with_default(Arc::clone(&log), events);
        log.queue.flush(Duration::ZERO);
        log.write_turn(log.queue.next_turn(), &mut sink);
    });
    recorder.handle().render()
}

fn as_text(events: impl FnOnce()) -> String {
    let mut output = Vec::new();
    run(LogFormat::Text, &mut output, events);
    String::from_utf8(output).unwrap()
}

fn as_json(events: impl FnOnce()) -> (Vec<Value>, String) {
    let mut output = Vec::new();
    let metrics = run(LogFormat::Json, &mut output, events);
    let lines = str::from_utf8(&output).unwrap().lines();
    (lines.map(|line| serde_json::from_str(line).unwrap()).collect(), metrics)
}

#[track_caller]
fn assert_lost(metrics: &str, reason: &str, count: u64) {
    let series = format!("muster_log_lines_dropped_total{{reason=\"{reason}\"}} {count}\n");
    assert!(metrics.contains(&series), "{metrics}");
}

#[test]
fn a_text_line_has_a_time_a_level_a_message_and_fields() {
    let output = as_text(|| {
        debug!("below the level");
        info!(job = "train", ranks = 4, cause = "too long", "job ended");
    });
    let (time, rest) = output.split_once(' ').unwrap();
    assert!(humantime::parse_rfc3339(time).is_ok(), "{time}");
    assert_eq!(rest, "INFO  job ended job=train ranks=4 cause=\"too long\"\n");
}

#[test]
fn a_json_line_is_flat_and_typed() {
    let (lines, _) = as_json(|| warn!(n = -1, ok = true, share = f64::NAN, level = 0.5, "hello"));
    let expected = json!({
        "timestamp": lines[0]["timestamp"].as_str().unwrap(), "level": "WARN", "message": "hello",
        "n": -1, "ok": true, "share": "NaN", "level_": 0.5,
    });
    assert_eq!(lines, [expected]);
}

#[test]
fn control_characters_stay_escaped() {
    let event = || warn!(plain = HOSTILE, shown = %HOSTILE, "{HOSTILE}");
    let text = as_text(event);
    assert!(text.trim_end().chars().all(|c| matches!(c, ' '..='~' | 'é')), "{text:?}");
    assert!(text.contains(r#" plain="a\nb\u000d\u001b[2J\u007f\u009b\u2028\u202e\" x=\\é" "#));

    let (lines, _) = as_json(event);
    for field in ["message", "plain", "shown"] {
        assert_eq!(lines[0][field], HOSTILE);
    }
}

#[test]
fn a_long_field_is_cut_between_characters() {
    let (lines, _) = as_json(|| info!(key = "€".repeat(10_000), "long"));
    assert_eq!(lines[0]["key"], "€".repeat(line::FIELD_BYTES_MAX / 3) + "…");
}

#[test]
fn a_storm_is_suppressed_before_formatting_and_accounted_for() {
    let formatted = AtomicU64::new(0);
    let costly = fmt::from_fn(|f| write!(f, "{}", formatted.fetch_add(1, Relaxed)));
    let (lines, metrics) = as_json(|| {
        (0..10_000).for_each(|_| warn!(%costly, "storm"));
        info!("bystander");
    });

    let [storm @ .., bystander, report] = &lines[..] else { panic!("{lines:?}") };
    let written = storm.len() as u64;
    assert!(written >= limiter::BURST_LINES.into());
    assert_eq!(formatted.load(Relaxed), written);
    assert_eq!(bystander["message"], "bystander");
    assert_eq!(report["suppressed"], 10_000 - written);
    assert!(report["source"].as_str().unwrap().starts_with(file!()));
    assert_lost(&metrics, "rate_limit", 10_000 - written);
}

#[test]
fn only_the_queue_bounds_lifecycle_lines() {
    let padding = "x".repeat(2000);
    let sent = queue::QUEUE_BYTES_MAX / padding.len();
    let (lines, metrics) = as_json(|| (0..sent).for_each(|_| info!(target: "lifecycle", padding)));

    let (report, written) = lines.split_last().unwrap();
    assert!(written.len() > sent * 9 / 10);
    assert_eq!(report["dropped"], sent - written.len());
    assert_lost(&metrics, "queue_full", (sent - written.len()) as u64);
}

#[test]
fn a_reader_that_leaves_costs_only_the_lines() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.shutdown(Shutdown::Both).unwrap();
    assert_lost(&run(LogFormat::Text, ours, || info!("unheard")), "write_failed", 1);
}

#[test]
fn the_writer_reports_a_storm_that_nothing_follows() {
    let log = Arc::new(Log::new(LogFormat::Text, Level::INFO));
    tracing::subscriber::with_default(Arc::clone(&log), || (0..1000).for_each(|_| warn!("storm")));
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    thread::spawn(move || log.write_to(ours));
    assert!(BufReader::new(theirs).lines().any(|line| line.unwrap().contains("suppressed=")));
}

#[test]
fn a_stalled_reader_holds_up_neither_logging_nor_exit() {
    let (reader, writer) = io::pipe().unwrap();
    let log = Arc::new(Log::new(LogFormat::Text, Level::INFO));
    let for_writer = Arc::clone(&log);
    thread::spawn(move || for_writer.write_to(writer));

    // Far more than a pipe holds.
    let padding = "x".repeat(2000);
    tracing::subscriber::with_default(Arc::clone(&log), || {
        (0..1000).for_each(|_| info!(target: "lifecycle", padding));
        info!("last");
    });
    drop(LogGuard(Some(log)));

    let lines = BufReader::new(reader).lines().map(Result::unwrap);
    assert_eq!(lines.take_while(|line| !line.ends_with("last")).count(), 1000);
}
