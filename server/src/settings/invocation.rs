//! The command line and the environment, as they were when the process started.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::catalog::{self, Setting, Shape};
use super::error::{Origin, SettingsError};
use super::file::{self, FileSettings};
use super::layers::{self, Given};
use super::{Settings, values};

const CONFIG_VARIABLE: &str = "MUSTER_CONFIG";
const CHECK_VARIABLE: &str = "MUSTER_CHECK";

const AFTER_HELP: &str = "\
Each setting is also a variable and a key in the file: --job-ports is MUSTER_JOB_PORTS and
job_ports. A flag beats a variable, and a variable beats the file. Tenants, tokens and quotas
go in the file only; SIGHUP rereads them.

A SIZE is written 64MiB, 64MB or 67108864, and a TIME 90s, 10m or 2h.

Examples:
  musterd                                   Serve this host only
  musterd --listen 0.0.0.0:29500            Serve one job, to the network
  musterd --config /etc/muster/muster.toml  Serve many jobs, with tenants
  musterd --check --expect-ranks 16384      Say what this host lacks for a large job";

/// How the server was started.
#[derive(Clone, Debug)]
pub struct Invocation {
    /// Check the host and exit, without serving.
    pub check: bool,
    config: Option<PathBuf>,
    /// The variables and then the flags, so that the later one wins.
    overrides: Vec<Given>,
}

impl Invocation {
    /// `args` begins with the program's name. The values are checked by [`Self::load`].
    pub fn parse(args: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        Self::parse_in(args, &|name| env::var_os(name))
    }

    pub(super) fn parse_in(
        args: impl IntoIterator<Item = OsString>,
        environment: &dyn Fn(&str) -> Option<OsString>,
    ) -> Result<Self, clap::Error> {
        let flags = command().try_get_matches_from(args)?;
        // Templates leave a variable empty to mean that it is not set.
        let variable = |name: &str| environment(name).filter(|value| !value.is_empty());
        let text = |name: &str| {
            let text = variable(name).map(OsString::into_string).transpose();
            text.map_err(|_| bad_variable(name, "expected UTF-8"))
        };

        let mut overrides = Vec::new();
        for setting in catalog::all() {
            if let Some(text) = text(&setting.variable())? {
                overrides.push(given(setting, Origin::Variable(setting.variable()), [&text]));
            }
        }
        overrides.extend(catalog::all().filter_map(|setting| given_flag(setting, &flags)));

        let check = match text(CHECK_VARIABLE)? {
            _ if flags.get_flag("check") => true,
            Some(text) => {
                values::switch(&text).map_err(|why| bad_variable(CHECK_VARIABLE, &why))?
            }
            None => false,
        };
        let config = flags.get_one::<PathBuf>("config").cloned();
        let config = config.or_else(|| variable(CONFIG_VARIABLE).map(PathBuf::from));
        Ok(Self { check, config, overrides })
    }

    /// Reads the file and the token files afresh, and resolves host names. It may block.
    pub fn load(&self) -> Result<Settings, SettingsError> {
        let file = match &self.config {
            Some(path) => file::read(path)?,
            None => FileSettings::default(),
        };
        layers::combine(file, &self.overrides)
    }

    /// [`Self::load`] for a server that is running. Its admin address stays as it is whatever the
    /// file now says, so this also refuses to take away what protects that address. Even
    /// on loopback, a file that was caught empty must not make every caller the operator.
    pub fn reload(&self, running: &Settings, has_tokens: bool) -> Result<Settings, SettingsError> {
        let new = self.load()?;
        let lost = if has_tokens && !new.has_tokens() {
            "a token"
        } else if running.admin_tls && new.tls.is_none() {
            "tls_cert and tls_key"
        } else {
            return Ok(new);
        };
        let origin = self.config.clone().map_or(Origin::Defaults, Origin::File);
        let admin = running.admin;
        Err(origin.refuse(format!("the admin address {admin} needs {lost} until a restart")))
    }
}

fn given_flag(setting: &'static Setting, flags: &ArgMatches) -> Option<Given> {
    Some(given(setting, Origin::Flag(setting.flag()), flags.get_many(setting.key)?))
}

fn given<'a>(
    setting: &'static Setting,
    origin: Origin,
    texts: impl IntoIterator<Item = &'a String>,
) -> Given {
    let is_list = matches!(setting.shape, Shape::List(_));
    let items = texts.into_iter().flat_map(|text| text.split(move |c| is_list && c == ','));
    Given { setting, values: items.map(|item| (item.trim().into(), origin.clone())).collect() }
}

fn bad_variable(name: &str, cause: &str) -> clap::Error {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{name}: {cause}\n"))
}

fn command() -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help("Read settings and tenants from this TOML file; or MUSTER_CONFIG");
    let check = Arg::new("check")
        .long("check")
        .action(ArgAction::SetTrue)
        .help("Check the settings and the host, then exit; non-zero if either falls short");
    let defaults = Settings::default();
    let settings = catalog::SECTIONS.iter().flat_map(|&(heading, settings)| {
        let defaults = &defaults;
        settings.iter().map(move |setting| flag(setting, defaults).help_heading(heading))
    });
    Command::new("musterd")
        .version(env!("CARGO_PKG_VERSION"))
        .about("A rendezvous server for distributed training, in place of PyTorch's TCPStore")
        .after_help(AFTER_HELP)
        .args_override_self(true)
        .args([config, check])
        .args(settings)
}

fn flag(setting: &Setting, defaults: &Settings) -> Arg {
    let help = match (setting.show)(defaults) {
        default if default.is_empty() => setting.help.into(),
        default => format!("{} [default: {default}]", setting.help),
    };
    let flag = Arg::new(setting.key).long(setting.flag()).help(help);
    match setting.shape {
        Shape::One(placeholder) => flag.value_name(placeholder),
        Shape::List(placeholder) => flag.value_name(placeholder).action(ArgAction::Append),
        Shape::Path => flag.value_name("FILE"),
        Shape::Switch => {
            flag.value_name("true|false").num_args(0..=1).default_missing_value("true")
        }
    }
}
