//! `muster hold`: a launcher with no command, for the Python package. It answers in lines of JSON,
//! and holds the job until it is told to leave or its input ends.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use muster_api::Timestamp;
use muster_relay::driver::MasterRole;
use muster_wire::relay::{AwaitedRound, CLIENTS_MAX, EXITS_MAX};
use serde::Deserialize;
use serde_json::{Value, json};

use super::context::Context;
use super::description::{Address, Description};
use super::launcher::Launcher;
use super::plan::Plan;
use super::position::Position;
use super::{exports, host, in_place, names, route};
use crate::api::{Api, JobRequest, LaunchRequest, Target};
use crate::arguments::HoldArgs;
use crate::failure::{Failure, Kind};
use crate::variables::Variables;
use crate::{relay, terminal};

/// Without a launch id, a node that comes later than this is taken to begin a launch of its own.
const LATENESS_MAX: Duration = Duration::from_mins(10);

static IS_HOLDING: AtomicBool = AtomicBool::new(false);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// The ranks from the first up to the second run on this node.
    Expect(u32, u32),
    Ranks(u32),
    Awaits(Option<AwaitedRound>),
    Leave(Option<i32>),
    // These are answered.
    End(String),
    StopListening(u16),
    /// Whether a launch of up to so many nodes has just finished without this one.
    IsLate(usize),
}

pub fn hold(
    args: &HoldArgs,
    api: Result<Api, Failure>,
    variables: &Variables,
) -> Result<ExitCode, Failure> {
    let requests = read_requests()?;
    let joined = match args.in_place {
        true => in_place::join(args, api, variables),
        false => api.and_then(|api| {
            let (launcher, facts) = join(args, &api, variables)?;
            Ok(Some((launcher, facts, api)))
        }),
    };
    let (launcher, facts, api) = match joined {
        Ok(Some(joined)) => joined,
        Ok(None) => return answer(Ok(Value::Null)).map(|()| ExitCode::SUCCESS),
        Err(failure) => return answer(Err(failure)).map(|()| ExitCode::FAILURE),
    };
    IS_HOLDING.store(true, SeqCst);
    relay::outlive_warnings()?;
    answer(Ok(facts))?;
    let mut status = None;
    for request in requests {
        match request {
            Request::Expect(first, end) => {
                (first..end).take(CLIENTS_MAX).for_each(|it| launcher.relay.expect(it))
            }
            Request::Ranks(ranks) => {
                let request = JobRequest { ranks: Some(ranks), ..JobRequest::default() };
                if let Err(failure) = api.create(Target::Attempt(&launcher.job), &request) {
                    terminal::warn(format_args!(
                        "`muster why` will not know the job's size: {failure}"
                    ));
                }
            }
            Request::Awaits(round) => launcher.relay.awaits(round),
            Request::Leave(given) => {
                status = given;
                break;
            }
            // It has usually ended by itself.
            Request::End(name) => answer(Ok(api.end(Target::Named(&name)).is_ok().into()))?,
            Request::StopListening(port) => {
                launcher.relay.stop_listening(port);
                answer(Ok(Value::Null))?;
            }
            Request::IsLate(nodes_max) => {
                answer(is_late(&api, &launcher, nodes_max).map(Value::from))?
            }
        }
    }
    // Stock's port closes with its host, though other ranks of this node may keep the relay.
    if let Some(master) = launcher.master.as_ref().filter(|_| args.in_place) {
        launcher.relay.stop_listening(master.port);
    }
    launcher.leave(&api, status);
    Ok(ExitCode::SUCCESS)
}

/// From the start, so that a parent that gives up or dies need not sit out our retries.
fn read_requests() -> Result<Receiver<Request>, Failure> {
    let (sender, requests) = mpsc::sync_channel(1);
    let read = move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        let mut all = lines.map_while(|line| serde_json::from_str(&line).ok());
        let _ = all.try_for_each(|request| sender.send(request));
        if !IS_HOLDING.load(SeqCst) {
            process::exit(0);
        }
    };
    thread::Builder::new().spawn(read).map_err(Failure::other)?;
    Ok(requests)
}

fn answer(outcome: Result<Value, Failure>) -> Result<(), Failure> {
    let outcome = outcome.map_err(|failure| (failure.message, failure.kind as u8));
    terminal::print(&format!("{}\n", json!(outcome))).map_err(Failure::other)
}

fn join(args: &HoldArgs, api: &Api, variables: &Variables) -> Result<(Launcher, Value), Failure> {
    let (context, server) = (Context::of(variables)?, api.address().to_string());
    let mut plan = match (&context.outer, args.round, args.agent) {
        (Some(agent), true, _) => for_round(args, agent),
        (.., true) => for_agent(args, &server, &context)?,
        _ => for_store(args, &server, &context)?,
    };
    plan.wanted.attempt = args.attempt.clone().or(plan.wanted.attempt);
    plan.wanted.request.relay_only =
        args.no_relay_only.then_some(false).or(plan.wanted.request.relay_only);
    plan.patience = args.wait.unwrap_or(plan.patience);
    route::check(plan.needs_relay, plan.direct_reason.as_deref())?;
    let launcher = match (Launcher::join(api, &plan), &plan.join.master) {
        // Another agent on this node has the port.
        (Err(failure), MasterRole::Listen { host, port: Some(port), .. })
            if args.may_host && failure.kind == Kind::Other =>
        {
            plan.ask = Some(Address { host: host.clone(), port: *port });
            plan.join.master = MasterRole::None;
            Launcher::join(api, &plan)
        }
        (outcome, _) => outcome,
    };
    let mut launcher = launcher?;
    let address = match launcher.is_relayed {
        true => (launcher.relay.address.ip().to_string(), launcher.relay.address.port()),
        false => (launcher.job.host.clone(), launcher.job.port),
    };
    launcher.master.take_if(|_| !args.round);
    let exports = if args.store {
        Vec::new()
    } else {
        exports::for_command(&plan, &launcher, Vec::new(), api, &context)
    };
    let exports = exports
        .into_iter()
        .map(|(name, it)| (name, it.map(|it| it.to_string_lossy().into_owned())));
    let facts = json!({
        "name": launcher.job.name,
        "id": launcher.job.id,
        "address": address,
        "is_relayed": launcher.is_relayed,
        "master": launcher.master.as_ref().map(|it| (&it.host, it.port)),
        "node_rank": plan.node_rank,
        "tasks": plan.tasks,
        "exports": BTreeMap::from_iter(exports),
    });
    Ok((launcher, facts))
}

