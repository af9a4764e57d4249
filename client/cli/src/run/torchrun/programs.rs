//! Telling what a word of a command would run.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::variables::Variables;

/// How much of a script is read. Launch scripts are far shorter.
const HEAD_BYTES_MAX: u64 = 64 << 10;

pub fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

pub fn is_python(word: &str) -> bool {
    let in_version = |character: char| character.is_ascii_digit() || ".t".contains(character);
    let version = file_name(word).strip_prefix("python");
    version.is_some_and(|version| version.chars().all(in_version)) && !word.contains('=')
}

pub fn is_shell(word: &str) -> bool {
    ["sh", "bash", "dash", "zsh", "ksh"].contains(&file_name(word))
}

pub fn is_shell_script(text: &str) -> bool {
    let shebang = text.lines().next().and_then(|line| line.strip_prefix("#!"));
    shebang.is_some_and(|line| line.split_whitespace().any(is_shell))
}

/// A regular file on `PATH` or, as a shell's script may be, in the working directory.
pub fn locate(word: &str, variables: &Variables) -> Option<PathBuf> {
    let path = variables.get("PATH").filter(|_| !word.contains('/'));
    let candidates = path.into_iter().flat_map(env::split_paths).map(|parent| parent.join(word));
    candidates.chain([word.into()]).find(|candidate| candidate.is_file())
}

pub fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(HEAD_BYTES_MAX).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
