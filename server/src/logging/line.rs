//! One event as one line of text or JSON. Clients choose much of what is in a field, so nothing in
//! one can end the line, forge another field or steer a terminal.

use std::fmt::{self, Debug, Display, Write};
use std::time::SystemTime;

use tracing::Level;
use tracing::field::{Field, Visit};

use crate::settings::LogFormat;

/// A longer message or field is cut and ends in an ellipsis. A key alone may be 64 KiB.
pub(super) const FIELD_BYTES_MAX: usize = 2048;

pub(super) struct Line {
    format: LogFormat,
    level: Level,
    /// Escaped, but not quoted.
    message: String,
    fields: String,
}

impl Line {
    pub(super) fn new(format: LogFormat, level: Level, message: &str) -> Self {
        Self { format, level, message: message.into(), fields: String::new() }
    }

    pub(super) fn text(&mut self, name: &str, value: impl Display) {
        let value = escape(&clip(value), true);
        let is_word = !value.is_empty() && !value.contains([' ', '=', '\\']) && value.is_ascii();
        if self.format == LogFormat::Text && is_word {
            self.field(name, value);
        } else {
            self.field(name, format_args!("\"{value}\""));
        }
    }

    pub(super) fn number(&mut self, name: &str, value: u64) {
        self.field(name, value);
    }

    fn field(&mut self, name: &str, literal: impl Display) {
        // JSON readers would let such a field replace the line's own.
        let suffix = if matches!(name, "timestamp" | "level" | "message") { "_" } else { "" };
        self.fields += &match self.format {
            LogFormat::Text => format!(" {name}{suffix}={literal}"),
            LogFormat::Json => format!(",\"{name}{suffix}\":{literal}"),
        };
    }

    pub(super) fn finish(self) -> String {
        let Self { format, level, message, fields } = self;
        let now = humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH));
        match format {
            LogFormat::Text => format!("{now} {level:5} {message}{fields}\n"),
            LogFormat::Json => format!(
                "{{\"timestamp\":\"{now}\",\"level\":\"{level}\",\
                 \"message\":\"{message}\"{fields}}}\n"
            ),
        }
    }

    fn record_text(&mut self, field: &Field, value: impl Display) {
        if field.name() == "message" && self.message.is_empty() {
            self.message = escape(&clip(value), self.format == LogFormat::Json);
        } else {
            self.text(field.name(), value);
        }
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_text(field, format_args!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_text(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.field(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.field(field.name(), value);
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.field(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.field(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        // JSON has no number for infinity or NaN.
        if value.is_finite() {
            self.field(field.name(), value);
        } else {
            self.text(field.name(), value);
        }
    }
}

/// Stops formatting at the limit, so a huge value costs no more than a long one.
fn clip(value: impl Display) -> String {
    struct Clipped(String);

    impl Write for Clipped {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let fits = text.floor_char_boundary(FIELD_BYTES_MAX - self.0.len());
            self.0.push_str(&text[..fits]);
            if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut clipped = Clipped(String::new());
    if write!(clipped, "{value}").is_err() {
        clipped.0.push('…');
    }
    clipped.0
}

/// Uses JSON's escapes in both formats.
fn escape(text: &str, is_quoted: bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' if is_quoted => escaped.push_str("\\\""),
            '\\' => escaped.push_str("\\\\"),
            '\n' => escaped.push_str("\\n"),
            // Controls, then Unicode's line separators and the marks that reorder text.
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}
