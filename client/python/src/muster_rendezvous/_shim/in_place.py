"""Under Slurm's prolog: has a job stand in for the store in which a program's ranks meet.

Some of the program's processes may not have this code, so only the store's server changes. Ranks
and torchrun's agents send what they would on stock, and the port is open for as long as stock's
would be. `muster hold --in-place` decides whether there is a job.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import dataclasses
import functools
import multiprocessing.util
import os
import shutil
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._environment import variable
from .._errors import MusterError, NoJobError
from .._hold import Hold
from .._launcher import PROLOG, Launcher, tell
from .._writes import confirm_writes
from .redirect import Address, redirect

# VALIDATE, and an ADD of 0 to the key in which clients count themselves. Python cannot name it.
_VALIDATE = bytes.fromhex("00cef7853c")
_COUNT_CLIENTS = struct.pack("<BQ5sq", 4, 5, b"init/", 0)
_COUNT_SECONDS = 5
_COUNT_PAUSE_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class _Member:
    """Who is making a store."""

    # `None` for torchrun's agent.
    rank: int | None = None
    size: int | None = None
    # How long stock would wait for the others.
    timeout: timedelta = timedelta(minutes=5)
    # For an agent with a place among a fixed number: that number, and its place.
    node: tuple[int, int] | None = None


class _StandIn:
    """This process's hold on the job that stands in for a store."""

    def __init__(self, member: _Member, host: str, port: int, hosts: bool) -> None:
        self.member, self.hosts, self._command = member, hosts, os.environ[PROLOG]
        # A container may see the user's home, where the shim is, and nothing else of the host's.
        if not shutil.which(self._command):
            raise NoJobError(f"{self._command} is not to be found here")
        seconds = member.timeout.total_seconds()
        self._deadline = time.monotonic() + seconds
        flags = ["--in-place", f"--master-host={host}", f"--master-port={port}"]
        flags += ["--hosts"] if hosts else [f"--wait={seconds * 1000:.0f}ms"]
        if member.rank is not None:
            flags += [f"--rank={member.rank}", f"--ranks={member.size}"]
        try:
            self.hold = Hold(flags, {})
        except NoJobError:
            if time.monotonic() < self._deadline:
                raise
            # Stock would now wait as long again.
            error = getattr(dist, "DistNetworkError", TimeoutError)
            raise error(f"timed out after {seconds:g} s waiting for {host}:{port}") from None
        self.address: Address = tuple(self.hold.facts["address"])
        self.port: int = self.hold.facts["port"]
        # The groups that a rank's children make, as to save a checkpoint, are not the launch.
        if member.rank is not None:
            os.environ[PROLOG] = ""
        if member.node:
            nodes, node = member.node
            self.hold.tell(awaits={"torchrun": "static", "nodes": nodes, "node": node})

    def leave(self, status: int) -> None:
        if self.member.rank is not None:
            os.environ[PROLOG] = self._command
        try:
            if self.hosts and self.member.size and status == 0:
                self._await_ranks(self.member.size)
        finally:
            self.hold.release(status)

    def _await_ranks(self, size: int) -> None:
        """Stock does this in its init, but `muster why` would then not see what ranks wait for."""
        dial = functools.partial(socket.create_connection, self.address, _COUNT_SECONDS)
        with contextlib.suppress(OSError, struct.error), dial() as relay:
            relay.sendall(_VALIDATE)
            while time.monotonic() < self._deadline:
                relay.sendall(_COUNT_CLIENTS)
                if struct.unpack("<q", relay.recv(8))[0] >= size:
                    return
                time.sleep(_COUNT_PAUSE_SECONDS)


_member: contextvars.ContextVar[_Member | None] = contextvars.ContextVar("member", default=None)
_is_for_default_group = contextvars.ContextVar("is_for_default_group", default=False)
_stand_ins: list[_StandIn] = []
os.register_at_fork(after_in_child=_stand_ins.clear)


def install_for_ranks() -> None:
    """Only `init_process_group`'s store, since for no other do we learn when it ends."""
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    meet, update, create = c10d.rendezvous, c10d._update_default_pg, rendezvous._create_c10d_store

    def meet_for_default_group(*arguments: object, **options: object) -> Iterator[object]:
        # An init that failed is being tried again.
        _leave_as_rank(1)
        meetings = meet(*arguments, **options)
        with _setting(_is_for_default_group, True):
            first = next(meetings)
        yield first
        yield from meetings

    def create_store(
        hostname: str,
        port: int,
        rank: int,
        world_size: int | None,
        timeout: timedelta,
        *arguments: object,
        **options: object,
    ) -> object:
        has_peers = _is_for_default_group.get() and (world_size or 0) > 1
        with _setting(_member, _Member(rank, world_size, timeout) if has_peers else None):
            return create(hostname, port, rank, world_size, timeout, *arguments, **options)

    def update_default_group(group: object) -> None:
        update(group)
        if group is None:
            _leave_as_rank(0)

    redirect(_route)
    c10d.rendezvous, c10d._update_default_pg = meet_for_default_group, update_default_group
    rendezvous._create_c10d_store = create_store


