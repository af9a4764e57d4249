//! Asking torchrun's own interpreter whether it has Muster's plug-in.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::programs::{self, is_python};
use crate::terminal;
use crate::variables::Variables;

/// Reads metadata alone, since importing PyTorch takes seconds. torchrun loads plug-ins from 2.6.
const PROBE: &str = r#"
import re
from importlib import metadata
points, group = metadata.entry_points(), "torchrun.handlers"
points = points.select(group=group) if hasattr(points, "select") else points.get(group, ())
usable = any(point.name == "muster" for point in points) and [
    int(number) for number in re.findall(r"\d+", metadata.version("torch"))[:2]
] >= [2, 6]
print("usable" if usable else "absent")
"#;

/// `launcher` is a Python with its options, or the `torchrun` script.
pub fn is_installed(launcher: &[String], variables: &Variables) -> bool {
    let Some((program, options)) = launcher.split_first() else { return false };
    let python = match is_python(program) {
        true => programs::locate(program, variables),
        false => interpreter_of(program, variables),
    };
    let Some(python) = python else { return false };
    let probe =
        Command::new(&python).args(options).args(["-c", PROBE]).stdin(Stdio::null()).output();
    let reason = match probe {
        Ok(output) if output.status.success() => return output.stdout.ends_with(b"usable\n"),
        Ok(output) => String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("").into(),
        Err(error) => error.to_string(),
    };
    terminal::warn(format_args!(
        "doing without the torchrun plug-in, since {} cannot say if it has it: {reason}",
        python.display()
    ));
    false
}

/// An installer names the interpreter on the first line, or on the second if its path is long.
/// A version manager's shim names none, but has one beside it.
fn interpreter_of(script: &str, variables: &Variables) -> Option<PathBuf> {
    let script = programs::locate(script, variables)?;
    let text = programs::head(&script)?;
    let words = text.trim_start_matches("#!").lines().take(2).flat_map(str::split_whitespace);
    let named = words.map(|word| word.trim_matches(['"', '\''])).filter(|word| is_python(word));
    let beside = ["python", "python3"].map(|name| script.with_file_name(name));
    named
        .filter_map(|word| programs::locate(word, variables))
        .chain(beside.into_iter().filter(|path| path.is_file()))
        .next()
}
