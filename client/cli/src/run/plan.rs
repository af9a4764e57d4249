//! What a launcher decides before it asks the server: its job, its rank and its `MASTER_ADDR`.

use std::time::Duration;

use muster_relay::driver::{JoinRequest, MasterRole};
use muster_wire::relay::Claim;

use super::context::Context;
use super::description::Address;
use super::position::Position;
use super::{fan_out, host, names, paddle, route, torchrun};
use crate::api::JobRequest;
use crate::arguments::{JoinFlags, RunArgs};
use crate::failure::{Failure, Kind};
use crate::relay::{RanksTls, WantedJob};

/// PyTorch's own default for how long a rank waits for rank 0.
pub const PATIENCE_FOR_RANK_0: Duration = Duration::from_mins(30);
/// How long a launcher asks at rank 0's address. Rank 0 may have ended, with no need of a store.
const PATIENCE_FOR_ASKING: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub wanted: WantedJob,
    /// The name was made up here, so no other launcher can know it.
    pub is_fresh: bool,
    /// Where rank 0's relay says which job this is, in place of `wanted`'s name.
    pub ask: Option<Address>,
    pub patience: Duration,
    pub join: JoinRequest,
    /// `--relay` was given.
    pub needs_relay: bool,
    /// Why ranks must dial the server, if they must.
    pub direct_reason: Option<String>,
    /// What the user has set. The launcher chooses the rest.
    pub master_host: Option<String>,
    pub master_port: Option<u16>,
    /// Other addresses that stand for the launch's store.
    pub aliases: Vec<Address>,
    /// The user's address may be another job's, so ranks dial it, as they would on stock.
    pub dials_master: bool,
    /// Variables for the command, where the user has not set them.
    pub defaults: Vec<(&'static str, u32)>,
    /// The command is torchrun, with flags that say where it meets.
    pub has_torchrun_address: bool,
    pub node_rank: Option<u32>,
    pub tasks: Option<u32>,
    pub fans_out: bool,
    /// Its ranks may be started by something that knows nothing of Muster.
    pub is_for_any_command: bool,
    /// If the rank has finished in this job already, fail as a conflict and wait for no relaunch.
    pub is_for_one_attempt: bool,
}

pub enum Decision {
    Join(Box<Plan>),
    /// With the reason, and the way to go through Muster.
    RunAsStock(String),
}

impl Plan {
    /// The job that the user, an outer launcher or the scheduler names, or else a fresh one.
    pub fn for_job(
        join_flags: &JoinFlags,
        server: &str,
        position: Position,
        context: &Context,
    ) -> Self {
        let Context { variables, scheduler, .. } = context;
        let given = join_flags.job.clone().or(variables.text("MUSTER_JOB"));
        let given_id = join_flags.launch_id.clone().or(variables.text("MUSTER_LAUNCH_ID"));
        let (given, given_id) = match given.as_deref().and_then(|name| name.split_once('@')) {
            Some((name, id)) => (Some(name.to_owned()), Some(id.to_owned())),
            None => (given, given_id),
        };
        let mut plan = Self {
            needs_relay: join_flags.relay || join_flags.options.relay_only,
            direct_reason: join_flags.no_relay.then(|| "--no-relay was given".into()),
            patience: PATIENCE_FOR_RANK_0,
            tasks: position.task.map(|task| task.count),
            node_rank: position.node_rank.or(position.task.map(|task| task.rank)),
            ..Self::default()
        };
        let request = JobRequest::from(&join_flags.options);

        if let Some(outer) = context.enclosing()
            && (given.as_ref(), server) == (Some(&outer.name), &*outer.server)
            && join_flags.launch_id.is_none()
        {
            let is_stated = request != JobRequest::default();
            plan.wanted = outer.wanted.clone();
            plan.wanted.request = if is_stated { request } else { plan.wanted.request };
            plan.is_fresh = !outer.is_shared;
            return plan;
        }

        // Each task of the step is a whole job, as in a sweep.
        let own_task = position.task.filter(|task| task.count > 1 && position.size == Some(1));
        let suffix = own_task.map(|task| format!(".task-{}", task.rank)).unwrap_or_default();
        let scheduled = |text: &Option<String>| text.as_ref().map(|text| text.clone() + &suffix);
        let for_id = given_id.as_ref().map(|_| "launch".into());
        let name = given.or(for_id).or(scheduled(&scheduler.job_name));
        plan.is_fresh = name.is_none();
        plan.wanted = WantedJob {
            launch_id: given_id.or(scheduled(&scheduler.launch_id)).as_deref().map(names::valid_id),
            name: name.unwrap_or_else(names::fresh_name),
            request,
            tls: RanksTls::of(variables),
            ..WantedJob::default()
        };
        plan
    }

