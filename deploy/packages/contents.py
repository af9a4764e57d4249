"""What each package holds. The .deb, the .rpm and the archive are all made from this."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from tools import REPOSITORY, run


@dataclass(frozen=True)
class Package:
    name: str
    summary: str
    description: str
    # Each program's name in /usr/bin, and Cargo's name for it.
    programs: dict[str, str]
    # Each installed path, and the file or folder of the repository that goes there.
    # An upgrade keeps the edits made to those in /etc.
    files: dict[str, str]
    # The server's package runs the scripts beside this file, and needs `muster`.
    is_server: bool = False


NODE = Package(
    name="muster",
    summary="launcher for training jobs that meet at a Muster server",
    description="The muster command launches, lists and diagnoses distributed training jobs.\n"
    "Install it on every node that starts ranks. It carries its own relay and\n"
    "torchrun back end, so it needs no Python package.",
    programs={"muster": "muster"},
    files={
        "usr/share/doc/muster/README.md": "README.md",
        "usr/share/doc/muster/CHANGELOG.md": "CHANGELOG.md",
        "usr/share/doc/muster/docs": "docs",
        # client.toml among them. In /etc it would clash with the one that a site gives its nodes.
        "usr/share/doc/muster/examples": "deploy/examples",
        "usr/libexec/muster/task-prolog": "deploy/slurm/task-prolog",
    },
)

SERVER = Package(
    name="muster-server",
    summary="rendezvous server for distributed training jobs",
    description="musterd is where the ranks of every job in a GPU pool meet. Installing or\n"
    "upgrading this package never starts or restarts it.",
    programs={"musterd": "musterd", "muster-bench": "bench"},
    files={
        "etc/muster/muster.toml": "deploy/muster.toml",
        "etc/needrestart/conf.d/muster.conf": "deploy/packages/needrestart.conf",
        "usr/lib/systemd/system/musterd.service": "deploy/systemd/musterd.service",
        "usr/lib/sysctl.d/90-muster.conf": "deploy/systemd/90-muster.conf",
        "usr/share/muster/examples": "deploy/examples",
        "usr/share/muster/grafana/dashboards": "grafana/dashboards",
        "usr/share/muster/grafana/provisioning": "grafana/provisioning",
        "usr/share/muster/prometheus/muster-alerts.yml": "deploy/prometheus/muster-alerts.yml",
        "usr/share/muster/prometheus/prometheus.yml": "deploy/prometheus/prometheus.yml",
    },
    is_server=True,
)

PACKAGES = (NODE, SERVER)

COMPLETIONS = {
    "usr/share/bash-completion/completions/muster": "bash",
    "usr/share/fish/vendor_completions.d/muster.fish": "fish",
    # Debian's zsh looks in the first folder, and Red Hat's in the second.
    "usr/share/zsh/vendor-completions/_muster": "zsh",
    "usr/share/zsh/site-functions/_muster": "zsh",
}


def lay_out(package: Package, binaries: Path, root: Path) -> None:
    """Puts the package's files under `root`, as they will be installed."""

    def place(path: str) -> Path:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        return root / path

    for name, built in package.programs.items():
        # Symbols stay, so that a backtrace names functions.
        run("strip", "--strip-debug", "-o", place(f"usr/bin/{name}"), binaries / built)
    for path, source in package.files.items():
        if (REPOSITORY / source).is_dir():
            shutil.copytree(REPOSITORY / source, place(path))
        else:
            shutil.copy(REPOSITORY / source, place(path))
    licences = [(REPOSITORY / name).read_bytes() for name in ("LICENSE-MIT", "LICENSE-APACHE")]
    place(f"usr/share/doc/{package.name}/copyright").write_bytes(b"".join(licences))
    if package is NODE:
        for path, shell in COMPLETIONS.items():
            place(path).write_text(run(binaries / "muster", "completions", shell), "utf-8")
    # The checkout has the modes of its owner's umask.
    run("chmod", "-R", "a-s,u=rwX,go=rX", root)
