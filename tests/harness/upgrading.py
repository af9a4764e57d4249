"""A server that can be upgraded, and a real job to run across that."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time

from harness.job_api import JobApi
from harness.musterd import Address, Musterd
from harness.processes import DIE_WITH_PARENT, PATIENCE_SECONDS, PROGRAMS, binary, environment
from harness.pytorch_wire import Connection, Op, request


class Upgradable(Musterd):
    """Follows the server from process to process. Only the first is our child."""

    def __init__(self, *flags, muster=None, **options):
        super().__init__(*flags, **options)
        self.muster = muster or binary("muster")
        self._successor = None

    def try_upgrade(self, *flags):
        command = [self.muster, "upgrade", "--server", JobApi(self).endpoint, *flags]
        started = len(self.logged("handed over"))
        outcome = subprocess.run(command, env=environment(), capture_output=True, text=True)
        if outcome.returncode == 0:
            await_true(lambda: len(self.logged("handed over")) > started)
            old, self._successor = (
                self._successor,
                os.pidfd_open(self.logged("handed over")[-1]["pid"]),
            )
            self._await_exit(old)
        return outcome

    def upgrade(self):
        """Returns what `muster upgrade --json` prints, once the old process has gone."""
        outcome = self.try_upgrade("--json")
        assert outcome.returncode == 0, outcome.stderr
        return json.loads(outcome.stdout)

    def lease(self, name):
        job = JobApi(self).create(name)
        return Address(job["host"], job["port"])

    def __exit__(self, *_):
        if self._successor is not None:
            signal.pidfd_send_signal(self._successor, signal.SIGTERM)
            self._await_exit(self._successor)
        super().__exit__()

    def _await_exit(self, pidfd):
        if pidfd is None:
            assert self.process.wait(PATIENCE_SECONDS) == 0
        else:
            exit_watch = select.poll()
            exit_watch.register(pidfd, select.POLLIN)
            assert exit_watch.poll(PATIENCE_SECONDS * 1000)
            os.close(pidfd)


def await_true(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(address):
    return contextlib.closing(Connection(socket.create_connection(address, PATIENCE_SECONDS)))


@contextlib.contextmanager
def running_job(address, world_size):
    """Runs `endless_job.py`, which must end well. Yields a function that sees it take new steps."""
    variables = environment(
        MASTER_ADDR=address.host,
        MASTER_PORT=str(address.port),
        WORLD_SIZE=str(world_size),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    command = [*DIE_WITH_PARENT, sys.executable, PROGRAMS / "endless_job.py"]
    with (
        connect(address) as store,
        subprocess.Popen(command, env=variables, start_new_session=True) as job,
    ):

        def steps():
            assert job.poll() is None, "the job has ended"
            return int.from_bytes(store.call(request(Op.ADD, b"/steps", 0)), "little")

        def see_progress():
            target = steps() + 2 * world_size
            await_true(lambda: steps() >= target)

        try:
            yield see_progress
            store.call(request(Op.SET, b"/stop", b""))
            assert job.wait(PATIENCE_SECONDS) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
