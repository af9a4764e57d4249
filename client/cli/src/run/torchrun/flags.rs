//! torchrun's own flags, read as its argparse does: up to the script, with `_` for `-`, and by
//! any prefix.

use std::ops::RangeInclusive;

use crate::failure::{Failure, Kind};
use crate::variables::{Variables, number};

/// Each of these would take the rendezvous away from the server.
const CONFLICTING: [&str; 7] = [
    "standalone",
    "master-addr",
    "master-port",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
];

/// Every other flag takes one value.
const SWITCHES: [&str; 6] =
    ["help", "module", "no-python", "run-path", "use-env", "virtual-local-rank"];

/// From the command line, or else from the variables that torchrun takes as defaults.
#[derive(Debug, PartialEq)]
pub struct Flags {
    pub nodes: Option<RangeInclusive<u32>>,
    pub node_rank: Option<u32>,
    pub restarts_max: u32,
}

impl Flags {
    pub fn read(arguments: &[String], variables: &Variables) -> Result<Self, Failure> {
        let given = long_flags(arguments)?;
        let value = |name: &str, variable| {
            let last = given.iter().rev().find(|(prefix, _)| name.starts_with(prefix));
            last.map(|(_, value)| value.to_string()).or_else(|| variables.text(variable))
        };
        let count = |name, variable| {
            let text = value(name, variable);
            text.map(|text| number(&format!("torchrun's --{name}"), &text)).transpose()
        };
        Ok(Self {
            nodes: value("nnodes", "PET_NNODES").as_deref().map(nodes).transpose()?,
            node_rank: count("node-rank", "PET_NODE_RANK")?,
            restarts_max: count("max-restarts", "PET_MAX_RESTARTS")?.unwrap_or(0),
        })
    }
}

/// The name, perhaps cut short, and the value of each long flag that has one.
fn long_flags(arguments: &[String]) -> Result<Vec<(String, &str)>, Failure> {
    let mut flags = Vec::new();
    let mut words = arguments.iter().map(String::as_str);
    while let Some(word) = words.next().filter(|word| word.starts_with('-') && *word != "--") {
        let Some(flag) = word.strip_prefix("--") else {
            // -r and -t have a value, attached or not, and may follow the switch -m.
            if matches!(word[1..].trim_start_matches('m'), "r" | "t") {
                words.next();
            }
            continue;
        };
        let (spelling, attached) = match flag.split_once('=') {
            Some((spelling, value)) => (spelling, Some(value)),
            None => (flag, None),
        };
        let prefix = spelling.replace('_', "-");
        let among =
            |names: &[&'static str]| names.iter().copied().find(|name| name.starts_with(&prefix));
        // A flag that we do not know may be a switch, so the next flag is never taken as its value.
        let has_value = words.clone().next().is_some_and(|next| !next.starts_with("--"));
        if let Some(name) = among(&CONFLICTING) {
            return Err(conflict(spelling, name));
        } else if let Some(value) = attached {
            flags.push((prefix, value));
        } else if has_value && among(&SWITCHES).is_none() {
            flags.extend(words.next().map(|value| (prefix, value)));
        }
    }
    Ok(flags)
}

fn conflict(spelling: &str, name: &str) -> Failure {
    let advice = match name {
        "rdzv-id" => "; name the job with `muster run --job`",
        "rdzv-conf" => "; put time-outs in PET_RDZV_CONF",
        _ => "",
    };
    Kind::Usage.because(format!(
        "remove torchrun's --{spelling}, since `muster run` sets up the rendezvous{advice}"
    ))
}

fn nodes(text: &str) -> Result<RangeInclusive<u32>, Failure> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (min.trim().parse(), max.trim().parse()) {
        (Ok(min @ 1..), Ok(max)) if min <= max => Ok(min..=max),
        _ => Err(Kind::Usage.because(format!("torchrun's --nnodes is {text:?}, not N or MIN:MAX"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str, variables: &str) -> Result<Flags, Failure> {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        Flags::read(&words, &Variables::from_words(variables))
    }

    #[test]
    fn a_conflicting_flag_is_refused_in_any_spelling_and_position() {
        let conflicts = [
            "--standalone",
            "--stand",
            "--master_addr=h",
            "--master-p 1",
            "--rdzv_e h",
            "--rdzv-id 1",
        ];
        for before in ["-m", "-r 3", "-t3", "-mt 3", "--role a.py", "--no_py", "--new-switch"] {
            for flag in conflicts {
                let failure = read(&format!("{before} {flag} a.py"), "").unwrap_err();
                assert!(failure.message.starts_with("remove torchrun's --"), "{before} {flag}");
            }
        }
    }

    #[test]
    fn the_scripts_flags_are_its_own() {
        for before in ["a.py", "-m a", "--no-python a", "--use_env a.py", "--tee=3 a.py", "-- a.py"]
        {
            let flags = read(&format!("{before} --master-port 1 --nnodes 9"), "").unwrap();
            assert_eq!(flags.nodes, None, "{before}");
        }
    }

    #[test]
    fn the_last_flag_wins_and_a_variable_is_the_default() {
        let flags = read("--nnodes 9 --nn=2:4 --max_r 3 a.py", "PET_NNODES=8 PET_NODE_RANK=1");
        assert_eq!(
            flags.unwrap(),
            Flags { nodes: Some(2..=4), node_rank: Some(1), restarts_max: 3 }
        );
    }

    #[test]
    fn a_bad_number_is_refused() {
        for line in ["--nnodes 0", "--nnodes 3:2", "--nnodes=", "--node-rank one"] {
            assert_eq!(read(line, "").unwrap_err().kind, Kind::Usage, "{line}");
        }
    }
}
