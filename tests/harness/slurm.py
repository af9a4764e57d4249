"""A real Slurm of two nodes and a real musterd, each on a host of its own."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import environments
from harness.processes import DIE_WITH_PARENT, PATIENCE_SECONDS, binary
from harness.sandbox import DEPLOY

# Each cluster has a network to itself, with no route out.
HOSTS = {"ctl": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12", "store": "10.77.0.20"}
SERVER = "store:29501"
TOKEN_FILE = "/etc/muster/vision.token"
CLIENT_SETTINGS = "/etc/muster/client.toml"
PROLOG = "/etc/slurm/muster-prolog"
# What /usr/bin/muster links to.
INSTALLED = "/var/spool/muster"
SERVERS_PID = "/var/spool/musterd.pid"

NEEDS = "Slurm's tests need root, with the right to make namespaces, overlay mounts and bridges"
FAILURES = {"FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "TIMEOUT"}

IN_A_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"


class Slurm(contextlib.ExitStack):
    """A context manager whose exit ends every daemon, job, mount and network of the cluster.

    Commands run in `home`, which all hosts share. They have `muster` and pytest's own `python`
    and `torchrun` on PATH, the server's address, and with `tenants` a tenant's token. With
    `prolog` the cluster is set up as docs/operating/slurm.md says, and they have neither variable.
    """

    def __init__(self, directory, tenants=False, prolog=False):
        super().__init__()
        self.home = directory / "home"
        self._logs = directory / "logs"
        self._tenants = tenants
        self._prolog = prolog
        programs = [binary("muster").parent, Path(sys.executable).parent]
        # Nothing is inherited: the developer's shell may belong to another Slurm, or Muster.
        self._variables = {
            "HOME": str(self.home),
            "PATH": ":".join(map(str, [*programs, "/usr/sbin", "/usr/bin", "/sbin", "/bin"])),
            "TMPDIR": "/var/spool/tmp",
            "OMP_NUM_THREADS": "1",
            "MUSTER_SERVER": SERVER,
        }

    def __enter__(self):
        assert os.geteuid() == 0, f"{NEEDS}. To leave them out, pass --ignore=tests/test_slurm.py"
        self.home.mkdir()
        self._logs.mkdir()
        self.callback(self._print_output)
        try:
            self._start_slurm()
            self._configure_musterd()
            self.start_server()
            if self._prolog:
                self._install_prolog()
        except BaseException:
            self.close()
            raise
        return self

    def path(self, absolute):
        """A file in the cluster's own mounts, which include /etc."""
        return Path(f"/proc/{self._namespaces.pid}/root{absolute}")

    def run(self, *command, host="ctl", typed="", **variables):
        """Runs a command to success and returns its output."""
        done = subprocess.run(
            self._on(host, *command),
            env=self._variables | variables,
            input=typed,
            stdout=subprocess.PIPE,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}"
        return done.stdout

    def type_into(self, *command, line):
        """Runs a command that opens a shell in a terminal, where `line` must succeed."""
        return self.run(sys.executable, "-ISc", IN_A_TERMINAL, *command, typed=f"{line}; exit\n")

    def script(self, name, *lines):
        """Writes a batch script in `home`, and returns its name."""
        (self.home / name).write_text("\n".join(["#!/bin/bash", "set -eu", *lines, ""]))
        return name

    def sbatch(self, *arguments, **variables):
        """Submits a job, and returns its id."""
        return int(self.run("sbatch", "--parsable", *arguments, **variables))

    def states(self):
        """The state of every Slurm job so far, by id."""
        lines = self.run("squeue", "--noheader", "--states=all", "--format=%A %T").splitlines()
        return {int(job): state for job, state in map(str.split, lines)}

    def eventually(self, look, what):
        """Polls `look` until it returns something true. Gives up at once if a Slurm job fails."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (seen := look()):
            states = self.states()
            assert not FAILURES & set(states.values()), f"while waiting for {what}: {states}"
            assert time.monotonic() < deadline, f"gave up waiting for {what}: {states}"
            time.sleep(0.2)
        return seen

    def await_state(self, state, *jobs):
        def reached():
            return {job: state for job in jobs}.items() <= self.states().items()

        self.eventually(reached, f"Slurm's jobs {jobs} to be {state}")

    def muster_jobs(self, state):
        """The server's leased jobs that are "running", or "ended"."""
        jobs = json.loads(self.run("muster", "job", "list", "--ended", "--json"))["jobs"]
        return [job for job in jobs if job["kind"] == "leased" and job["state"] == state]

    def output(self, job):
        """So far. The file is made when the job starts."""
        file = self.home / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def connections_accepted(self):
        """By the server's host, so far."""
        lines = self.run("grep", "^Tcp:", "/proc/net/snmp", host="store").splitlines()
        return int(dict(zip(*map(str.split, lines), strict=True))["PassiveOpens"])

    def drop_packets_to(self, host):
        """From now on, that host gets no answer from the server's."""
        self.run("ip", "route", "add", "blackhole", HOSTS[host], host="store")

    def kill_server(self):
        self.run("sh", "-c", f"kill -KILL $(cat {SERVERS_PID})")
        self._server.wait()

    def start_server(self):
        log = self._logs / "musterd.log"
        musterd = [binary("musterd"), "--config=/etc/muster/musterd.toml", "--log-format=json"]
        noting_pid = ["sh", "-c", f'echo $$ >{SERVERS_PID}; exec "$@"', "sh"]
        command = self._on("store", *noting_pid, "env", "-i", *musterd)
        with open(log, "w") as errors:
            self._server = subprocess.Popen(command, stderr=errors)
        self.callback(self._server.wait)
        self.callback(self._namespaces.stdin.close)

        def ready():
            assert self._server.poll() is None, f"musterd did not start:\n{log.read_text()}"
            return '"ready"' in log.read_text()

        self.eventually(ready, "musterd to start")

    def _on(self, host, *command):
        ours = f"/proc/{self._namespaces.pid}/ns"
        hosts = self.path("/var/spool/hosts")
        return [
            *(*DIE_WITH_PARENT, "nsenter", f"--mount={ours}/mnt", f"--pid={ours}/pid_for_children"),
            *(f"--net={hosts / host}.net", f"--uts={hosts / host}.uts"),
            *("env", f"--chdir={self.home}", *map(str, command)),
        ]

    def _start_slurm(self):
        unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        script = [Path(__file__).with_name("slurm-cluster"), environments.install("slurm")]
        hosts = [f"{name}={address}" for name, address in HOSTS.items()]
        variables = {name: self._variables[name] for name in ["HOME", "PATH"]}
        variables["MORE_SETTINGS"] = f"TaskProlog={PROLOG}" if self._prolog else ""
        with open(self._logs / "cluster.log", "w") as log:
            self._namespaces = subprocess.Popen(
                [*DIE_WITH_PARENT, *unshare, *script, self._logs, *hosts],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        # This closes the script's input, and returns once the kernel has ended all that it started.
        self.enter_context(self._namespaces)
        output = self._namespaces.stdout
        if not select.select([output], [], [], PATIENCE_SECONDS)[0] or not output.readline():
            self._namespaces.kill()
            logs = "".join(f"{log.name}:\n{log.read_text()}" for log in self._logs.iterdir())
            raise AssertionError(f"Slurm did not start. {NEEDS}.\n{logs}")

    def _configure_musterd(self):
        settings = f'admin = "{HOSTS["store"]}:29501"\njob_address = "{HOSTS["store"]}"\n'
        if self._tenants:
            self.path(TOKEN_FILE).touch(0o600)
            self.path(TOKEN_FILE).write_text("the-token-of-vision\n")
            self._variables["MUSTER_TOKEN_FILE"] = TOKEN_FILE
            settings += f'[tenants.vision]\ntoken_file = "{TOKEN_FILE}"\n'
        else:
            settings += "allow_open_admin = true\n"
        self.path("/etc/muster/musterd.toml").write_text(settings)

    def _install_prolog(self):
        self.path(INSTALLED).symlink_to(binary("muster"))
        shutil.copy(DEPLOY / "slurm/task-prolog", self.path(PROLOG))
        settings = f'server = "{self._variables.pop("MUSTER_SERVER")}"\n'
        if token_file := self._variables.pop("MUSTER_TOKEN_FILE", None):
            settings += f'token_file = "{token_file}"\n'
        self.path(CLIENT_SETTINGS).write_text(settings)

    def _print_output(self):
        """pytest shows this if the test fails."""
        for file in [*self._logs.glob("musterd.log"), *sorted(self.home.glob("slurm-*.out"))]:
            print(f"---- {file.name}\n{file.read_text(errors='replace')}", file=sys.stderr)
