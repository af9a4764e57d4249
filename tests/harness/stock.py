"""PyTorch's own server, in a network namespace of its own where the host allows one."""

import socket
import subprocess
import sys
import warnings

from harness.musterd import Address
from harness.processes import DIE_WITH_PARENT, PATIENCE_SECONDS, PROGRAMS, environment, run

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]


class Stock:
    """A context manager. `restart` gives an empty store without importing PyTorch again."""

    def __enter__(self):
        self._isolated = subprocess.run([*UNSHARE, "true"]).returncode == 0
        command = [*DIE_WITH_PARENT, sys.executable, PROGRAMS / "stock_server.py"]
        if self._isolated:
            command = [*UNSHARE, *command, "--isolated"]
        else:
            warnings.warn("no network namespaces: stock uses the host's loopback", stacklevel=1)
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.settimeout(PATIENCE_SECONDS)
        with theirs:
            self._process = subprocess.Popen(command, stdin=theirs, env=environment())
        return self

    def __exit__(self, *_):
        self._control.close()
        self._process.kill()
        self._process.wait()

    def restart(self):
        self._control.send(b"restart")
        port = self._control.recv(64)
        assert port, "the stock server died; its log is in the captured stderr"
        self.address = Address("127.0.0.1", int(port))

    def connect(self):
        self._control.send(b"connect")
        _, [descriptor], _, _ = socket.recv_fds(self._control, 64, 1)
        connection = socket.socket(fileno=descriptor)
        connection.settimeout(PATIENCE_SECONDS)
        return connection

    def run_beside(self, *command):
        """Runs a command where `address` leads to this server."""
        if not self._isolated:
            return run(*command)
        enter = ["nsenter", "--target", self._process.pid, "--user", "--net"]
        return run(*enter, "--preserve-credentials", *command)
