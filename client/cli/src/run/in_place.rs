//! `muster hold --in-place`: a job in place of one stock store, for a program that has no launcher.
//!
//! Nobody has asked for Muster, so no failure may cost the program anything. The process that would
//! host the store decides alone: either its relay has the port, or its own store does. The others
//! ask there. Both speak PyTorch's protocol, so one that cannot join the job just dials that port.

use std::os::unix::process::parent_id;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use muster_relay::driver::JoinRequest;
use muster_wire::relay::Claim;
use serde_json::{Value, json};

use super::context::Context;
use super::description::Address;
use super::launcher::{Launcher, Pause, answers_at};
use super::plan::Plan;
use super::position::Position;
use super::{fan_out, names};
use crate::api::{Api, Settings};
use crate::arguments::HoldArgs;
use crate::failure::{Failure, Kind};
use crate::relay::{self, WantedJob};
use crate::variables::Variables;

/// For a server that is away or full, unless MUSTER_RETRY_FOR says otherwise.
const RETRY_FOR: Duration = Duration::from_secs(1);
/// What one that does not answer gets on top of that.
const SILENCE_MAX: Duration = Duration::from_secs(4);

/// `None` if the store at the address is not a relay's, or nothing has come to listen there.
pub fn join(
    args: &HoldArgs,
    api: Result<Api, Failure>,
    variables: &Variables,
) -> Result<Option<(Launcher, Value, Api)>, Failure> {
    let address = args.master_host.clone().zip(args.master_port);
    let Some(address) = address.map(|(host, port)| Address { host, port }) else { return Ok(None) };
    let mut plan = plan(args, &Context::of(variables)?);
    let start = Instant::now();
    let ask = |plan: &Plan, spent| ask(&address, plan, spent, start);
    // Before anything else can fail, since only the host is to speak of a launch that is stock.
    if !args.hosts {
        let Some(wanted) = ask(&plan, None) else { return Ok(None) };
        plan.wanted = wanted;
    }
    let api = stated(api?, variables)?.with_patience(RETRY_FOR);
    let mut launcher = loop {
        match join_in_time(&api, &plan, args.hosts, variables) {
            // We are early for the program's next store, and the host has yet to close its last.
            Err(failure) if failure.kind == Kind::Conflict && !args.hosts => {
                let Some(wanted) = ask(&plan, plan.wanted.attempt.clone()) else { return Ok(None) };
                plan.wanted = wanted;
            }
            outcome => break outcome?,
        }
    };
    let mut port = address.port;
    if args.hosts {
        // From here on other ranks may join, so there is no way back to stock.
        relay::outlive_warnings()?;
        port = launcher.relay.listen((port != 0).then_some(port)).map_err(|cause| {
            Failure::other(format!("the relay cannot listen on port {port}: {cause}"))
        })?;
        launcher.master = Some(Address { port, ..address });
    }
    let relay = launcher.relay.address;
    let facts =
        json!({"name": launcher.job.name, "address": (relay.ip(), relay.port()), "port": port});
    Ok(Some((launcher, facts, api)))
}

fn plan(args: &HoldArgs, context: &Context) -> Plan {
    let mut plan = Plan::for_job(&args.join_flags, "", Position::default(), context);
    if let (true, Some(job)) = (plan.is_fresh, context.variables.text("SLURM_JOB_ID")) {
        plan.wanted.name = names::valid_id(&format!("slurm-{job}"));
    }
    // Each stock store has keys of its own, however many a step makes.
    let step = plan.wanted.launch_id.take().unwrap_or_default();
    plan.wanted.launch_id =
        Some(names::valid_id(&format!("{step}.{:012x}", names::unique() >> 16)));
    plan.join = JoinRequest {
        claim: Claim { rank: args.rank, launchers: None, is_agent: args.rank.is_none() },
        command_rank: args.rank,
        rank_pid: Some(parent_id()),
        ..JoinRequest::default()
    };
    let patience = args.wait.unwrap_or(plan.patience);
    Plan { patience, needs_relay: true, is_for_one_attempt: true, ..plan }
}

/// Waits until something other than the relay of the attempt `spent` listens at the address.
fn ask(address: &Address, plan: &Plan, spent: Option<String>, start: Instant) -> Option<WantedJob> {
    let mut pause = Pause::default();
    while start.elapsed() < plan.patience {
        match answers_at(address, &plan.wanted).next() {
            Some(Some(wanted)) if wanted.attempt == spent => {}
            Some(answer) => return answer,
            None => {}
        }
        pause.take();
    }
    None
}

/// The default is a port of this host, where some other job may well have its store.
fn stated(api: Api, variables: &Variables) -> Result<Api, Failure> {
    match variables.get("MUSTER_SERVER").is_some() || Settings::load(variables)?.server.is_some() {
        true => Ok(api),
        false => Err(Kind::Usage.because("neither client.toml nor MUSTER_SERVER names a server")),
    }
}

/// A join that is given up on ends with our process.
fn join_in_time(
    api: &Api,
    plan: &Plan,
    hosts: bool,
    variables: &Variables,
) -> Result<Launcher, Failure> {
    let (server, patience) = (api.address(), api.patience(RETRY_FOR).saturating_add(SILENCE_MAX));
    let (api, plan, variables) = (api.clone(), plan.clone(), variables.clone());
    let join = move || {
        let launcher = Launcher::join(&api, &plan)?;
        match hosts.then(|| admit_plain_clients(&launcher, &variables)) {
            Some(Err(failure)) => {
                launcher.leave(&api, Some(0));
                Err(failure)
            }
            _ => Ok(launcher),
        }
    };
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(join()))).map_err(Failure::other)?;
    outcome.recv_timeout(patience).unwrap_or_else(|_| {
        let seconds = patience.as_secs();
        let cause = format!("{server}, or one of its job_ports, has not answered in {seconds} s");
        Err(Kind::Unavailable.because(cause))
    })
}

/// Some node may lack the prolog, a token or a route to the server, and its ranks must be served.
fn admit_plain_clients(launcher: &Launcher, variables: &Variables) -> Result<(), Failure> {
    let job = &launcher.job;
    if job.options.tls || job.options.relay_only {
        return Err(Failure::other(
            "this tenant's jobs admit no plain client, so use `muster run`",
        ));
    }
    if job.closed {
        let is_alone = variables.text("SLURM_JOB_NUM_NODES").as_deref() == Some("1");
        match fan_out::allocation(variables).filter(|hosts| !hosts.is_empty()) {
            Some(hosts) => launcher.relay.admit(&hosts),
            None if is_alone => {}
            None => return Err(Failure::other("scontrol did not list the nodes to be admitted")),
        }
    }
    Ok(())
}
