//! `musterd` as a process: arguments, signals and the exit status.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::settings::{Invocation, Settings};
use crate::{Server, admin, host, logging, reactor};

/// As for a bad flag. Any other failure is 1.
const BAD_SETTINGS: u8 = 2;

/// The whole program. `args` starts with its name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let invocation = Invocation::parse(args).unwrap_or_else(|error| error.exit());
    let settings = match invocation.load() {
        Ok(settings) => settings,
        Err(error) => return fail(&error, ExitCode::from(BAD_SETTINGS)),
    };
    host::raise_open_file_limit();
    let report = host::check(&settings, &reactor::probe_io_uring());
    if invocation.check {
        writeln!(io::stdout(), "{report}").ok();
        return if report.is_sufficient() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }

    host::presize_descriptor_table();
    admin::install_recorder();
    let log = logging::start(settings.log_format, settings.log_level);
    report.log();
    let outcome = serve(settings);
    drop(log);
    outcome.map_or_else(|error| fail(&*error, ExitCode::FAILURE), |()| ExitCode::SUCCESS)
}

fn serve(settings: Settings) -> Result<(), Box<dyn Error>> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let server = Server::start(settings)?;
    let signal = signals.forever().find(|&signal| signal != SIGHUP);
    tracing::info!(target: "lifecycle", signal, "stopping");
    drop(server);
    Ok(())
}

fn fail(error: &dyn Error, status: ExitCode) -> ExitCode {
    writeln!(io::stderr(), "musterd: {error}").ok();
    status
}
