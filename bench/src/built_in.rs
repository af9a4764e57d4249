//! `musterd` and `muster` are built in: bench runs its own binary again under their names.
//!
//! A process of its own has its own open-file limit, and shares nothing with the ranks.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{Command, ExitCode};

/// Internal. It is followed by `musterd`'s arguments.
const AS_MUSTERD: &str = "--as-musterd";
/// Internal. It is no flag, since `muster` runs itself again for its relay.
const AS_MUSTER: &str = "BENCH_AS_MUSTER";

/// `None` if this process is bench itself.
pub fn run_if_asked() -> Option<ExitCode> {
    if std::env::var_os(AS_MUSTER).is_some() {
        return Some(muster_cli::main());
    }
    let mut arguments = std::env::args_os().skip(1);
    (arguments.next()? == AS_MUSTERD)
        .then(|| musterd::main(std::iter::once("musterd".into()).chain(arguments)))
}

/// With a `path`, that build is run in place of ours.
pub fn musterd(path: Option<&Path>) -> io::Result<Command> {
    let mut command = Command::new(program(path)?);
    command.args(path.is_none().then_some(AS_MUSTERD));
    Ok(command)
}

/// Adds it as the next argument of `wrapper`, which is to run it.
pub fn add_muster(wrapper: &mut Command, path: Option<&Path>) -> io::Result<()> {
    wrapper.arg(program(path)?).envs(path.is_none().then_some((AS_MUSTER, "1")));
    Ok(())
}

fn program(path: Option<&Path>) -> io::Result<OsString> {
    Ok(path.map_or_else(std::env::current_exe, |path| Ok(path.into()))?.into())
}
