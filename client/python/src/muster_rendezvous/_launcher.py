"""What the launcher above this process has said about the launch, in MUSTER_LAUNCH."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
import os
import socket
import sys
from typing import Any

from ._environment import variable

# From Slurm's prolog: the path of its `muster`. Once it is emptied, all is left to stock PyTorch.
PROLOG = "MUSTER_PROLOG"

# A store client's VALIDATE and PING. They count as a visit, and touch no key.
_VISIT = bytes.fromhex("00cef7853c0d00000000")
_VISIT_SECONDS = 5

_told: list[socket.socket] = []


@dataclasses.dataclass(frozen=True)
class Launcher:
    fields: dict[str, Any]

    @classmethod
    def find(cls) -> Launcher | None:
        """A scheduler's job that a rank has submitted inherits the variable, but no launcher."""
        text = variable("MUSTER_LAUNCH")
        fields = text and json.loads(base64.urlsafe_b64decode(text + "=="))
        return cls(fields) if fields and fields["slurm_job"] == variable("SLURM_JOB_ID") else None

    def encode(self) -> str:
        return base64.urlsafe_b64encode(json.dumps(self.fields).encode()).decode().rstrip("=")

    @property
    def is_here(self) -> bool:
        """Whether this process is on the launcher's node, as its user, and not a task of srun's."""
        try:
            node = [os.uname().nodename, os.readlink("/proc/self/ns/net"), os.geteuid()]
        except OSError:
            return False
        is_same_step = self.fields["slurm_step"] == variable("SLURM_STEP_ID")
        return self.fields["node"] == node and is_same_step and not self.fields["fans_out"]

    @property
    def master(self) -> tuple[str, int] | None:
        return next(((it["host"], it["port"]) for it in self.fields["masters"]), None)

    @property
    def relay(self) -> tuple[str, int] | None:
        """This node's, if ranks are to use it."""
        port = self.fields["relay_port"]
        return ("127.0.0.1", port) if port and self.is_here else None

    def has_set(self, name: str) -> bool:
        """Whether the variable is the launcher's, and not the user's."""
        value = self.fields["exported"].get(name)
        return value is not None and value == os.environ.get(name)

    def serves(self, host: str, port: int) -> bool:
        """Whether that is the launch's own address, however the host is spelled."""
        masters = self.fields["masters"]
        return any(port == it["port"] and _is_same_host(host, it["host"]) for it in masters)

    def note_visit(self) -> None:
        """Keeps the launcher from wondering why nobody has reached its job."""
        if address := self.relay:
            with contextlib.suppress(OSError), socket.create_connection(address) as relay:
                relay.settimeout(_VISIT_SECONDS)
                relay.sendall(_VISIT)
                # The relay cannot tell whose a connection is once it has closed.
                relay.recv(4)

    def tell_once(self, text: str) -> None:
        """Of a launcher's processes, the one that gets the socket's name speaks."""
        self.note_visit()
        marker = socket.socket(socket.AF_UNIX)
        _told.append(marker)
        with contextlib.suppress(OSError):
            marker.bind(f"\0muster-told/{self.fields['launcher']}")
            tell(text)


def is_under_prolog_alone() -> bool:
    return PROLOG in os.environ and not Launcher.find()


def tell(text: str) -> None:
    sys.stderr.write(f"muster: {text}\n")


def is_this_host(host: str) -> bool:
    for family, address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            return True
    return False


def _is_same_host(one: str, other: str) -> bool:
    if one == other or _resolve(one) & _resolve(other):
        return True
    return is_this_host(one) and is_this_host(other)


def _resolve(host: str) -> set[tuple[int, str]]:
    try:
        return {(it[0], str(it[4][0])) for it in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, ValueError):
        return set()