def install_for_agents() -> None:
    """Only the store that agents share with their workers.

    The one for c10d's heartbeats stays stock: an agent kills its workers if that store is away.
    """
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    def as_static_agent(it: Any) -> contextlib.AbstractContextManager[None]:  # noqa: ANN401
        node = (it.world_size, it.rank) if 0 <= it.rank < it.world_size else None
        return _setting(_member, _Member(timeout=it.timeout, node=node))

    @contextlib.contextmanager
    def making_a_round(_: object) -> Iterator[None]:
        yield
        for stand_in in _stand_ins:
            stand_in.hold.tell(awaits=None)

    @contextlib.contextmanager
    def launching(_: object) -> Iterator[None]:
        before, status = len(_stand_ins), 1
        try:
            yield
            status = 0
        finally:
            while len(_stand_ins) > before:
                _stand_ins.pop().leave(status)

    _wrap(sys.modules["torch.distributed.launcher.api"], "launch_agent", launching)
    _wrap(SimpleElasticAgent, "_rendezvous", making_a_round)
    _wrap(StaticTCPRendezvous, "next_rendezvous", as_static_agent)
    # In releases without it, the first worker hosts the store.
    if hasattr(DynamicRendezvousHandler, name := "_create_tcp_store_server"):
        _wrap(DynamicRendezvousHandler, name, lambda _: _setting(_member, _Member()))


def _route(given: dict[str, Any]) -> Address | None:
    host, port, hosts = given["host_name"], given["port"], bool(given.get("is_master"))
    if hosts and given.get("multi_tenant"):
        # Stock would share its server.
        for stand_in in _stand_ins:
            if stand_in.hosts and stand_in.port == port:
                return stand_in.address
    member = _member.get()
    # A time-out of 0 means none to PyTorch.
    if not (member and member.timeout > timedelta(0) and _is_wanted()) or (
        hosts and _is_taken(port)
    ):
        return None
    try:
        stand_in = _StandIn(member, host, port, hosts)
    except (MusterError, OSError) as error:
        if isinstance(error, TimeoutError):
            raise
        # So neither this process nor its children wait for the server again, or speak again.
        os.environ[PROLOG] = ""
        _tell_of_failure(error, host, hosts)
        return None
    _stand_ins.append(stand_in)
    _leave_at_exit()
    confirm_writes()
    given["port"] = stand_in.port
    return stand_in.address


def _is_wanted() -> bool:
    # A relay's port has no TLS for the ranks that dial it.
    has_tls = any(name.startswith("TORCH_TCPSTORE_TLS_") for name in os.environ)
    has_opted_out = variable("MUSTER_AUTO") == "0"
    return bool(variable(PROLOG)) and not (has_opted_out or has_tls or Launcher.find())


def _is_taken(port: int) -> bool:
    """Stock then fails or shares the port, and may as well do so in its own words."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return True
    return False


def _tell_of_failure(error: Exception, host: str, hosts: bool) -> None:
    is_first_here = (variable("LOCAL_RANK") or variable("SLURM_LOCALID") or "0") == "0"
    if hosts:
        tell(f"this job runs without Muster: {error}")
    elif is_first_here and not isinstance(error, NoJobError):
        tell(f"the ranks on {socket.gethostname()} reach Muster through {host}: {error}")


def _leave_as_rank(status: int) -> None:
    for stand_in in [it for it in _stand_ins if it.member.rank is not None]:
        _stand_ins.remove(stand_in)
        stand_in.leave(status)


def _leave_at_exit() -> None:
    def leave() -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        _leave_as_rank(int(bool(error.code if isinstance(error, SystemExit) else error)))

    # Ahead of the hold's own, which would report a killed process.
    atexit.register(leave)
    # A child that multiprocessing has forked skips atexit.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, leave, exitpriority=0)


@contextlib.contextmanager
def _setting(context: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = context.set(value)
    try:
        yield
    finally:
        context.reset(token)


def _wrap(
    owner: object, name: str, around: Callable[[Any], contextlib.AbstractContextManager[None]]
) -> None:
    """Runs the function inside what `around` makes of its first argument."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*arguments: object, **options: object) -> object:
        with around(next(iter(arguments), None)):
            return function(*arguments, **options)

    setattr(owner, name, wrapped)
