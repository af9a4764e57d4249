//! The job API as `muster` and its relay use it, for programs that play more nodes than one host
//! has processes for.

use std::ffi::OsString;

use muster_relay::driver::{Attempt, Link};

use crate::api::{self, Address, Api, Job, JobRequest, PATIENCE_OF_A_LAUNCH, Settings, Target};
use crate::arguments::ServerFlags;
use crate::failure::Failure;
use crate::relay::{self, WantedJob};
use crate::variables::Variables;

pub struct JobApi {
    api: Api,
    variables: Variables,
}

impl JobApi {
    /// What the flags leave out comes from the variables and the settings files.
    pub fn new(flags: &ServerFlags) -> Result<Self, Failure> {
        let variables = Variables::of_this_process();
        Ok(Self { api: Api::new(flags, &variables)?, variables })
    }

    /// For a server that the caller started, which the user's settings files and tenant are not about.
    pub fn of_own_server(flags: &ServerFlags) -> Result<Self, Failure> {
        let mut variables = Variables::of_this_process();
        variables.remove("MUSTER_TENANT");
        Ok(Self { api: Api::with_settings(flags, &variables, Settings::default())?, variables })
    }

    pub fn address(&self) -> &Address {
        self.api.address()
    }

    /// What a `muster` process needs to reach the server as this does.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        self.api.variables().into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    pub fn create(&self, name: &str, request: &JobRequest) -> Result<Job, Failure> {
        Ok(self.api.create(Target::Named(name), request)?.value)
    }

    pub fn show(&self, name: &str) -> Result<Job, Failure> {
        Ok(self.api.show(Target::Named(name))?.value)
    }

    pub fn end(&self, name: &str) -> Result<(), Failure> {
        self.api.end(Target::Named(name)).map(drop)
    }

    /// What a node's relay does to join the job: it leases it and dials it, and retries both.
    pub fn link(&self, name: &str, request: JobRequest) -> Result<(Link, Attempt), Failure> {
        let wanted = WantedJob { name: name.into(), request, ..WantedJob::default() };
        let dial = || relay::dial(&self.api, &wanted, &self.variables);
        api::retry(self.api.patience(PATIENCE_OF_A_LAUNCH), drop, dial)
    }
}

/// The link of a node that has only the variables and the settings files to go by.
pub fn link_as_a_node(name: &str) -> Result<Link, String> {
    let api = JobApi::new(&ServerFlags::default());
    let linked = api.and_then(|api| api.link(name, JobRequest::default()));
    linked.map(|(link, _)| link).map_err(|failure| failure.message)
}
