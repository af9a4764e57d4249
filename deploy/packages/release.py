"""Builds the release: a wheel, .deb and .rpm packages, and an archive, for glibc 2.28 and later.

It compiles once, for this host's architecture. It fetches Zig and maturin with pip into Cargo's
target folder, and names any other tool that this host lacks.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import binaries
import formats
from contents import PACKAGES, lay_out
from tools import TARGET, ReleaseError, require

# How each is made, and with which of the host's tools.
FORMATS = {
    "wheel": (formats.wheel, {"cargo"}),
    "deb": (formats.deb, {"dpkg-deb"}),
    "rpm": (formats.rpm, {"rpmbuild"}),
    "archive": (formats.archive, set()),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="deploy/release", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=FORMATS, default=FORMATS, help="make only these formats"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=TARGET / "dist",
        metavar="FOLDER",
        help="default: target/dist",
    )
    parser.add_argument(
        "--binaries",
        type=Path,
        metavar="FOLDER",
        help="pack the muster, musterd and bench that are there, whichever glibc they need",
    )
    return parser.parse_args()


def release(names: list[str], given: Path | None, output: Path) -> None:
    if formats.MACHINE not in formats.DEBIAN_ARCHITECTURES:
        raise ReleaseError(f"there is no release for {formats.MACHINE}: use `cargo install`")
    # Before the minutes of compiling.
    compilers = () if given else ("cargo", "cc")
    require({"objdump", "strip", *compilers}.union(*(FORMATS[name][1] for name in names)))
    output.mkdir(parents=True, exist_ok=True)

    folder = given.resolve() if given else binaries.compile_all()
    build = binaries.inspect(folder)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for package in PACKAGES:
            lay_out(package, folder, work / "trees" / package.name)
        (work / "made").mkdir()
        for name in names:
            (work / name).mkdir()
            FORMATS[name][0](build, work / "trees", work / name, work / "made")
        # Last, so that a failure leaves no part of a release.
        for file in sorted((work / "made").iterdir()):
            print(shutil.move(file, output / file.name))


def main() -> None:
    arguments = parse_arguments()
    os.umask(0o022)
    try:
        release(list(dict.fromkeys(arguments.only)), arguments.binaries, arguments.output)
    except (ReleaseError, OSError) as error:
        sys.exit(f"deploy/release: {error}")


if __name__ == "__main__":
    main()
