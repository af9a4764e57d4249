"""Every way to install, with release binaries, each running a job on separate hosts.

It compiles three times over, so it is opt-in: `tests/run tests/release.py`. The release is built
from the working tree, and pip and Cargo install the last commit from its URL.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from harness import environments
from harness.hosts import Hosts
from harness.installers import Archive, Dpkg, Rpm, release
from harness.processes import PROGRAMS, TESTS, binary, run

CHECKOUT = TESTS.parent
URL = CHECKOUT.as_uri()
COMMIT = run("git", "-C", CHECKOUT, "rev-parse", "HEAD").strip()
NODES = ["node0", "node1"]
SERVER = "store:29501"
OPEN = ["--admin=0.0.0.0:29501", "--job-address=0.0.0.0"]
TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=2"]


def target():
    return binary("muster").parent.parent


def checkout_files():
    """When each was last written, ignored ones included."""
    others = run("git", "-C", CHECKOUT, "ls-files", "-z", "--cached", "--others", ":!:target")
    paths = [CHECKOUT / name for name in others.split("\0") if name]
    return {path: path.lstat().st_mtime_ns for path in paths if os.path.lexists(path)}


def leaving_the_checkout_clean(build, *arguments, **options):
    before = checkout_files()
    result = build(*arguments, **options)
    assert checkout_files() == before
    return result


def install_from_git(*command, cwd):
    # Not `run`, which turns name resolution off. Nor target/release, which is the developer's.
    variables = os.environ | {"CARGO_TARGET_DIR": str(target() / "from-git")}
    leaving_the_checkout_clean(subprocess.run, command, env=variables, cwd=cwd, check=True)


def new_python(directory):
    """A fresh virtual environment that can import our PyTorch, which is too large to install."""
    run(sys.executable, "-m", "venv", directory)
    site = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "bin/python"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return leaving_the_checkout_clean(release, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def programs(folder, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("archive")
    run("tar", "--strip-components=1", "-C", unpacked, "-xf", *folder.glob("*.tar.gz"))
    return unpacked / "usr/bin"


@pytest.fixture(scope="module")
def from_cargo(tmp_path_factory):
    root = tmp_path_factory.mktemp("cargo")
    source = ["--locked", "--git", URL, "--rev", COMMIT, "musterd", "muster-cli"]
    install_from_git("cargo", "install", "--root", root, *source, cwd=root)
    return root / "bin"


@pytest.fixture(scope="module")
def from_pip(tmp_path_factory):
    python = new_python(tmp_path_factory.mktemp("pip"))
    source = f"git+{URL}@{COMMIT}#subdirectory=client/python"
    install_from_git(python, "-m", "pip", "install", "--no-cache-dir", source, cwd=python.parent)
    return python


@pytest.fixture(scope="module")
def from_wheel(folder, tmp_path_factory):
    python = new_python(tmp_path_factory.mktemp("wheel"))
    run(python, "-m", "pip", "install", "--no-index", *folder.glob("*.whl"))
    return python


@pytest.fixture
def hosts(tmp_path):
    """They have no `muster` on their PATH."""
    with Hosts(tmp_path / "hosts") as hosts:
        path = hosts.variables["PATH"].split(os.pathsep)
        path = [it for it in path if not Path(it, "muster").exists()]
        hosts.variables |= {"PATH": os.pathsep.join(path), "MUSTER_SERVER": SERVER}
        yield hosts


def serve(hosts, *musterd):
    server = hosts["store"].start(*musterd, *OPEN, "--log-format=json")
    server.until(lambda: '"message":"ready"' in server.errors, "musterd is ready")


def run_job(hosts, muster, *torchrun, **variables):
    """Runs a gloo rank on each node, and has the server confirm that they met there."""
    rank = [PROGRAMS / "reporting_rank.py", 0]
    launchers = [
        hosts[node].start(*torchrun, f"--node-rank={number}", *rank, **variables)
        for number, node in enumerate(NODES)
    ]
    reports = [json.loads(launcher.line()) for launcher in launchers]
    assert [report["sum"] for report in reports] == [11, 11]
    show = ["job", "show", reports[0]["job"], "--json"]
    job = json.loads(hosts["node0"].run(*muster, *show, **variables))
    assert job["connections"] == 2
    assert job["keys"] > 0
    for launcher in launchers:
        launcher.close_input()
    for launcher in launchers:
        launcher.succeed()


def launch_job(hosts, muster, python=sys.executable, **variables):
    launch = [*muster, "run", "--job=train", "--", python, *TORCHRUN]
    run_job(hosts, muster, *launch, **variables)


def test_one_command_makes_every_file_of_one_muster(folder, programs):
    version = run(programs / "muster", "--version").split()[1]
    assert sorted(path.name for path in folder.iterdir()) == [
        f"muster-{version}-1.x86_64.rpm",
        f"muster-{version}-linux-x86_64.tar.gz",
        f"muster-server-{version}-1.x86_64.rpm",
        f"muster-server_{version}_amd64.deb",
        f"muster_{version}_amd64.deb",
        f"muster_rendezvous-{version}-py3-none-manylinux_2_28_x86_64.whl",
    ]
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        carried = wheel.read(f"muster_rendezvous-{version}.data/scripts/muster")
    assert carried == (programs / "muster").read_bytes()
    depends = run("dpkg-deb", "--field", folder / f"muster_{version}_amd64.deb", "Depends")
    assert depends == "libc6 (>= 2.28)\n"


@pytest.mark.parametrize("name", ["muster", "musterd", "muster-bench"])
def test_a_program_copies_memory_with_glibc_and_keeps_its_symbols(programs, name):
    fast = {"memcpy", "memmove", "memset", "memcmp", "bcmp", "memchr", "strlen"}
    imports = run("objdump", "--dynamic-syms", programs / name)
    assert fast <= set(re.findall(r"(?m)\*UND\*.*GLIBC_\S+\s+(\w+)$", imports))
    defined = set(run("nm", "--defined-only", "--format=just-symbols", programs / name).split())
    assert "main" in defined
    assert not fast & defined


@pytest.mark.parametrize("kind", [Dpkg, Rpm, Archive])
def test_the_packages_run_a_job(kind, folder, hosts, tmp_path):
    root = tmp_path / "root"
    kind(hosts["store"], root, folder).install()
    serve(hosts, root / "usr/bin/musterd", "--config=/etc/muster/muster.toml")
    token = root / "etc/muster/operator.token"
    launch_job(hosts, [root / "usr/bin/muster"], MUSTER_TOKEN_FILE=token)


def test_cargo_installs_a_server_and_a_launcher_that_run_a_job(from_cargo, hosts):
    assert {path.name for path in from_cargo.iterdir()} == {"muster", "musterd"}
    serve(hosts, from_cargo / "musterd", "--allow-open-admin")
    launch_job(hosts, [from_cargo / "muster"])


@pytest.mark.parametrize("source", ["from_wheel", "from_pip"])
@pytest.mark.timeout(3600)  # It asks for a fixture that compiles.
def test_pip_installs_the_command_and_torchruns_back_end(source, request, programs, hosts):
    python = request.getfixturevalue(source)
    muster = [python.with_name("muster")]
    serve(hosts, programs / "musterd", "--allow-open-admin")
    launch_job(hosts, muster, python)
    # The back end must find the wheel's own command, in an environment that is not activated.
    run_job(hosts, muster, python, *TORCHRUN, "--rdzv-backend=muster", "--rdzv-id=alone")


def test_the_wheel_has_the_files_that_maturin_would_give_it(from_wheel, from_pip):
    def files(python):
        shown = run(python, "-m", "pip", "show", "--files", "muster-rendezvous")
        names = shown.partition("Files:")[2].split()
        # Newer releases of maturin add a bill of materials.
        return {name for name in names if "/sboms/" not in name}

    assert "muster_rendezvous/py.typed" in files(from_wheel)
    assert files(from_wheel) == files(from_pip)


@pytest.fixture
def old_root(hosts, tmp_path):
    """A root folder for `chroot`, whose only loader and system libraries are glibc 2.28's.

    It has a PyTorch from conda-forge, which needs no more, and the tests' programs.
    """
    root = tmp_path / "old"
    [glibc] = environments.install("glibc-2.28").glob("*/sysroot")
    shutil.copytree(glibc / "lib64", root / "lib64", symlinks=True)
    shutil.copytree(glibc / "usr/lib64", root / "usr/lib64", symlinks=True)
    for name in ("bin", "etc", "tmp"):
        (root / name).mkdir()
    shutil.copy(glibc / "usr/bin/getconf", root / "bin")
    shutil.copy(hosts.table, root / "etc/hosts")
    (root / "etc/nsswitch.conf").write_text("hosts: files\n")
    kernel = ["/dev", "/proc", "/run", "/sys"]
    for path in (*kernel, hosts.home, PROGRAMS, environments.install("torch-2.3")):
        inside = Path(f"{root}{path}")
        inside.mkdir(parents=True)
        for name in ("store", *NODES):
            hosts[name].run("mount", "--no-mtab", "--rbind", path, inside)
    assert hosts["store"].run("chroot", root, "/bin/getconf", "GNU_LIBC_VERSION") == "glibc 2.28\n"
    return root


def test_every_program_runs_on_glibc_2_28(programs, old_root, hosts):
    shutil.copytree(programs, old_root / "bin", dirs_exist_ok=True)
    chroot = ["chroot", old_root]
    serve(hosts, *chroot, "/bin/musterd", "--allow-open-admin")
    launch_job(hosts, [*chroot, "/bin/muster"], environments.python("torch-2.3"))
    # With a server of its own, and TLS.
    storm = ["--scenario=launch", "--ranks=64"]
    assert "barrier" in hosts["node0"].run(*chroot, "/bin/muster-bench", *storm)


def test_a_program_that_is_linked_for_this_host_does_not(from_cargo, old_root, hosts):
    """The control. It needs a host whose glibc is 2.34 or later."""
    shutil.copy(from_cargo / "muster", old_root / "bin")
    # So that glibc is all that it lacks.
    shutil.copy(run("cc", "-print-file-name=libgcc_s.so.1").strip(), old_root / "lib64")
    refused = hosts["node0"].start("chroot", old_root, "/bin/muster", "--version")
    assert refused.wait() == 1
    assert "version `GLIBC_2.34' not found (required by /bin/muster)" in refused.errors
