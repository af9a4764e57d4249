"""A hold on a job, kept by a `muster hold` process of our own. It alone talks to the server."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import subprocess
import weakref
from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

from ._environment import variable
from ._errors import MusterError, NoJobError, UnreachableError
from ._launcher import PROLOG, Launcher

# Long enough to sit out a storm of launchers, or a server that is still starting.
_PATIENCE_SECONDS = 60
# Longer than `muster` itself waits for the relay to flush.
_EXIT_SECONDS = 15
_UNREACHABLE = 7

_holds: weakref.WeakSet[Hold] = weakref.WeakSet()


def find_muster() -> str | None:
    """The launcher's own or the prolog's, or else this wheel's, or else the one on PATH."""
    launcher = Launcher.find()
    command = launcher.fields["command"] if launcher else variable(PROLOG)
    if command and (found := shutil.which(command)):
        return str(found)
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("muster-rendezvous") or ():
            if file.name == "muster" and (found := shutil.which(str(file.locate()))):
                return str(found)
    return shutil.which("muster")


def job_flags(
    server: str | None,
    seconds: float,
    networks: str | Iterable[object] | None,
    tls: bool | None,
    relay_only: bool | None,
) -> list[str]:
    """`None` leaves a setting to the job that exists, or else to the default."""
    flags = [f"--retry-for={min(seconds, _PATIENCE_SECONDS) * 1000:.0f}ms"]
    if server:
        flags.append(f"--server={_with_scheme(server)}")
    if networks is not None:
        # --rdzv-conf takes the commas.
        listed = networks.replace("+", " ").split() if isinstance(networks, str) else [*networks]
        if not listed:
            raise MusterError("networks names no network: name one, or leave it out")
        flags += [f"--network={network}" for network in listed]
    if tls is not None:
        flags.append("--tls" if tls else "--no-tls")
    if relay_only is not None:
        flags.append("--relay-only" if relay_only else "--no-relay-only")
    return flags


def _with_scheme(server: str) -> str:
    """An address with no scheme must not send in the clear a token that is meant for TLS."""
    configured = (variable("MUSTER_SERVER") or "").strip().lower()
    if configured == f"http://{server}".lower():
        return configured
    return f"https://{server}" if "https://" in configured and "://" not in server else server


class Hold:
    """Creates or joins a job, and holds it until `release` or the end of the process."""

    def __init__(self, flags: Iterable[str], changes: Mapping[str, str | None]) -> None:
        """`changes` are to the holder's environment."""
        if (muster := find_muster()) is None:
            raise MusterError("the `muster` command is missing: install muster-rendezvous again")
        variables = {name: text for name, text in {**os.environ, **changes}.items() if text}
        # It shares our standard error, for the relay's reports.
        pipe = subprocess.PIPE
        command = [muster, "hold", *flags]
        self._holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, env=variables)
        assert self._holder.stdin
        assert self._holder.stdout
        self._input, self._output = self._holder.stdin, self._holder.stdout
        _holds.add(self)
        # torchrun does not shut its handler down after a signal.
        atexit.register(self.release)
        try:
            self.facts: dict[str, Any] = self._answer()
            if self.facts is None:
                raise NoJobError
        except BaseException:
            self.release()
            raise
        self.name: str = self.facts["name"]
        # What a launcher would put in its command's environment.
        self.exports: dict[str, str | None] = self.facts.get("exports", {})

    def tell(self, **request: object) -> None:
        # If the holder was killed, the relay stays for as long as it has ranks.
        with contextlib.suppress(BrokenPipeError):
            self._input.write(f"{json.dumps(request)}\n".encode())

    def ask(self, **request: object) -> Any:  # noqa: ANN401
        self.tell(**request)
        return self._answer()

    def release(self, status: int | None = None) -> None:
        """Without an exit status, the server takes this process for killed."""
        atexit.unregister(self.release)
        if self._input.closed:
            return
        self.tell(leave=status)
        self._close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._holder.wait(_EXIT_SECONDS)

    def _answer(self) -> Any:  # noqa: ANN401
        if not (line := self._output.readline()):
            raise MusterError("`muster hold` has ended, and may have said why above")
        answer = json.loads(line)
        if "Err" in answer:
            cause, status = answer["Err"]
            raise (UnreachableError if status == _UNREACHABLE else MusterError)(cause)
        return answer["Ok"]

    def _close(self) -> None:
        self._input.close()
        self._output.close()


def _disown() -> None:
    """The holds are the parent's, and must end with it."""
    for hold in _holds:
        hold._close()


os.register_at_fork(after_in_child=_disown)
