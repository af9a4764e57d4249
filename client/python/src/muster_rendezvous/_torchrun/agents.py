"""The job in which a launch's agents meet."""

from __future__ import annotations

import hashlib
import secrets
import socket
from datetime import timedelta

from torch.distributed import PrefixStore
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.utils import (
    _matches_machine_hostname,
    parse_rendezvous_endpoint,
)

from .._hold import Hold, job_flags
from .._names import job_name, round_prefix
from .._store import connect_to
from .flags import REPLACES

# The c10d back end's defaults.
_READ_TIMEOUT_SECONDS = 60
_PORT = 29400
# What torchrun passes when --rdzv-id is left out.
_NO_ID = "none"


class Agents:
    """This agent's hold on the job, and the keys of its own torchrun there."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        replaces = parameters.get(REPLACES)
        self.is_static = replaces == "static"
        seconds = parameters.get_as_int("timeout" if self.is_static else "read_timeout")
        seconds = _READ_TIMEOUT_SECONDS if seconds is None else seconds
        if seconds <= 0:
            raise RendezvousError("time-outs in --rdzv-conf must be positive numbers")

        # The address at which stock PyTorch would have met.
        self.endpoint: tuple[str, int] | None = None
        flags = ["--agent", f"--nodes={parameters.min_nodes}", f"--wait={seconds}"]
        if replaces and parameters.endpoint:
            self.endpoint = host, port = parse_rendezvous_endpoint(parameters.endpoint, _PORT)
            flags += [f"--master-host={host}", f"--master-port={port}", *self._role(parameters)]
        if not replaces and parameters.run_id != _NO_ID:
            flags.append(f"--job={job_name(parameters.run_id)}")
        self.is_alone = parameters.max_nodes == 1 and self._has_no_stand_in(parameters)
        flags += ["--alone"] if self.is_alone else []

        relay, tls, relay_only = (_switch(parameters, it) for it in ("relay", "tls", "relay_only"))
        server = None if replaces else parameters.endpoint
        flags += job_flags(server, seconds, parameters.get("networks"), tls, relay_only)
        flags += [] if relay is None else ["--relay" if relay else "--no-relay"]
        self.hold = Hold(flags, {})
        try:
            self._root = connect_to(self.hold, timedelta(seconds=seconds))
        except BaseException:
            self.hold.release(1)
            raise
        self._torchrun = self._group(parameters)
        self.store = PrefixStore(self._torchrun, self._root)
        self._is_waiting = False

    def note_waiting(self, nodes: int, node: int | None) -> None:
        """Tells `muster why` that this agent needs a round of so many nodes."""
        if not self._is_waiting:
            self._is_waiting = True
            self.hold.tell(awaits={"torchrun": self._torchrun, "nodes": nodes, "node": node})

    def note_not_waiting(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self.hold.tell(awaits=None)

    def next_round_name(self) -> str:
        number = self._root.add("muster/rounds", 1) - 1
        return f"{round_prefix(self.hold.name, self.hold.facts['id'])}{number}"

    def _role(self, parameters: RendezvousParameters) -> list[str]:
        """Whether stock PyTorch would have hosted the store here."""
        assert self.endpoint
        stated = parameters.get("rank") == 0 if self.is_static else _switch(parameters, "is_host")
        if stated is None:
            return ["--may-host"] if _matches_machine_hostname(self.endpoint[0]) else []
        return ["--hosts"] if stated else []

    def _has_no_stand_in(self, parameters: RendezvousParameters) -> bool:
        """Whether no other agent can be waiting to take the one place."""
        if not parameters.get(REPLACES):
            return parameters.run_id == _NO_ID
        return self.is_static or not self.endpoint or _matches_machine_hostname(self.endpoint[0])

    def _group(self, parameters: RendezvousParameters) -> str:
        """A sweep's torchruns may share a launch. Stock tells them apart by address."""
        if self.is_alone:
            return secrets.token_hex(8)
        if not parameters.get(REPLACES):
            return "agents"
        host, port = self.endpoint or ("", 0)
        # Nodes may spell one host differently, so it counts only in a step of several groups.
        is_one_of_several = (self.hold.facts["tasks"] or 0) > parameters.max_nodes
        if is_one_of_several and host in ("localhost", "127.0.0.1", "::1"):
            host = socket.gethostname()
        identity = ascii([parameters.run_id, port, host if is_one_of_several else ""])
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _switch(parameters: RendezvousParameters, name: str) -> bool | None:
    try:
        return parameters.get_as_bool(name)
    except ValueError:
        raise RendezvousError(f"{name} in --rdzv-conf must be 1 or 0") from None
