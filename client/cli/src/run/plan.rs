//! Which job this launcher belongs to, and which part of it the command is.

use std::ffi::OsString;
use std::path::Path;

use super::slurm::Task;
use super::torchrun::{Flags, Torchrun};
use super::{hold, paddle};
use crate::arguments::Launch;
use crate::failure::{Failure, Kind};
use crate::variables::Variables;

/// Above one, each of these shows that something else started several launchers.
const LAUNCHER_COUNTS: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "NNODES", "PET_NNODES"];

/// Programs that start the whole job, so that the one launcher around them is its only one.
const FAN_OUTS: [&str; 3] = ["srun", "mpirun", "mpiexec"];

#[derive(Debug, Default)]
pub struct Plan {
    pub name: String,
    /// Made up here, so the user has yet to learn it.
    pub name_is_fresh: bool,
    pub ranks: Option<u32>,
    /// Our rank or node rank. The server knows a relaunch by seeing one again.
    pub rank: Option<u32>,
    /// Variables for the command, where the user has not set them.
    pub defaults: Vec<(&'static str, u32)>,
    /// The command is torchrun, or a script that mentions it.
    pub has_torchrun: bool,
    pub through_plugin: bool,
    /// The command is torchrun, which ends its workers if it is asked to stop.
    pub stops_its_workers: bool,
    pub warnings: Vec<String>,
}

/// Whether other launchers belong to the same job.
enum Company {
    Unknown,
    /// The user said that the job has one rank or one node.
    None,
    Shown {
        by: String,
    },
}

impl Plan {
    pub fn new(
        launch: &Launch,
        torchrun: Option<Torchrun>,
        variables: &Variables,
    ) -> Result<Self, Failure> {
        let mut plan = Self {
            ranks: launch.options.ranks,
            has_torchrun: torchrun.is_some(),
            through_plugin: torchrun.as_ref().is_some_and(|torchrun| torchrun.has_plugin),
            ..Self::default()
        };
        if fans_out(&launch.command) {
            plan.defaults.extend(plan.ranks.map(|ranks| ("WORLD_SIZE", ranks)));
            plan.name(launch, None, Company::Unknown, variables)?;
            return Ok(plan);
        }

        let task = Task::find(variables)?;
        let task = task.as_ref();
        let company = match torchrun {
            Some(Torchrun { flags: Some(flags), .. }) => plan.place_agent(&flags, task)?,
            hidden => plan.place_rank(launch, hidden.is_some(), task, variables)?,
        };
        plan.name(launch, task, company, variables)?;
        Ok(plan)
    }

    /// The command is torchrun, so a task is a node.
    fn place_agent(&mut self, flags: &Flags, task: Option<&Task>) -> Result<Company, Failure> {
        self.stops_its_workers = true;
        let nodes = flags.nodes.clone().or(task.map(|task| task.count..=task.count));
        let (nodes_min, nodes_max) = nodes.map_or((1, 1), |nodes| nodes.into_inner());
        let node_rank = match nodes_max {
            1 => flags.node_rank.or(Some(0)),
            _ => flags.node_rank.or(task.map(|task| task.rank)),
        };
        self.defaults.push(("PET_NNODES", nodes_max));

        let elastic = nodes_min < nodes_max || flags.restarts_max > 0;
        if self.through_plugin {
            // An agent that replaces a lost one must join the running job, not start another.
            self.rank = node_rank.filter(|_| !elastic || nodes_max == 1);
        } else {
            let node_rank = node_rank.ok_or_else(|| {
                Kind::Usage.because(
                    "without Muster's torchrun plug-in, each node needs its own --node-rank",
                )
            })?;
            self.rank = Some(node_rank);
            self.defaults.push(("PET_NODE_RANK", node_rank));
            if elastic {
                self.warnings.push(
                    "without Muster's torchrun plug-in, every node must come, and restarted \
                     workers may read the keys of those before them"
                        .into(),
                );
            }
        }
        Ok(match nodes_max {
            1 => Company::None,
            _ => Company::Shown { by: format!("torchrun expects up to {nodes_max} nodes") },
        })
    }

