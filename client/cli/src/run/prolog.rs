//! `muster prolog`: the lines by which Slurm's TaskProlog gives a task the shim.

use std::env;

use super::context::Context;
use super::shim;
use crate::failure::Failure;
use crate::variables::{Exports, Variables, set};

/// Our executable, for the shim. `client/python`'s `_launcher.py` has the same name.
const VARIABLE: &str = "MUSTER_PROLOG";

/// Slurm 22.05 would cut a longer line short, and the user's PYTHONPATH with it.
const LINE_BYTES_MAX: usize = 4094;

/// Empty if the task is to stay as it is.
pub fn prolog(variables: &Variables) -> Result<String, Failure> {
    let has_opted_out = variables.text("MUSTER_AUTO").as_deref() == Some("0");
    // As in `muster run -- srun ...`, where the task has that launcher's shim.
    if has_opted_out || Context::of(variables)?.outer.is_some() {
        return Ok(String::new());
    }
    let command = env::current_exe().map_err(Failure::other)?;
    let path = shim::python_path_at_home(variables);
    let lines = path.and_then(|path| {
        Some(export(VARIABLE, command.to_str()?)? + &export("PYTHONPATH", path.to_str()?)?)
    });
    Ok(lines.unwrap_or_default())
}

/// For a command that has been said to run without Muster.
pub fn undo(variables: &Variables) -> Exports {
    Exports::from_iter(variables.get(VARIABLE).map(|_| set(VARIABLE, "")))
}

/// `None` if Slurm would not pass the value on as it is.
fn export(name: &str, value: &str) -> Option<String> {
    let line = format!("export {name}={value}\n");
    let is_plain = !value.contains('\n') && value.trim_end() == value;
    (is_plain && line.len() <= LINE_BYTES_MAX).then_some(line)
}
