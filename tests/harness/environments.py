"""Environments holding the real frameworks and tools, each installed on first use.

As a script, installs the named environments and prints the directory of each. It uses the
standard library alone, because it also installs pytest.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    """Packages from conda-forge, or from PyPI for the Python that runs this file."""

    conda: tuple[str, ...] = ()
    pypi: tuple[str, ...] = ()


@dataclass(frozen=True)
class Debian:
    """Packages that are unpacked, never installed: that needs no root, and starts no service."""

    packages: tuple[str, ...]


@dataclass(frozen=True)
class Layer:
    """Packages from PyPI over those of another environment, which are not installed again."""

    base: str
    pypi: tuple[str, ...]


def conda_pytorch(version: str) -> Environment:
    # A quarter the size of PyPI's build, which brings CUDA. These releases predate NumPy 2.
    return Environment(conda=(f"pytorch-cpu={version}", "python=3.10", "numpy<2"))


ENVIRONMENTS = {
    "chromium": Debian(("chromium", "fonts-dejavu-core")),
    "playwright": Environment(pypi=("playwright<2",)),
    "etcd": Debian(("etcd-server",)),
    "linters": Environment(pypi=("ruff==0.17.8", "mypy==2.5.0")),
    "maturin": Environment(pypi=("maturin>=1.9,<2",)),
    "python-2.7": Environment(conda=("python=2.7",)),
    "python-3.6": Environment(conda=("python=3.6",)),
    "torch-1.13": conda_pytorch("1.13.1"),
    "torch-2.1": conda_pytorch("2.1.2"),
    "torch-2.3": conda_pytorch("2.3.0"),
    # pytest itself runs here, so tests import the current PyTorch directly.
    "torch-2.16": Environment(
        pypi=("torch==2.16.0", "numpy", "pytest<10", "pytest-timeout<3", "pytest-xdist<4")
    ),
    "trainers": Layer(
        "torch-2.16",
        (
            *("accelerate==1.16.0", "lightning==2.6.6", "deepspeed==0.20.4", "torchft==0.2.0"),
            # Later releases lack a name that torchft imports.
            "opentelemetry-sdk==1.39.1",
        ),
    ),
    "openmpi": Environment(conda=("openmpi=5.0",)),
    "paddle-2.6": Environment(pypi=("paddlepaddle==2.6.2", "numpy<2", "setuptools<80")),
    "paddle-3.3": Environment(pypi=("paddlepaddle==3.3.1", "setuptools<80")),
    "xgboost-2.1": Environment(pypi=("xgboost-cpu==2.1.4",)),
    "xgboost-3.2": Environment(pypi=("xgboost-cpu==3.2.0",)),
    "grafana-sdk": Environment(pypi=("grafana-foundation-sdk==0.0.21",)),
    "kubernetes-schemas": Environment(
        pypi=("kubernetes-validate==1.37.0", "kubeflow-trainer-api==2.3.0")
    ),
    "helm": Environment(conda=("kubernetes-helm",)),
    "rpm": Environment(conda=("rpm-tools=4.20",)),
    "glibc-2.28": Environment(conda=("sysroot_linux-64=2.28",)),
    "kubernetes": Environment(conda=("kubernetes-server=1.34", "kubernetes-client=1.34")),
    "prometheus": Debian(("prometheus",)),
    "slurm": Debian(("munge", "slurm-client", "slurmctld", "slurmd")),
    "systemd": Debian(("systemd", "libsystemd-shared")),
}


class InstallError(Exception):
    pass


def cache_directory() -> Path:
    if override := os.environ.get("MUSTER_TESTS_CACHE"):
        return Path(override).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "muster-tests"


def python(name: str) -> Path:
    """The interpreter of the named environment."""
    return install(name) / "bin" / "python"


def install(name: str) -> Path:
    """The directory of the named environment, complete by the time this returns."""
    environment = ENVIRONMENTS[name]
    # Editing a row of the table gives it a new directory, so a stale install is never used.
    base = install(environment.base) if isinstance(environment, Layer) else ""
    digest = hashlib.sha256(f"{environment!r}{base}".encode()).hexdigest()[:8]
    prefix = cache_directory() / f"{name}-{digest}"
    complete = prefix / ".complete"
    prefix.parent.mkdir(parents=True, exist_ok=True)

    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A virtual environment dies with the interpreter that it links to.
        interpreter = prefix / "bin" / "python"
        if complete.exists() and (interpreter.exists() or not interpreter.is_symlink()):
            return prefix
        commands = install_commands(name, prefix)
        print(f"installing {name} into {prefix}", file=sys.stderr, flush=True)
        if prefix.exists():
            complete.unlink(missing_ok=True)
            shutil.rmtree(prefix)
        for command in commands:
            # The installer inherits the lock, in case it outlives us.
            status = subprocess.call(command, stdout=sys.stderr, pass_fds=[lock.fileno()])
            if status != 0:
                raise InstallError(f"cannot install {name}: `{' '.join(command)}` failed")
        complete.touch()
    return prefix


def install_commands(name: str, prefix: Path) -> list[list[str]]:
    environment = ENVIRONMENTS[name]
    if isinstance(environment, Debian):
        return [[str(Path(__file__).with_name("unpack-debs")), str(prefix), *environment.packages]]
    if isinstance(environment, Layer):
        [below] = install(environment.base).glob("lib/python*/site-packages")
        link = prefix / below.relative_to(below.parents[2]) / "base.pth"
        commands = [
            [str(python(environment.base)), "-m", "venv", str(prefix)],
            ["sh", "-c", 'echo "$1" > "$2"', "sh", str(below), str(link)],
        ]
    elif not environment.conda:
        commands = [[sys.executable, "-m", "venv", str(prefix)]]
    elif micromamba := shutil.which("micromamba"):
        options = ["--yes", "--quiet", "--no-pyc", "--override-channels", "--channel=conda-forge"]
        commands = [[micromamba, "create", *options, f"--prefix={prefix}", *environment.conda]]
    else:
        raise InstallError(f"{name} comes from conda-forge: install micromamba and put it on PATH")
    if environment.pypi:
        pip = [str(prefix / "bin" / "python"), "-m", "pip", "install"]
        commands.append([*pip, "--quiet", "--no-compile", "--no-cache-dir", *environment.pypi])
    return commands


def main(names: list[str]) -> None:
    if not names or not set(names) <= set(ENVIRONMENTS):
        sys.exit(f"usage: {sys.argv[0]} NAME...\nnames: {' '.join(ENVIRONMENTS)}")
    try:
        for name in names:
            print(install(name))
    except InstallError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
