"""A hold on this node's relay for a job, kept by a `muster` process of our own."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import subprocess

from ._api import Api, Job
from ._errors import MusterError
from ._settings import environment

# Longer than `muster` itself waits for the relay to flush.
_EXIT_SECONDS = 15
_TLS_SETTINGS = ("CERT", "KEY", "CA", "PSK", "PSK_FILE", "REQUIRE")


def find_muster() -> str:
    program = shutil.which("muster")
    if program is None:
        raise MusterError("a relay needs the `muster` command, which is not on this node's PATH")
    return program


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise MusterError(f"{address!r} is not a relay's address")
    return host, int(port)


def without_tls() -> contextlib.AbstractContextManager[None]:
    """Ranks speak plainly to their relay, whose link then has TLS in their place."""
    return environment(**{f"TORCH_TCPSTORE_TLS_{name}": None for name in _TLS_SETTINGS})


class Relay:
    """Starts or joins the relay, and holds it until `release` or the end of the process."""

    def __init__(self, api: Api, job: Job) -> None:
        server = (f"--server={api.settings.url}", f"--tenant={job.tenant}")
        patience = f"--retry-for={api.patience_seconds:.0f}"
        self._owner = os.getpid()
        try:
            # It shares our standard error, for the relay's reports.
            self._holder = subprocess.Popen(
                [find_muster(), *server, patience, "relay", job.name, job.id],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
        except OSError as error:
            raise MusterError(f"cannot run `muster` for a relay: {error}") from None
        assert self._holder.stdin
        assert self._holder.stdout
        self._input = self._holder.stdin
        atexit.register(self.release)
        try:
            with self._holder.stdout as output:
                self.address: str = output.readline().decode().strip()
            if not self.address:
                raise MusterError(f"job {job.name} got no relay: `muster` has said why above")
        except BaseException:
            # torchrun turns a signal into an exception.
            self.release()
            raise

    def expect(self, ranks: range) -> None:
        """Tells the server that these ranks run on this node."""
        self._say("".join(f"{rank}\n" for rank in ranks))

    def release(self) -> None:
        # A forked child has a copy of this object, but the hold is its parent's.
        if os.getpid() != self._owner or self._input.closed:
            return
        atexit.unregister(self.release)
        # Closing would not be enough, since a forked child keeps the pipe open.
        self._say("leave\n")
        self._input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._holder.wait(_EXIT_SECONDS)

    def _say(self, text: str) -> None:
        # If the holder was killed, the relay stays for as long as it has ranks.
        with contextlib.suppress(BrokenPipeError):
            self._input.write(text.encode())
