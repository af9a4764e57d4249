//! `muster`, the command that launches, lists and diagnoses jobs through musterd's job API.
//! The library target is internal.

mod api;
mod arguments;
mod bootstrap_id;
mod drain;
mod failure;
mod for_load;
mod lookup;
mod owner;
mod records;
mod relay;
mod reports;
mod run;
mod status;
mod terminal;
mod upgrade;
mod variables;
mod way_back;
mod why;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

pub use api::Address;
use api::Api;
pub use arguments::ServerFlags;
use arguments::{Arguments, Command};
pub use failure::{Failure, Kind};
pub use for_load::{JobApi, link_as_a_node};
use reports::print;
use variables::Variables;

pub fn main() -> ExitCode {
    let Arguments { server, command } = Arguments::parse();
    let variables = Variables::of_this_process();
    let api = || Api::new(&server, &variables);
    let outcome = match command {
        Command::Run(launch) => api()
            .and_then(|api| run::run(&launch, api, &variables))
            .map_err(Failure::of_the_launcher),
        Command::Job { action, format } => {
            api().and_then(|api| reports::job(&api, &action, format)).and_then(print)
        }
        Command::Why { name, format } => {
            api().and_then(|api| why::why(&api, &name, format)).and_then(print)
        }
        Command::Hosts { filter, format } => {
            api().and_then(|api| records::hosts(&api, &filter, format)).and_then(print)
        }
        Command::Status { format } => {
            api().and_then(|api| status::status(&api, format)).and_then(print)
        }
        Command::BootstrapId(args) => {
            api().and_then(|api| bootstrap_id::mint(&api, &args)).and_then(print)
        }
        Command::Drain(args) => api().and_then(|api| drain::drain(&api, &args)),
        Command::Upgrade { force, format } => {
            api().and_then(|api| upgrade::upgrade(&api, force, format)).and_then(print)
        }
        Command::Prolog => run::prolog(&variables).and_then(print),
        Command::Hold(args) => run::hold(&args, api(), &variables),
        Command::Relay { serve } => relay::serve(&serve, api(), &variables),
        Command::Completions { shell } => print(completions(shell)),
    };
    outcome.unwrap_or_else(|failure| {
        terminal::tell(&failure);
        ExitCode::from(failure.kind as u8)
    })
}

fn completions(shell: clap_complete::Shell) -> String {
    // Into memory, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "muster", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
