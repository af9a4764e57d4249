"""A throw-away host, for files that name fixed ports and paths."""

import contextlib
import json
import subprocess
import sys

from harness import environments
from harness.processes import DIE_WITH_PARENT, PROGRAMS, TESTS, environment, run
from harness.torchrun import eventually

DEPLOY = TESTS.parent / "deploy"
ETCD = "http://127.0.0.1:2379"

GET = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())"


class Sandbox(contextlib.ExitStack):
    """Namespaces in which we are root, with mounts of our own and no network but loopback."""

    def __enter__(self):
        kinds = ["--user", "--net", "--mount"]
        unshare = ["unshare", *kinds, "--map-root-user"]
        script = "ip link set lo up && echo ready && exec sleep infinity"
        self._enter = []
        holder = self.start(*unshare, "sh", "-c", script, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"ready\n"
        self._enter = ["nsenter", f"--target={holder.pid}", "--preserve-credentials", *kinds]
        return self

    def run(self, *command, **variables):
        return run(*self._enter, *command, **variables)

    def attempt(self, *command, **variables):
        """Runs a command that may fail."""
        command = [*DIE_WITH_PARENT, *self._enter, *map(str, command)]
        return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)

    def get(self, url, **variables):
        """The page, or None if it is refused or its status is an error."""
        reply = self.attempt(sys.executable, "-Sc", GET, url, no_proxy="*", **variables)
        return reply.stdout if reply.returncode == 0 else None

    def start(self, *command, stdout=None, **variables):
        """The process is killed when the sandbox closes."""
        command = [*self._enter, *DIE_WITH_PARENT, *map(str, command)]
        process = subprocess.Popen(command, env=environment(**variables), stdout=stdout)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_etcd(self, directory):
        etcd = [environments.install("etcd") / "usr/bin/etcd", f"--data-dir={directory / 'etcd'}"]
        self.start(*etcd, f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}")

    def await_success(self, server, *command, **variables):
        """Repeats a command until it works, for as long as the process `server` lives."""

        def works():
            assert server.poll() is None, f"{server.args} exited {server.returncode}"
            return self.attempt(*command, **variables).returncode == 0

        eventually(works, f"{command} to work")

    def run_gloo_job(self, *muster):
        """`muster` is that command, with any flags that it needs to reach the server."""
        job = [sys.executable, PROGRAMS / "gloo_job.py", 0]
        output = self.run(*muster, "run", "--ranks", 2, "--", *job, GLOO_SOCKET_IFNAME="lo")
        assert [sums["world"] for sums in json.loads(output.splitlines()[-1])] == [11, 11]
