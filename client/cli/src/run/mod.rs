//! `muster run`: lease or join a job, and run a command whose ranks meet there.
//!
//! `plan` decides everything that needs no server, so a mistake is refused before a job exists.

mod child;
mod context;
mod description;
mod exports;
mod fan_out;
mod hold;
mod host;
mod in_place;
mod launcher;
mod names;
mod paddle;
mod plan;
#[cfg(test)]
mod plan_tests;
mod position;
mod prolog;
mod route;
mod scheduler;
mod shim;
mod torch_npu;
mod torchrun;

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::api::{Api, Job, Target};
use crate::arguments::RunArgs;
use crate::failure::{Failure, Kind};
use crate::terminal;
use crate::variables::{Exports, Variables, unset};
use child::Supervisor;
use context::Context;
pub use hold::hold;
use launcher::Launcher;
pub use names::unique;
use plan::{Decision, Plan};
pub use prolog::prolog;

/// How long a job may go without a client before its launcher says so.
const UNREACHED_OF_NOTE: Duration = Duration::from_secs(60);

pub fn run(launch: &RunArgs, api: Api, variables: &Variables) -> Result<ExitCode, Failure> {
    let context = Context::of(variables)?;
    // It lives until the job is left, so that a second Ctrl-C cannot prevent that.
    let mut supervisor = Supervisor::new()?;
    let dropped = Exports::from_iter(context.dropped.iter().map(|name| unset(name)));
    if let Some(mpirun) = fan_out::with_a_launcher_for_each_rank(launch, &api, &context.variables) {
        return supervisor.run(with(mpirun, dropped), true).map(child::end_as);
    }
    let Some((program, arguments)) = launch.command.split_first() else {
        return Err(Kind::Usage.because("there is no command to run"));
    };
    let mut command = Command::new(program);
    command.args(arguments);
    let stops_its_workers = torchrun::is_run_by(&launch.command);

    let decision = Plan::for_command(launch, &api.address().to_string(), &context)?;
    let joined = match decision {
        Decision::Join(plan) => supervisor.prepare(|| join(&api, *plan))?,
        Decision::RunAsStock(why) => Err(why),
    };
    let (plan, launcher) = match joined {
        Ok(joined) => joined,
        Err(why) => {
            terminal::tell(format_args!("the command runs without Muster: {why}"));
            let ours = [unset(description::VARIABLE)].into_iter().chain(prolog::undo(variables));
            let command = with(command, [dropped, ours.collect()].concat());
            return supervisor.run(command, stops_its_workers).map(child::end_as);
        }
    };
    let job = launcher.job.clone();
    introduce(&plan, &launcher, &context.variables);

    let mut more = paddle::exports(launch, &plan.defaults, &job, &context.variables);
    more.extend(torch_npu::exports(&job, &context.variables));
    let command = with(command, exports::for_command(&plan, &launcher, more, &api, &context));
    let (running, ended) = mpsc::channel();
    if plan.join.claim.rank.is_none_or(|rank| rank == 0) && !plan.dials_master {
        let (api, job, is_relayed) = (api.clone(), job.clone(), launcher.is_relayed);
        // Without the thread there is only a line less.
        let _ =
            thread::Builder::new().spawn(move || watch_for_clients(&api, &job, is_relayed, &ended));
    }
    let status = supervisor.run(command, stops_its_workers);
    drop(running);

    let number = match &status {
        Ok(status) => status.code().or(status.signal().map(|signal| -signal)),
        Err(failure) => Some(failure.kind as i32),
    };
    let departure = launcher.leave(&api, number);
    let status = status?;
    if !status.success() {
        paddle::advice_on_failure(launch, plan.join.claim.rank, &job)
            .into_iter()
            .for_each(terminal::warn);
    }
    if departure.is_some_and(|it| it.is_last && !it.was_reached) && !plan.dials_master {
        // A command that failed may simply not have got that far.
        let advice = ". If its ranks met, look for a script that sets its own MASTER_ADDR";
        let advice = if status.success() { advice } else { "" };
        terminal::warn(format_args!(
            "the command ended and nobody had connected to job {} on {}{advice}",
            job.full_name(),
            job.address()
        ));
    }
    Ok(child::end_as(status))
}

/// The inner error says why the command must run as on stock after all.
fn join(api: &Api, mut plan: Plan) -> Result<Result<(Plan, Launcher), String>, Failure> {
    let launcher = match Launcher::join(api, &plan) {
        Err(failure) if plan.ask.is_some() && failure.kind == Kind::Unavailable => {
            terminal::tell(format_args!("{failure}; the command starts, and dials it itself"));
            plan.dial_in_place_of_asking();
            Launcher::join(api, &plan)
        }
        outcome => outcome,
    }?;
    // With no name and no rank, the user's port may be all that joins this command to another.
    let given = launcher.master.as_ref().map(|master| master.port);
    let is_alone = plan.is_fresh && plan.join.claim.rank.is_none() && !plan.dials_master;
    if let Some(port) = plan.master_port.filter(|&port| is_alone && given != Some(port)) {
        launcher.leave(api, Some(0));
        return Ok(Err(format!(
            "port {port} is taken. To go through it, give each launcher of one job its RANK, and \
             separate jobs separate ports"
        )));
    }
    Ok(Ok((plan, launcher)))
}

fn with(mut command: Command, exports: Exports) -> Command {
    for (name, value) in exports {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// Says what the user cannot know, and tells the server of hosts that will have no launcher.
fn introduce(plan: &Plan, launcher: &Launcher, variables: &Variables) {
    let job = &launcher.job;
    let may_meet_elsewhere = plan.dials_master || plan.has_torchrun_address;
    if plan.is_fresh && plan.ask.is_none() && plan.wanted.attempt.is_none() && !may_meet_elsewhere {
        terminal::tell(format_args!("job {} on {}", job.name, job.address()));
    }
    if let (Some(asked_for), Some(master), true) =
        (plan.master_port, &launcher.master, launcher.is_relayed)
        && master.port != asked_for
    {
        terminal::warn(format_args!(
            "port {asked_for} is taken, so MASTER_PORT is {}",
            master.port
        ));
    }
    if plan.fans_out && job.closed {
        match fan_out::allocation(variables) {
            Some(hosts) => launcher.relay.admit(&hosts),
            None if job.options.networks.is_empty() => terminal::warn(
                "the job admits only hosts that have a launcher, so name the others with --network",
            ),
            None => {}
        }
    }
}

fn watch_for_clients(api: &Api, job: &Job, is_relayed: bool, ended: &Receiver<()>) {
    let is_running = ended.recv_timeout(UNREACHED_OF_NOTE) == Err(RecvTimeoutError::Timeout);
    if is_running && api.show(Target::Attempt(job)).is_ok_and(|job| job.value.clients_seen == 0) {
        // The relay's own link has shown that this node can reach the job's port.
        let cause = match is_relayed {
            true => "",
            false => {
                ", a firewall may block job_ports for the other nodes, the server's `advertise` may be wrong for them"
            }
        };
        terminal::warn(format_args!(
            "nobody has reached job {} on {} after a minute. The ranks may be meeting at another \
             address than MASTER_ADDR and MASTER_PORT{cause}, or they may still be starting",
            job.full_name(),
            job.address()
        ));
    }
}
