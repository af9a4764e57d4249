"""Compiling the programs for an old glibc, and reading what they need of a host."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from tools import TARGET, ReleaseError, fetch, run

NAMES = ("muster", "musterd", "bench")
# The minor version of RHEL 8's glibc.
OLDEST_GLIBC = 28


@dataclass(frozen=True)
class Build:
    version: str
    # The minor version of the oldest glibc that the packages promise to run on.
    glibc: int
    needs_libgcc: bool


def compile_all() -> Path:
    """Returns the folder of the programs."""
    # Zig can link for any version of glibc. Before changing its version, run tests/release.py:
    # Zig has a slower memcpy of its own, which must stay out.
    tools = fetch("cargo-zigbuild==0.24.0", "ziglang==0.15.2")
    triple = f"{platform.machine()}-unknown-linux-gnu"
    run(
        *(tools / "cargo-zigbuild", "zigbuild", "--release", "--locked"),
        f"--target={triple}.2.{OLDEST_GLIBC}",
        *("--package=musterd", "--package=muster-cli", "--package=muster-bench"),
        PATH=f"{tools}{os.pathsep}{os.environ['PATH']}",
        CARGO_TARGET_DIR=str(TARGET),
        # The packages carry symbols but no debug information, which `strip` sees to.
        CARGO_PROFILE_RELEASE_DEBUG="false",
        CARGO_PROFILE_RELEASE_STRIP="false",
    )
    folder = TARGET / triple / "release"
    if (glibc := inspect(folder).glibc) > OLDEST_GLIBC:
        raise ReleaseError(f"the programs need glibc 2.{glibc}, not 2.{OLDEST_GLIBC}")
    return folder


def inspect(folder: Path) -> Build:
    if missing := [name for name in NAMES if not (folder / name).is_file()]:
        raise ReleaseError(f"{folder} has no {' and no '.join(missing)}")
    headers = run("objdump", "--private-headers", *(folder / name for name in NAMES))
    return Build(
        version=run(folder / "musterd", "--version").split()[1],
        glibc=max([OLDEST_GLIBC, *map(int, re.findall(r"GLIBC_2\.(\d+)", headers))]),
        needs_libgcc="libgcc_s.so" in headers,
    )
