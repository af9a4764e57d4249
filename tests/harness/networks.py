"""Network namespaces that stand in for hosts. None has a way out."""

import contextlib
import subprocess

from harness.processes import DIE_WITH_PARENT, environment, run
from harness.stock import UNSHARE


class Network(contextlib.ExitStack):
    """A context manager. One made `beside` another shares its user, so the two can be wired."""

    def __init__(self, beside=None):
        super().__init__()
        self._unshare = [*beside.enter, "unshare", "--net"] if beside else UNSHARE

    def __enter__(self):
        self.enter = self._unshare
        self._holder = self.start("sh", "-c", "ip link set lo up && echo up && exec sleep 1d")
        assert self._holder.stdout.readline() == "up\n", "cannot make a network namespace"
        target = ["--target", str(self._holder.pid)]
        self.enter = ["nsenter", *target, "--user", "--net", "--preserve-credentials"]
        return self

    def run(self, *command):
        return run(*self.enter, *command)

    def start(self, *command):
        """A process that ends with this network. Its stdout and stderr are one pipe."""
        command = [*self.enter, *DIE_WITH_PARENT, *map(str, command)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self.enter_context(subprocess.Popen(command, env=environment(), **pipes))
        self.callback(process.kill)
        return process

    def set(self, setting, value):
        self.run("sh", "-c", f"echo {value} > /proc/sys/{setting.replace('.', '/')}")

    def wire(self, other, name, ours, theirs):
        """Joins two networks by a cable, with these lists of addresses at its ends."""
        self.run(
            "ip", "link", "add", name, "type", "veth", "peer", name, "netns", other._holder.pid
        )
        for network, addresses in ((self, ours), (other, theirs)):
            for address in addresses:
                network.run("ip", "address", "add", f"{address}/24", "dev", name)
            network.run("ip", "link", "set", name, "up")