    pub fn for_command(
        launch: &RunArgs,
        server: &str,
        context: &Context,
    ) -> Result<Decision, Failure> {
        let (join_flags, variables) = (&launch.join_flags, &context.variables);
        let for_paddle = |name| paddle::stated(name, launch, variables);
        let size = for_paddle(paddle::WORLD_SIZE)?.or(join_flags.options.ranks);
        let fans_out = fan_out::is_fan_out(&launch.command);
        let mut position = match fans_out {
            true => Position { size, ..Position::default() },
            false => Position::find(for_paddle(paddle::RANK)?, size, context)?,
        };
        let (master_host, master_port) =
            (variables.text("MASTER_ADDR"), variables.number("MASTER_PORT")?.filter(|&it| it != 0));

        let mut plan = Self::for_job(join_flags, server, position, context);
        plan.direct_reason = plan.direct_reason.or(route::direct_reason(launch, variables));
        route::check(plan.needs_relay, plan.direct_reason.as_deref())?;
        if fans_out && master_host.is_some() && !join_flags.no_relay {
            return Ok(Decision::RunAsStock(fan_out::own_address_advice()));
        }
        if plan.direct_reason.is_none() {
            (plan.master_host, plan.master_port) = (master_host, master_port);
        }
        let is_named = join_flags.job.is_some() || variables.get("MUSTER_JOB").is_some();
        let has_own_id =
            join_flags.launch_id.is_some() || variables.get("MUSTER_LAUNCH_ID").is_some();
        if !is_named && !has_own_id {
            plan.split_by_address(position);
        }

        let is_torchrun = torchrun::is_run_by(&launch.command);
        let address = plan.master_host.clone().zip(plan.master_port);
        let address = address.map(|(host, port)| Address { host, port });
        // Its step is too small to have rank 0 too, so the scheduler's id is not the launch's.
        let is_beyond_step =
            !has_own_id && position.task.is_some_and(|it| position.rank >= Some(it.count));
        match (address, plan.is_fresh && position.has_peers()) {
            (Some(address), is_lost)
                if (is_lost || is_beyond_step) && position.number() > Some(0) =>
            {
                (plan.ask, plan.patience) = (Some(address), PATIENCE_FOR_ASKING);
            }
            // torchrun may have an address in its flags, by which its agents then meet.
            (None, true) if is_torchrun => position = Position::default(),
            (None, true) => {
                return Ok(Decision::RunAsStock(format!(
                    "this is rank {}, and nothing says which job the other launchers join. To go \
                     through it, give them all the same --job NAME, or MASTER_ADDR and MASTER_PORT",
                    position.number().unwrap_or_default()
                )));
            }
            _ => {}
        }
        (plan.fans_out, plan.is_for_any_command) = (fans_out, true);
        plan.take_position(position, launch, is_torchrun, context)?;
        Ok(Decision::Join(plan.into()))
    }

    /// For a launcher that could not learn the job. One of its own has its host admitted.
    pub fn dial_in_place_of_asking(&mut self) {
        (self.ask, self.dials_master, self.join.claim) = (None, true, Claim::default());
    }

