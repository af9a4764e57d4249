//! Recognising torchrun in a command, and learning how it can reach the server.

mod flags;
mod plugin;
mod programs;

use std::ffi::OsString;

pub use flags::Flags;

use crate::failure::Failure;
use crate::variables::Variables;
use programs::{file_name, is_python, is_shell};

/// It takes torchrun's flags, but always meets on the job's port, whatever plug-in there is.
const TORCH_NPU_LAUNCHER: &str = "muster_rendezvous.torch_npu";
const MODULES: [&str; 3] =
    ["torch.distributed.run", "torch.distributed.launch", TORCH_NPU_LAUNCHER];

const OLDER_THAN_2_7: &str = r#"
import re
from importlib import metadata
print([int(number) for number in re.findall(r"\d+", metadata.version("torch"))[:2]] < [2, 7])
"#;

pub struct Torchrun {
    /// `None` if a shell script runs it, out of our sight.
    pub flags: Option<Flags>,
    pub has_plugin: bool,
}

/// torchrun as the command line shows it.
struct Sighting<'a> {
    /// A Python and its options, or else the `torchrun` script alone.
    launcher: &'a [String],
    arguments: &'a [String],
}

impl Torchrun {
    pub fn find(command: &[OsString], variables: &Variables) -> Result<Option<Self>, Failure> {
        let words: Vec<_> = command.iter().map(|word| word.to_string_lossy().into()).collect();
        let on_the_path = ["torchrun".into()];
        let (launcher, flags) = match sight(&words) {
            Some(seen) => (seen.launcher, Some(Flags::read(seen.arguments, variables)?)),
            None if a_script_mentions_torchrun(&words, variables) => (&on_the_path[..], None),
            None => return Ok(None),
        };
        // For an interpreter out of our reach, such as a container's, the user can say.
        let has_plugin = match variables.text("PET_RDZV_BACKEND").as_deref() {
            _ if words.iter().any(|word| word.ends_with(TORCH_NPU_LAUNCHER)) => false,
            Some("muster") => true,
            Some("static") => false,
            _ => plugin::is_installed(launcher, variables),
        };
        Ok(Some(Self { flags, has_plugin }))
    }
}

/// Whether the torchrun in `command` exits when its first node cannot listen on the store's port.
pub fn must_listen(command: &[OsString], variables: &Variables) -> bool {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy().into()).collect();
    let on_the_path = ["torchrun".into()];
    let launcher = sight(&words).map_or(&on_the_path[..], |seen| seen.launcher);
    matches!(plugin::ask(launcher, OLDER_THAN_2_7, variables), Some((_, Ok(true))))
}

/// Looks past wrappers such as `env` and `numactl`, but not into a script's own arguments.
fn sight(words: &[String]) -> Option<Sighting<'_>> {
    for (index, word) in words.iter().enumerate() {
        let (launcher, arguments) = words[index..].split_at(1);
        if is_torchrun(word) {
            return Some(Sighting { launcher, arguments });
        } else if is_python(word) {
            return sight_in_python(&words[index..]);
        } else if is_shell(word) || word.ends_with(".py") || word.ends_with(".sh") {
            break;
        }
    }
    None
}

fn sight_in_python(words: &[String]) -> Option<Sighting<'_>> {
    let mut index = 1;
    loop {
        let word = words.get(index)?;
        let launcher = &words[..index];
        let Some(letters) = word.strip_prefix('-') else {
            return is_torchrun(word)
                .then(|| Sighting { launcher, arguments: &words[index + 1..] });
        };
        index += 1;
        // Of the options that may be run together, as in `-um`, these four end with a value.
        let Some(at) = letters.find(['c', 'm', 'W', 'X']) else { continue };
        let mut value = &letters[at + 1..];
        if value.is_empty() {
            value = words.get(index)?;
            index += 1;
        }
        match &letters[at..=at] {
            "m" if MODULES.contains(&value) => {
                return Some(Sighting { launcher, arguments: &words[index..] });
            }
            "m" | "c" => return None,
            _ => {}
        }
    }
}

fn is_torchrun(word: &str) -> bool {
    file_name(word) == "torchrun" && !word.contains(['=', ' '])
}

fn a_script_mentions_torchrun(words: &[String], variables: &Variables) -> bool {
    let mentions = |script: &str| {
        let mut code = script.lines().filter(|line| !line.trim_start().starts_with('#'));
        code.any(|line| MODULES.iter().chain(&["torchrun"]).any(|name| line.contains(name)))
    };
    let head = |word| programs::head(&programs::locate(word, variables)?);
    let mut in_shell = false;
    for word in words.iter().take_while(|word| !is_python(word)) {
        let script = head(word).filter(|text| in_shell || programs::is_shell_script(text));
        if (in_shell && mentions(word)) || script.is_some_and(|text| mentions(&text)) {
            return true;
        }
        in_shell |= is_shell(word);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn torchrun_is_seen_however_it_is_started() {
        for (line, launcher) in [
            ("torchrun a.py", "torchrun"),
            ("env A=/torchrun nice /venv/bin/torchrun a.py", "/venv/bin/torchrun"),
            ("python3.11 -m torch.distributed.run a.py", "python3.11"),
            (
                "python -I -W ignore -Xdev -um torch.distributed.launch a.py",
                "python -I -W ignore -Xdev",
            ),
            ("python -mtorch.distributed.run a.py", "python"),
            ("python /venv/bin/torchrun a.py", "python"),
        ] {
            let words = words(line);
            let seen = sight(&words).expect(line);
            assert_eq!(seen.launcher.join(" "), launcher);
            assert_eq!(seen.arguments, ["a.py"]);
        }
    }

    #[test]
    fn a_programs_own_arguments_are_not_torchrun() {
        for line in [
            "python a.py --launcher torchrun",
            "python -m a -m torch.distributed.run",
            "python -c torchrun",
            "python -m",
            "./a.py torchrun",
        ] {
            assert!(sight(&words(line)).is_none(), "{line}");
        }
    }

    #[test]
    fn a_shell_script_is_read_for_torchrun() {
        let directory = tempfile::tempdir().unwrap();
        let variables = Variables::from_words(&format!("PATH={}", directory.path().display()));
        for (text, line, expected) in [
            ("#!/usr/bin/env bash\nexec torchrun a.py", "nice script", true),
            ("python -m torch.distributed.run a.py", "bash -e script", true),
            ("", "sh -c torchrun", true),
            ("#!/bin/sh\n# not torchrun\npython a.py", "script", false),
            ("#!/usr/bin/python\nprint('torchrun')", "script", false),
        ] {
            std::fs::write(directory.path().join("script"), text).unwrap();
            assert_eq!(a_script_mentions_torchrun(&words(line), &variables), expected, "{text}");
        }
    }
}