    /// The command is one rank, or it starts several in a way that we cannot see.
    fn place_rank(
        &mut self,
        launch: &Launch,
        hides_torchrun: bool,
        task: Option<&Task>,
        variables: &Variables,
    ) -> Result<Company, Failure> {
        let for_paddle = |name| paddle::stated(name, launch, variables);
        let stated_size =
            variables.number("WORLD_SIZE")?.or(for_paddle(paddle::WORLD_SIZE)?).or(self.ranks);
        if stated_size == Some(0) {
            return Err(Kind::Usage.because("WORLD_SIZE is 0, and a job needs a rank"));
        }
        let size = stated_size.or(task.map(|task| task.count));
        let task_rank = task.map(|task| if size == Some(1) { 0 } else { task.rank });
        let rank = variables.number("RANK")?.or(for_paddle(paddle::RANK)?).or(task_rank);
        let node_rank = variables.number("PET_NODE_RANK")?.or(variables.number("NODE_RANK")?);
        let defaults = [
            ("RANK", rank),
            ("WORLD_SIZE", size),
            ("LOCAL_RANK", task.and_then(|task| task.local_rank)),
            ("PET_NNODES", task.map(|task| task.count).filter(|_| hides_torchrun)),
            ("PET_NODE_RANK", node_rank.or(task_rank).filter(|_| hides_torchrun)),
        ];
        self.defaults.extend(defaults.into_iter().filter_map(|(name, n)| Some((name, n?))));

        if !hides_torchrun && !paddle::is_launcher(&launch.command) {
            self.ranks = self.ranks.or(size);
            if let Some((rank, ranks)) = rank.zip(self.ranks).filter(|(rank, ranks)| rank >= ranks)
            {
                return Err(Kind::Usage.because(format!(
                    "this would be rank {rank} of a job of {ranks}, but ranks count from 0"
                )));
            }
        }
        // A script may run an elastic torchrun, whose agents come and go.
        self.rank = rank.or(node_rank).filter(|_| !self.through_plugin);

        Ok(match (rank, size, node_rank) {
            (_, Some(1), _) => Company::None,
            (Some(rank), size, _) if rank > 0 || size.is_some() => {
                Company::Shown { by: format!("RANK is {rank}") }
            }
            (.., Some(rank @ 1..)) => Company::Shown { by: format!("the node rank is {rank}") },
            _ => company_in(variables),
        })
    }

    fn name(
        &mut self,
        launch: &Launch,
        task: Option<&Task>,
        company: Company,
        variables: &Variables,
    ) -> Result<(), Failure> {
        let given = launch.job.clone().or_else(|| variables.text("MUSTER_JOB"));
        self.name = match (given, task, company) {
            (Some(name), ..) => name,
            // Each task of the step is a whole job, as in a sweep.
            (_, Some(task), Company::None) if task.count > 1 => {
                format!("{}.task-{}", task.job_name, task.rank)
            }
            (_, Some(task), _) => task.job_name.clone(),
            (_, _, Company::Shown { by }) => {
                return Err(Kind::Usage.because(format!(
                    "{by}, so other launchers must find this job: give them all the same --job \
                     NAME or MUSTER_JOB"
                )));
            }
            _ => {
                self.name_is_fresh = true;
                format!("run-{:012x}", hold::unique() >> 16)
            }
        };
        Ok(())
    }
}

fn company_in(variables: &Variables) -> Company {
    let shown = LAUNCHER_COUNTS.into_iter().find_map(|name| {
        let text = variables.text(name)?;
        let most = text.rsplit(':').next()?.parse::<u32>().ok()?;
        (most > 1).then(|| format!("{name} is {text}"))
    });
    shown.map_or(Company::Unknown, |by| Company::Shown { by })
}

pub fn fans_out(command: &[OsString]) -> bool {
    let program = command.first().and_then(|program| Path::new(program).file_name());
    program.is_some_and(|program| FAN_OUTS.iter().any(|name| program == *name))
}