fn for_store(args: &HoldArgs, server: &str, context: &Context) -> Result<Plan, Failure> {
    let position = Position::find(None, None, context)?;
    let mut plan = Plan::for_job(&args.join_flags, server, position, context);
    // A launcher above us, or our own process's first store, has the rank.
    if plan.wanted.attempt.is_some() {
        return Ok(plan);
    }
    if plan.is_fresh {
        return Err(Kind::Usage
            .because("name the job, as in store('train-7'), or start under `muster run`"));
    }
    plan.wanted.request.ranks = position.size;
    plan.join.claim.rank = position.rank.filter(|_| args.attempt.is_none());
    // It may be another than the RANK by which the relay knows our process.
    plan.join.is_direct = true;
    Ok(plan)
}

fn for_agent(args: &HoldArgs, server: &str, context: &Context) -> Result<Plan, Failure> {
    let position = Position { size: None, ..Position::find(None, None, context)? };
    let mut plan = Plan::for_job(&args.join_flags, server, position, context);
    plan.join.claim.is_agent = true;
    if let Some(outer) = &context.outer {
        if outer.fans_out && args.join_flags.job.is_none() {
            (plan.wanted, plan.is_fresh) = (outer.wanted.clone(), false);
        }
        plan.wanted.tls = outer.wanted.tls.clone();
        plan.aliases = outer.masters.clone();
        plan.direct_reason =
            plan.direct_reason.or((!outer.is_relayed).then(|| "its launcher has none".into()));
    }

    // A step that has too few tasks is only a part of the launch, so its id is not the launch's.
    let is_schedulers = plan.wanted.launch_id == context.scheduler.launch_id;
    let is_partial = is_schedulers && plan.tasks.is_some_and(|tasks| tasks < args.nodes);
    let address = args.master_host.clone().zip(args.master_port);
    match address.filter(|_| plan.is_fresh || is_partial) {
        _ if args.alone => {}
        Some((host, port)) if args.hosts || args.may_host => {
            plan.join.master =
                MasterRole::Listen { host, port: Some(port), is_exact: true, publishes: false };
        }
        Some((host, port)) => plan.ask = Some(Address { host, port }),
        None if plan.is_fresh => {
            return Err(Kind::Usage.because(
                "a launch on several nodes needs a name that no other launch uses: give every node \
                 the same `muster run --job NAME`, or without it pass the same --rdzv-id NAME",
            ));
        }
        None => {}
    }
    Ok(plan)
}

fn for_round(args: &HoldArgs, agent: &Description) -> Plan {
    let launch = Some(LaunchRequest { round_of: agent.wanted.attempt.clone(), relayed: false });
    let mut plan = Plan {
        direct_reason: (!agent.is_relayed).then(|| "its agent has none".into()),
        patience: super::plan::PATIENCE_FOR_RANK_0,
        master_host: args.master_host.clone(),
        aliases: agent.masters.clone(),
        ..Plan::default()
    };
    plan.wanted.name = args.join_flags.job.clone().unwrap_or_else(names::fresh_name);
    plan.wanted.request = JobRequest { launch, ..agent.limits.clone() };
    plan.wanted.tls = agent.wanted.tls.clone();
    let stated = args.master_host.clone().zip(args.master_port);
    plan.aliases.extend(stated.map(|(host, port)| Address { host, port }));
    plan.join.master = match args.hosts {
        true => MasterRole::Listen {
            host: args.master_host.clone().unwrap_or_else(host::name),
            port: args.master_port,
            is_exact: false,
            publishes: true,
        },
        false => MasterRole::Await,
    };
    plan
}

fn is_late(api: &Api, launcher: &Launcher, nodes_max: usize) -> Result<bool, Failure> {
    let own = &launcher.job;
    let is_recent = |at: Timestamp| {
        own.launch_id.is_some() || at.0.elapsed().unwrap_or_default() < LATENESS_MAX
    };
    // The latest come first.
    for job in api.list(true)?.value.jobs {
        let is_ours = (job.full_name(), &job.tenant) == (own.full_name(), &own.tenant);
        if is_ours && job.ended_at.is_some_and(is_recent) {
            let exits = api.why(Target::Attempt(&job))?.value.exits;
            if !exits.is_empty() && exits.iter().all(|exit| exit.status == Some(0)) {
                let is_whole = exits.len() < EXITS_MAX;
                let hosts = BTreeSet::from_iter(exits.into_iter().map(|exit| exit.host));
                return Ok(is_whole && hosts.len() < nodes_max && !hosts.contains(&host::name()));
            }
        }
    }
    Ok(false)
}
