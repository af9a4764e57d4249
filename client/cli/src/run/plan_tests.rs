use clap::Parser;

use super::plan::Plan;
use super::torchrun::Torchrun;
use crate::arguments::{Arguments, Command};
use crate::failure::Failure;
use crate::variables::Variables;

const TASK: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=1 SLURM_NTASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1";
const PLUGIN: &str = "PET_RDZV_BACKEND=muster";

/// There is no `PATH`, so no torchrun is found to have the plug-in.
fn plan(variables: &[&str], line: &str) -> Result<Plan, Failure> {
    let arguments = Arguments::parse_from(["muster", "run"].into_iter().chain(line.split(' ')));
    let Command::Run(launch) = arguments.command else { unreachable!() };
    let variables = Variables::from_words(&variables.join(" "));
    Plan::new(&launch, Torchrun::find(&launch.command, &variables)?, &variables)
}

#[test]
fn a_slurm_task_is_a_rank() {
    let plan = plan(&[TASK], "python a.py").unwrap();
    assert_eq!((&*plan.name, plan.rank, plan.ranks), ("slurm-77.1.0", Some(5), Some(8)));
    assert_eq!(plan.defaults, [("RANK", 5), ("WORLD_SIZE", 8), ("LOCAL_RANK", 1)]);
}

#[test]
fn each_restart_and_array_task_has_its_own_name() {
    for (extra, name) in [
        ("SLURM_RESTART_COUNT=2", "slurm-77.1.2"),
        ("SLURM_ARRAY_JOB_ID=70 SLURM_ARRAY_TASK_ID=7", "slurm-70_7.1.0"),
        ("MUSTER_JOB=mine", "mine"),
    ] {
        assert_eq!(plan(&[TASK, extra], "python a.py").unwrap().name, name);
    }
}

#[test]
fn a_batch_script_or_an_interactive_shell_is_not_a_task() {
    for step in ["SLURM_STEP_ID=", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=-5"] {
        let plan = plan(&[TASK, step], "python a.py").unwrap();
        assert!(plan.name_is_fresh && plan.defaults.is_empty() && plan.ranks.is_none(), "{step}");
    }
}

#[test]
fn the_users_rank_and_size_come_before_slurms() {
    let plan = plan(&[TASK, "RANK=13 WORLD_SIZE=16"], "python a.py").unwrap();
    assert_eq!((plan.rank, plan.ranks), (Some(13), Some(16)));
}

#[test]
fn around_torchrun_a_slurm_task_is_a_node() {
    for line in ["torchrun a.py", "sh -c torchrun"] {
        let plan = plan(&[TASK], line).unwrap();
        assert_eq!((&*plan.name, plan.rank, plan.ranks), ("slurm-77.1.0", Some(5), None));
        assert!(plan.defaults.ends_with(&[("PET_NNODES", 8), ("PET_NODE_RANK", 5)]), "{line}");
    }
}

#[test]
fn tasks_that_are_whole_jobs_do_not_share_keys() {
    for (extra, line) in [("", "torchrun --nnodes 1 a.py"), ("WORLD_SIZE=1", "python a.py")] {
        let plan = plan(&[TASK, extra], line).unwrap();
        assert_eq!((&*plan.name, plan.rank), ("slurm-77.1.0.task-5", Some(0)));
    }
}

#[test]
fn a_launcher_with_company_needs_a_name() {
    for (variables, line) in [
        ("RANK=0 WORLD_SIZE=2", "python a.py"),
        ("RANK=0", "--ranks 2 python a.py"),
        ("RANK=1", "python a.py"),
        ("NODE_RANK=1", "python a.py"),
        ("OMPI_COMM_WORLD_SIZE=2", "python a.py"),
        ("PET_NNODES=1:2", "sh -c torchrun"),
        ("", "torchrun --nnodes 2 --node-rank 0 a.py"),
        (PLUGIN, "torchrun --nnodes 1:2 a.py"),
    ] {
        let refusal = plan(&[variables], line).unwrap_err().message;
        assert!(refusal.contains("--job NAME"), "{variables} {line}: {refusal}");
        assert_eq!(plan(&[variables], &format!("--job j {line}")).unwrap().name, "j");
    }
}

#[test]
fn a_lone_launcher_gets_a_new_name_each_time() {
    for (variables, line) in [
        ("WORLD_SIZE=4", "python spawns.py"),
        ("RANK=0 WORLD_SIZE=1", "python a.py"),
        ("", "torchrun --nproc-per-node 8 a.py"),
        (TASK, "srun torchrun --nnodes 2 a.py"),
    ] {
        assert_ne!(plan(&[variables], line).unwrap().name, plan(&[variables], line).unwrap().name);
    }
}

#[test]
fn an_elastic_agent_claims_no_rank_so_that_its_replacement_can_join() {
    let rank = |flags| plan(&[TASK, PLUGIN], &format!("torchrun {flags} a.py")).unwrap().rank;
    assert_eq!(rank("--nnodes 8"), Some(5));
    assert_eq!(rank("--nnodes 4:8"), None);
    assert_eq!(rank("--max-restarts 3"), None);
}

#[test]
fn what_needs_the_plugin_is_pointed_out() {
    let refusal = plan(&[], "--job j torchrun --nnodes 2 a.py").unwrap_err();
    assert!(refusal.message.contains("--node-rank"));
    assert_eq!(plan(&[], "torchrun --max-restarts 1 a.py").unwrap().warnings.len(), 1);
    assert!(plan(&[PLUGIN], "torchrun --max-restarts 1 a.py").unwrap().warnings.is_empty());
}

#[test]
fn an_impossible_rank_is_refused() {
    for variables in ["RANK=4 WORLD_SIZE=4", "RANK=first", "WORLD_SIZE=0"] {
        assert!(plan(&[variables], "--job j python a.py").is_err(), "{variables}");
    }
}
