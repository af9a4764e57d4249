//! A server as the command line gives it: a first word, and then options after commas.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use muster_cli::Address;

use crate::driver::IoChoice;

#[derive(Clone, Debug)]
pub struct Spec {
    /// What the report calls it.
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Muster(MusterSpec),
    Stock {
        python: PathBuf,
    },
    /// It has at least one of the two.
    Running {
        address: Option<String>,
        admin: Option<String>,
    },
}

#[derive(Clone, Debug)]
pub struct MusterSpec {
    /// Without one, the server that is built into bench.
    pub path: Option<PathBuf>,
    pub io: Option<IoChoice>,
    pub reactors: Option<u16>,
    /// Whether its jobs are journaled and their nodes open sessions. By default, if they are relayed.
    pub journal: Option<bool>,
}

impl Spec {
    pub fn parse_server(text: &str) -> Result<Self> {
        Self::parse(text, |first, options| match first {
            "muster" => {
                let io = options.take("io").map(|io| IoChoice::from_str(io, false));
                let reactors = options.take("reactors").map(str::parse);
                let journal = options.take("journal").map(str::parse);
                Ok(Kind::Muster(MusterSpec {
                    journal: journal.transpose().context("journal is true or false")?,
                    path: options.take("path").map(Into::into),
                    io: io.transpose().map_err(|_| anyhow!("io is auto, uring or epoll"))?,
                    reactors: reactors.transpose().context("reactors is a number")?,
                }))
            }
            "stock" => {
                Ok(Kind::Stock { python: options.take("python").unwrap_or("python3").into() })
            }
            _ => bail!("it must start with muster or stock"),
        })
    }

    /// With a scheme, the first word is an admin address.
    pub fn parse_target(text: &str) -> Result<Self> {
        Self::parse(text, |first, options| {
            let (address, admin) = match first.contains("://") {
                true => (None, Some(first)),
                false => (Some(first), options.take("admin")),
            };
            ensure!(
                admin.is_none_or(|admin| Address::parse(admin, false).is_ok()),
                "write an admin address as http://HOST:PORT or https://HOST:PORT"
            );
            Ok(Kind::Running { address: address.map(Into::into), admin: admin.map(Into::into) })
        })
    }

    /// What its `journal=` says.
    pub fn journal(&self) -> Option<bool> {
        match &self.kind {
            Kind::Muster(spec) => spec.journal,
            _ => None,
        }
    }

    fn parse(text: &str, read: impl FnOnce(&str, &mut Options) -> Result<Kind>) -> Result<Self> {
        let mut words = text.split(',');
        let first = words.next().unwrap_or_default();
        let pairs = words.map(|word| {
            let pair = word.split_once('=').filter(|(_, value)| !value.is_empty());
            pair.with_context(|| format!("{word:?} is not NAME=VALUE"))
        });
        let mut options = Options(pairs.collect::<Result<_>>()?);
        let name = options.take("name");
        let kind = read(first, &mut options)?;
        if let Some((option, _)) = options.0.first() {
            bail!("{option} is unknown here, or is given twice");
        }
        let unnamed = if matches!(kind, Kind::Muster(_)) { text } else { first };
        Ok(Self { name: name.unwrap_or(unnamed).into(), kind })
    }
}

struct Options<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Options<'a> {
    fn take(&mut self, wanted: &str) -> Option<&'a str> {
        Some(self.0.remove(self.0.iter().position(|(name, _)| *name == wanted)?).1)
    }
}
