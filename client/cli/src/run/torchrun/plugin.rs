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
print(usable)
"#;

pub fn is_installed(launcher: &[String], variables: &Variables) -> bool {
    ask(launcher, PROBE, variables).is_some_and(|(python, answer)| {
        answer.unwrap_or_else(|reason| {
            terminal::warn(format_args!(
                "doing without the torchrun plug-in, since {} cannot say if it has it: {reason}",
                python.display()
            ));
            false
        })
    })
}

/// The interpreter, and whether `question` prints `True` there. `launcher` is a Python with its
/// options, or the `torchrun` script.
pub fn ask(
    launcher: &[String],
    question: &str,
    variables: &Variables,
) -> Option<(PathBuf, Result<bool, String>)> {
    let (program, options) = launcher.split_first()?;
    let python = match is_python(program) {
        true => programs::locate(program, variables),
        false => interpreter_of(program, variables),
    }?;
    let probe =
        Command::new(&python).args(options).args(["-c", question]).stdin(Stdio::null()).output();
    let answer = match probe {
        Ok(output) if output.status.success() => Ok(output.stdout.ends_with(b"True\n")),
        Ok(output) => {
            Err(String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("").into())
        }
        Err(error) => Err(error.to_string()),
    };
    Some((python, answer))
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
