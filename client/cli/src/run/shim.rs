//! The Python package and its `sitecustomize`, unpacked into a folder for PYTHONPATH. So nothing
//! needs installing, and the shim is always the launcher's own release.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use super::names::digest;
use crate::terminal;
use crate::variables::Variables;

macro_rules! files {
    ($($folder:literal: [$($path:literal),* $(,)?]),*) => {
        &[$($(($path, include_str!(concat!("../../../python/", $folder, "/", $path)))),*),*]
    };
}

const FILES: &[(&str, &str)] = files!(
    "shim": ["sitecustomize.py"],
    "src": [
        "muster_rendezvous/__init__.py",
        "muster_rendezvous/_entry_point.py",
        "muster_rendezvous/_environment.py",
        "muster_rendezvous/_errors.py",
        "muster_rendezvous/_generations.py",
        "muster_rendezvous/_hold.py",
        "muster_rendezvous/_launcher.py",
        "muster_rendezvous/_names.py",
        "muster_rendezvous/_shim/__init__.py",
        "muster_rendezvous/_shim/accelerate.py",
        "muster_rendezvous/_shim/in_place.py",
        "muster_rendezvous/_shim/redirect.py",
        "muster_rendezvous/_shim/stores.py",
        "muster_rendezvous/_shim/torchrun.py",
        "muster_rendezvous/_store.py",
        "muster_rendezvous/_torchrun/__init__.py",
        "muster_rendezvous/_torchrun/agents.py",
        "muster_rendezvous/_torchrun/flags.py",
        "muster_rendezvous/_torchrun/handler.py",
        "muster_rendezvous/_torchrun/meetings.py",
        "muster_rendezvous/_torchrun/rounds.py",
        "muster_rendezvous/_writes.py",
        "muster_rendezvous/paddle.py",
        "muster_rendezvous/torch_npu.py",
        "muster_rendezvous/xgboost.py",
    ]
);

/// An empty file, by which `sitecustomize` knows such a folder.
const MARKER: &str = "muster-shim";

/// The user's, with our folder in front. `None` if there is nowhere to put the folder.
pub fn python_path(variables: &Variables) -> Option<OsString> {
    let temporary = env::temp_dir().join(format!("muster-{}", rustix::process::geteuid().as_raw()));
    // A home comes first, because other nodes and containers tend to see it too.
    python_path_at_home(variables).or_else(|| python_path_in(&temporary, variables)).or_else(|| {
        terminal::warn("neither ~/.cache nor TMPDIR can be written to, so Python gets no shim");
        None
    })
}

/// For a path that other nodes will inherit: there, a folder in TMPDIR could be another user's.
pub fn python_path_at_home(variables: &Variables) -> Option<OsString> {
    let cache = variables.get("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(variables.home()?.join(".cache")))?;
    python_path_in(&cache.join("muster"), variables)
}

fn python_path_in(parent: &Path, variables: &Variables) -> Option<OsString> {
    let folder = unpack(parent, rustix::process::geteuid().as_raw()).ok()?;
    let theirs = variables.get("PYTHONPATH").into_iter().flat_map(env::split_paths);
    env::join_paths([folder.clone()].into_iter().chain(theirs.filter(|it| *it != folder))).ok()
}

fn unpack(parent: &Path, user: u32) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    // Whoever can write there can run code in our ranks.
    let owner = fs::symlink_metadata(parent)?;
    if owner.uid() != user || parent.to_string_lossy().contains(':') {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let contents = FILES.iter().flat_map(|&(path, text)| [path, text]).collect::<String>();
    let folder = std::path::absolute(parent.join(format!("python-{}", digest(&contents))))?;
    if is_whole(&folder) {
        return Ok(folder);
    }
    // File by file, since other launchers may be doing the same, or a cleaner may have taken some.
    for (path, text) in FILES.iter().chain(&[(MARKER, "")]) {
        let path = folder.join(path);
        DirBuilder::new().recursive(true).mode(0o755).create(path.with_file_name(""))?;
        let draft = path.with_extension(format!("{:x}", super::names::unique()));
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, path))?;
    }
    Ok(folder)
}

fn is_whole(folder: &Path) -> bool {
    FILES.iter().map(|(path, _)| path).chain(&[MARKER]).all(|path| folder.join(path).is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(folder: &Path) -> usize {
        let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let count = |path: PathBuf| match path.is_dir() {
            true => sources(&path),
            false => usize::from(path.extension().is_some_and(|it| it == "py")),
        };
        entries.map(count).sum()
    }

    #[test]
    fn every_file_of_the_package_is_carried() {
        let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("../python");
        assert_eq!(FILES.len(), sources(&package.join("src")) + sources(&package.join("shim")));
    }

    #[test]
    fn a_folder_that_has_lost_a_file_is_made_whole() {
        let (parent, user) = (tempfile::tempdir().unwrap(), rustix::process::geteuid().as_raw());
        let folder = unpack(parent.path(), user).unwrap();
        fs::remove_file(folder.join("sitecustomize.py")).unwrap();
        assert!(is_whole(&unpack(parent.path(), user).unwrap()));
        assert!(unpack(parent.path(), user + 1).is_err(), "another user's is not trusted");
    }
}
