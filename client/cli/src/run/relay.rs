//! `--relay`: sending the command's ranks through this node's relay.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use muster_relay::driver::Hold;

use super::exports::{Exports, set};
use super::plan::{self, Plan};
use super::{torch_npu, torchrun};
use crate::api::{Api, Job};
use crate::arguments::Launch;
use crate::failure::{Failure, Kind};
use crate::relay::{self, PYTORCH_TLS};
use crate::variables::Variables;

/// How the command reaches its job.
pub enum Route {
    Direct,
    Relay(Hold),
    /// The command is torchrun with the plug-in, which gets a relay for each round's job.
    Plugin,
}

/// Refuses what the flags ask for and a relay cannot do, before a job exists.
pub fn check(launch: &Launch, plan: &Plan, variables: &Variables) -> Result<(), Failure> {
    if is_asked_for(launch) {
        launch.options.protocol.as_deref().map_or(Ok(()), relay::check_protocol)?;
        check_command(launch, plan, variables)?;
    }
    Ok(())
}

fn is_asked_for(launch: &Launch) -> bool {
    launch.relay || launch.options.relay_only
}

fn check_command(launch: &Launch, plan: &Plan, variables: &Variables) -> Result<(), Failure> {
    if plan::fans_out(&launch.command) {
        return Err(Kind::Usage.because(
            "a relay serves only its own node, so start muster on each, as in `srun muster run \
             --relay -- COMMAND`",
        ));
    }
    if torch_npu::is_opted_in(variables) {
        return Err(Kind::Usage.because(format!(
            "a relay serves only PyTorch's own store, so unset {}",
            torch_npu::OPT_IN
        )));
    }
    if plan.has_torchrun
        && !plan.through_plugin
        && torchrun::must_listen(&launch.command, variables)
    {
        return Err(Kind::Usage.because(
            "before PyTorch 2.7, torchrun must itself listen on the store's port, which is the \
             relay's; start each rank with its own `muster run --relay` instead",
        ));
    }
    Ok(())
}

impl Route {
    pub fn open(
        launch: &Launch,
        plan: &Plan,
        job: &Job,
        api: &Api,
        variables: &Variables,
    ) -> Result<Self, Failure> {
        if !is_asked_for(launch) {
            if !job.relay_only {
                return Ok(Self::Direct);
            }
            check_command(launch, plan, variables)?;
        }
        if plan.through_plugin && plan.stops_its_workers {
            return Ok(Self::Plugin);
        }
        let hold = relay::hold(api, job, variables)?;
        // Beside torchrun, RANK is the node's.
        let rank = plan.defaults.iter().find(|(name, _)| *name == "RANK" && !plan.has_torchrun);
        rank.into_iter().for_each(|&(_, rank)| hold.claim(rank));
        Ok(Self::Relay(hold))
    }

    /// These override the exports of a direct launch.
    pub fn exports(&self, plan: &Plan, variables: &Variables) -> Exports {
        let mut exports = vec![("MUSTER_RELAY", None)];
        if let Self::Relay(Hold { address, .. }) = self {
            exports.push(set("MUSTER_RELAY", address));
            exports.extend(["MASTER_ADDR", "PET_MASTER_ADDR"].map(|it| set(it, address.ip())));
            exports.extend(["MASTER_PORT", "PET_MASTER_PORT"].map(|it| set(it, address.port())));
            // The plug-in removes these itself, once its relays have seen them.
            exports.extend(
                PYTORCH_TLS.map(|it| (it, None)).into_iter().filter(|_| !plan.through_plugin),
            );
        }
        if plan.through_plugin && !matches!(self, Self::Direct) {
            let settings = variables.text("PET_RDZV_CONF").into_iter().chain(["relay=1".into()]);
            exports.push(set("PET_RDZV_CONF", settings.collect::<Vec<_>>().join(",")));
            exports.extend(path_with_us(variables).map(|path| ("PATH", Some(path))));
        }
        exports
    }
}

/// The plug-in looks for `muster` on PATH, and we may have been run from elsewhere.
fn path_with_us(variables: &Variables) -> Option<OsString> {
    let directories = || variables.get("PATH").into_iter().flat_map(env::split_paths);
    if directories().any(|directory| directory.join("muster").is_file()) {
        return None;
    }
    let ours = env::current_exe().ok()?.parent().map(Path::to_owned);
    env::join_paths(directories().chain(ours)).ok()
}
