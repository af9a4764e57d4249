//! Output. Names and keys come from other people's programs, so none may steer the terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

/// A reader that has left, as `head` does, is no failure.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// One line to standard error, in one write, since many launchers may share it.
pub fn tell(message: impl Display) {
    let line = format!("muster: {}\n", escape(&message.to_string()));
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(line.as_bytes());
}

pub fn warn(message: impl Display) {
    tell(format_args!("warning: {message}"));
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if steers(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Also escapes the characters that JSON allows bare but a terminal obeys.
pub fn json(value: &serde_json::Value) -> String {
    let mut escaped = String::new();
    for character in format!("{value:#}\n").chars() {
        if steers(character) && character != '\n' {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Escaped cells in left-aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape(&cell))).collect();
    let width = |cell: &String| cell.chars().count();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let mut table = String::new();
    for row in &rows {
        for (cell, column_width) in row.iter().zip(widths) {
            table.push_str(cell);
            table.extend(std::iter::repeat_n(' ', column_width - width(cell) + 2));
        }
        table.truncate(table.trim_end_matches(' ').len());
        table.push('\n');
    }
    table
}

/// Controls, line separators, and the marks that reorder or hide text.
fn steers(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{2069}' | '\u{feff}'
        )
}
