"""The release's packages, made of the debug binaries, from installing to removing."""

import json
import os
import re
import signal
import stat
import subprocess
import sys

import pytest

from harness import environments
from harness.installers import Archive, Dpkg, Rpm, release
from harness.processes import PROGRAMS, binary, run
from harness.sandbox import DEPLOY

UNIT = "lib/systemd/system/musterd.service"

# Paths that the manual names.
OF_THE_NODE = {
    "usr/bin/muster",
    "usr/libexec/muster/task-prolog",
    "usr/share/bash-completion/completions/muster",
    "usr/share/doc/muster/docs/operating/install.md",
    "usr/share/doc/muster/examples/client.toml",
}
OF_THE_SERVER = {
    "etc/muster/muster.toml",
    "usr/bin/muster-bench",
    "usr/bin/musterd",
    "usr/lib/sysctl.d/90-muster.conf",
    f"usr/{UNIT}",
    "usr/share/muster/examples/client.toml",
    "usr/share/muster/examples/slurm.sbatch",
    "usr/share/muster/grafana/dashboards/muster-job.json",
    "usr/share/muster/grafana/dashboards/muster-pool.json",
    "usr/share/muster/grafana/provisioning/dashboards/muster.yml",
    "usr/share/muster/prometheus/muster-alerts.yml",
    "usr/share/muster/prometheus/prometheus.yml",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    flags = ["--binaries", binary("musterd").parent, "--only", "deb", "rpm", "archive"]
    return release(tmp_path_factory.mktemp("release"), *flags)


def query(package, *options):
    rpm = environments.install("rpm") / "bin/rpm"
    return run(
        rpm, f"--dbpath={package.parent}/database", "--query", "--package", *options, package
    )


def files_of(listing):
    """Each file's mode and owner, from a verbose listing by tar."""
    rows = [line.split() for line in listing.splitlines() if line.startswith("-")]
    return {row[-1].partition("/")[2]: (row[0], row[1]) for row in rows}


def serve(sandbox, root):
    """Starts the installed server. Returns it, and the operator's `muster`."""
    [unit] = [it.read_text() for it in (root / UNIT, root / "usr" / UNIT) if it.exists()]
    [name] = re.findall(r"(?m)^StateDirectory=(.+)$", unit)
    state = root / "var/lib" / name
    state.mkdir(0o700)
    # No unit runs it here, and the tests may be in a container.
    variables = {"MUSTER_CONFIG": "/etc/muster/muster.toml", "MUSTER_SAFE_TO_EXIT": "true"}
    server = sandbox.start(root / "usr/bin/musterd", STATE_DIRECTORY=state, **variables)
    muster = [root / "usr/bin/muster", "--token-file", root / "etc/muster/operator.token"]
    sandbox.await_success(server, *muster, "job", "list")
    return server, muster


def test_every_format_has_the_same_files(folder):
    everything = {"postinst": ("-rwxr-xr-x", "root/root")}
    for name, expected in (("muster", OF_THE_NODE), ("muster-server", OF_THE_SERVER)):
        [deb], [rpm] = folder.glob(f"{name}_*.deb"), folder.glob(f"{name}-[0-9]*.rpm")
        files = files_of(run("dpkg-deb", "--contents", deb))
        if name == "muster-server":
            # Under another name in the .deb, an upgrade would lose it.
            files[f"usr/{UNIT}"] = files.pop(UNIT)
        assert expected <= files.keys()
        columns = "[%{FILEMODES:perms} %{FILEUSERNAME}/%{FILEGROUPNAME} %{FILENAMES}\n]"
        assert files_of(query(rpm, "--queryformat", columns)) == files
        assert not everything.keys() & files.keys()
        everything |= files
    [archive] = folder.glob("*.tar.gz")
    assert files_of(run("tar", "-tvf", archive)) == everything
    assert set(everything.values()) == {("-rwxr-xr-x", "root/root"), ("-rw-r--r--", "root/root")}


def test_the_server_needs_its_own_version_of_muster_and_marks_its_settings(folder):
    version = run(binary("musterd"), "--version").split()[1].replace("-", "~")
    [deb], [rpm] = folder.glob("muster-server*.deb"), folder.glob("muster-server*.rpm")
    assert f"muster (= {version})" in run("dpkg-deb", "--field", deb, "Depends")
    assert f"muster = {version}" in query(rpm, "--requires").splitlines()

    settings = ["/etc/muster/muster.toml", "/etc/needrestart/conf.d/muster.conf"]
    assert run("dpkg-deb", "--info", deb, "conffiles").split() == settings
    flags = query(rpm, "--queryformat", "[%{FILEFLAGS:fflags} %{FILENAMES}\n]")
    assert re.findall(r"(?m)^cn (.+)", flags) == settings


@pytest.mark.parametrize("kind", [Dpkg, Rpm])
def test_the_packages_run_a_job_and_are_upgraded_without_losing_one(
    kind, folder, sandbox, tmp_path
):
    root = tmp_path / "root"
    installer = kind(sandbox, root, folder)
    assert "systemctl enable --now musterd" in installer.install()
    config, token = root / "etc/muster/muster.toml", root / "etc/muster/operator.token"
    secret = token.read_text()
    assert (len(secret), stat.S_IMODE(token.stat().st_mode)) == (64, 0o640)
    server, muster = serve(sandbox, root)
    sandbox.run_gloo_job(*muster)

    job = json.loads(sandbox.run(*muster, "job", "create", "train", "--json"))
    edited = config.read_text() + "# Edited.\n"
    config.write_text(edited)
    said = installer.install()
    assert "operator.token upgrade" in said
    assert "systemctl enable" not in said
    assert (config.read_text(), token.read_text()) == (edited, secret)
    assert stat.S_IMODE(config.parent.stat().st_mode) == 0o2750
    assert installer.systemctl_calls() == {"daemon-reload", "--quiet is-active musterd"}

    successor = json.loads(sandbox.run(*muster, "upgrade", "--json"))["to"]["pid"]
    sandbox.callback(os.kill, successor, signal.SIGKILL)
    assert server.wait() == 0
    assert os.readlink(f"/proc/{successor}/exe") == str(root / "usr/bin/musterd")
    assert json.loads(sandbox.run(*muster, "job", "show", "train", "--json"))["id"] == job["id"]

    # The gloo job's journal went there.
    state = root / "var/lib/muster"
    assert any(state.iterdir())
    installer.remove_server()
    assert "stop musterd" in installer.systemctl_calls()
    assert any(state.iterdir())
    assert token.read_text() == secret
    assert not (root / "usr/share/muster/grafana").exists()
    if kind is Rpm:
        assert (root / "etc/muster/muster.toml.rpmsave").read_text() == edited
    else:
        assert config.read_text() == edited
        installer.call("--purge", "muster-server", "muster")
        assert not state.exists()
        assert not (root / "etc/muster").exists()


def test_the_archive_alone_serves_torchrun_and_measures_a_server(folder, sandbox, tmp_path):
    root = tmp_path / "root"
    Archive(sandbox, root, folder).install()
    _, muster = serve(sandbox, root)

    # The example changes nothing until it is copied into place.
    node_settings = root / "etc/muster/client.toml"
    assert not node_settings.exists()
    example = (root / "usr/share/doc/muster/examples/client.toml").read_text()
    assert sandbox.attempt(root / "usr/bin/muster", "job", "list").returncode == 4
    node_settings.write_text(f'{example}token_file = "operator.token"\n')
    sandbox.run(root / "usr/bin/muster", "job", "list")
    node_settings.unlink()

    # The command alone, with no Python package, takes torchrun through rounds on the server.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch = [*muster, "run", "--job=packaged", "--", *torchrun, PROGRAMS / "reporting_rank.py", 0]
    output = sandbox.run(*launch, GLOO_SOCKET_IFNAME="lo", XDG_CACHE_HOME=tmp_path / "cache")
    reports = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [report["sum"] for report in reports] == [11, 11]
    assert re.fullmatch(r"packaged\.\w+\.round-0", reports[0]["job"])

    # Under its new name it still starts a server and relays of its own, and checks every reply.
    storm = ["--ranks=16", "--ranks-per-node=8", "--relay-processes"]
    assert "barrier" in sandbox.run(root / "usr/bin/muster-bench", *storm)


def test_a_missing_tool_or_program_is_named_before_anything_is_made(tmp_path):
    def refusal(*flags, **variables):
        command = [sys.executable, "-B", DEPLOY / "packages/release.py", *flags]
        command += ["--output", tmp_path / "out"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert (done.returncode, list(tmp_path.glob("out/*"))) == (1, [])
        return done.stderr

    assert "rpmbuild, from the package rpm on Debian" in refusal(PATH=str(tmp_path))
    (tmp_path / "muster").symlink_to(binary("muster"))
    assert "has no musterd and no bench" in refusal("--only=archive", "--binaries", tmp_path)