    /// On stock, a step's tasks that are given different addresses are different jobs. Loopback is
    /// a different address on each node.
    fn split_by_address(&mut self, position: Position) {
        let (Some(task), Some(id)) = (position.task, &mut self.wanted.launch_id) else { return };
        let Some(port) = self.master_port else { return };
        let is_off_the_first_node = task.local_rank.is_some_and(|local| local != task.rank);
        let host = match self.master_host.as_deref() {
            Some("localhost" | "127.0.0.1" | "::1") if is_off_the_first_node => host::name(),
            _ => String::new(),
        };
        *id = names::valid_id(&format!(
            "{id}.{}{port}",
            if host.is_empty() { host } else { host + "." }
        ));
    }

    fn take_position(
        &mut self,
        position: Position,
        launch: &RunArgs,
        is_torchrun: bool,
        context: &Context,
    ) -> Result<(), Failure> {
        let starts_ranks = is_torchrun || paddle::is_launcher(&launch.command);
        if is_torchrun {
            // For a torchrun that the shim does not reach. One with its own address is as on stock.
            self.has_torchrun_address = torchrun::has_own_address(&launch.command);
            let defaults = [("PET_NNODES", self.tasks), ("PET_NODE_RANK", self.node_rank)];
            if !self.has_torchrun_address {
                self.add_defaults(defaults);
            }
        } else {
            let local_rank = position.task.and_then(|task| task.local_rank);
            self.add_defaults([
                ("RANK", position.rank),
                ("WORLD_SIZE", position.size),
                ("LOCAL_RANK", local_rank),
            ]);
        }

        let is_nested = self.wanted.attempt.is_some();
        let ranks = launch.join_flags.options.ranks.or(position.size.filter(|_| !starts_ranks));
        if !is_nested {
            self.wanted.request.ranks = ranks;
        }
        if let Some((rank, ranks)) = position.rank.zip(ranks).filter(|(rank, ranks)| rank >= ranks)
        {
            return Err(Kind::Usage.because(format!(
                "this would be rank {rank} of a job of {ranks}, but ranks count from 0"
            )));
        }
        // The launcher above us has claimed it.
        let outers =
            context.enclosing().filter(|_| is_nested).and_then(|it| it.exported.get("RANK"));
        let rank = position.number().filter(|rank| outers != Some(&rank.to_string()));
        let launchers = self
            .tasks
            .filter(|_| position.size != Some(1))
            .or(position.size.filter(|_| !starts_ranks));
        self.join = JoinRequest {
            claim: Claim {
                rank,
                launchers: launchers.filter(|_| position.rank.is_some()),
                is_agent: false,
            },
            command_rank: position.rank.filter(|_| !starts_ranks),
            rank_pid: None,
            is_direct: false,
            master: self.master_role(rank, position.has_peers()),
        };
        let is_elsewhere = || self.master_host.as_deref().is_some_and(|name| !host::is_this(name));
        self.dials_master = self.is_fresh && self.ask.is_none() && rank.is_none() && is_elsewhere();
        Ok(())
    }

    fn add_defaults(&mut self, defaults: impl IntoIterator<Item = (&'static str, Option<u32>)>) {
        self.defaults.extend(defaults.into_iter().filter_map(|(name, n)| Some((name, n?))));
    }

    fn master_role(&self, rank: Option<u32>, has_peers: bool) -> MasterRole {
        match rank {
            Some(1..) if self.master_host.is_some() && self.master_port.is_some() => {
                MasterRole::None
            }
            Some(1..) => MasterRole::Await,
            _ => MasterRole::Listen {
                host: self.master_host.clone().unwrap_or_else(host::name),
                port: self.master_port,
                // The others know nothing of the job but this address.
                is_exact: self.is_fresh && has_peers,
                publishes: rank.is_some(),
            },
        }
    }
}
