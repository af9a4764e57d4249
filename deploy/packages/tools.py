"""Finding, fetching and running the programs that a release is built with."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target").resolve()

# Where each of the host's own tools comes from.
SOURCES = {
    "cargo": "Rust",
    "cc": "the package gcc",
    "dpkg-deb": "the package dpkg",
    "objdump": "the package binutils",
    "rpmbuild": "the package rpm on Debian, or rpm-build on Red Hat",
    "strip": "the package binutils",
}


class ReleaseError(Exception):
    pass


def require(names: Iterable[str]) -> None:
    missing = [f"{name}, from {SOURCES[name]}" for name in sorted(names) if not shutil.which(name)]
    if missing:
        raise ReleaseError("install these first:\n  " + "\n  ".join(missing))


@functools.cache
def fetch(*requirements: str) -> Path:
    """Installs Python packages in the target folder, and returns the folder of their programs."""
    programs = TARGET / "release-tools/bin"
    if not ((programs / "pip").exists() and (programs / "python").exists()):
        run(sys.executable, "-m", "venv", "--clear", programs.parent)
    pip = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    run(programs / "python", *pip, *requirements)
    return programs


def run(*command: str | Path, cwd: Path = REPOSITORY, **variables: str) -> str:
    """Returns the command's output. Its errors and progress go to ours."""
    words = [str(word) for word in command]
    try:
        return subprocess.check_output(words, cwd=cwd, env=os.environ | variables, encoding="utf-8")
    except subprocess.CalledProcessError as error:
        raise ReleaseError(f"`{shlex.join(words)}` exited {error.returncode}") from None
