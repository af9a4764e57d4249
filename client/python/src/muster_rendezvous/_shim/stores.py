"""Sends the launch's own address to this node's relay. Any other address behaves as on stock."""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._environment import environment
from .._generations import Group
from .._launcher import Launcher, is_under_prolog_alone, tell
from .._writes import confirm_writes
from . import in_place
from .redirect import Address, redirect

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
# Set once a process has met through Muster, so that its children's side groups draw no notice.
_HAS_MET = "MUSTER_HAS_MET"


def install() -> None:
    if is_under_prolog_alone():
        return in_place.install_for_ranks()
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    rendezvous._create_c10d_store = _Inits(rendezvous._create_c10d_store).create_store
    if Launcher.find():
        redirect(_route)
        confirm_writes()


def _route(given: dict[str, Any]) -> Address | None:
    """Every store at the launch's address is a client of the relay, even a would-be server."""
    launcher = Launcher.find()
    if not (launcher and launcher.serves(given["host_name"], given["port"])):
        return None
    if launcher.fields["is_relayed"]:
        for option in [name for name in given if name.startswith("tls_")]:
            del given[option]
    return launcher.relay or launcher.master


class _Inits:
    """The stores that `init_process_group` makes in this process."""

    def __init__(self, create: Callable[..., dist.Store]) -> None:
        self._create = create
        self._prefix = ""
        self._last: weakref.ref[dist.Store] | None = None

    def create_store(
        self,
        hostname: str,
        port: int,
        rank: int,
        world_size: int | None,
        timeout: timedelta,
        *arguments: object,
        **options: object,
    ) -> dist.Store:
        create = functools.partial(
            self._create, hostname, port, rank, world_size, timeout, *arguments, **options
        )
        launcher = Launcher.find()
        if not (launcher and launcher.serves(hostname, port)):
            _tell_of_stock(launcher, f"{hostname}:{port}", rank)
            if not (launcher and launcher.has_set(_AGENT_STORE)):
                return create()
            with environment(**{_AGENT_STORE: None}):
                return create()

        os.environ[_HAS_MET] = "1"
        # It stays open until the store is made, or the job would seem to be between two launches.
        counter = dist.TCPStore(hostname, port, is_master=False, timeout=timeout)
        if (size := world_size or 0) > 0 and not (self._last and _is_store_in_use()):
            group = Group(counter, f"muster/inits/{size}", size, _has_every_rank(launcher))
            self._prefix = self._next_prefix(group, rank)
        store = dist.PrefixStore(self._prefix, create()) if self._prefix else create()
        self._last = weakref.ref(store)
        return store

    def _next_prefix(self, group: Group, rank: int) -> str:
        def clear() -> None:
            # On stock, keys outlive an init if an agent hosts them, or rank 0 keeps its old store.
            is_kept = "TORCHELASTIC_RUN_ID" in os.environ or (self._last and self._last())
            if not is_kept:
                group.store.add("muster/clear", 0)

        number = group.begin(self._last is None, clear) if rank == 0 else group.enter(rank)
        # The very first has none, so that ranks without the shim can take part.
        return "" if number == 1 and group.is_first() else f"init-{group.size}-{number}"


def _has_every_rank(launcher: Launcher) -> bool:
    """Whether this is one of a script's own ranks, as from `mp.spawn`, and no node has others."""
    host, fields = (launcher.master or [""])[0], launcher.fields
    is_private = fields["has_chosen_master"] or host in ("localhost", "127.0.0.1", "::1")
    return is_private and not fields["is_shared"] and bool(multiprocessing.parent_process())


def _is_store_in_use() -> bool:
    """Stock then shares one server between the stores."""
    rpc = sys.modules.get("torch.distributed.rpc.api")
    return bool(dist.is_initialized() or (rpc and rpc._is_current_rpc_agent_set()))


def _tell_of_stock(launcher: Launcher | None, address: str, rank: int) -> None:
    if _HAS_MET in os.environ or dist.is_initialized():
        return
    os.environ[_HAS_MET] = "0"
    text = (
        f"the ranks meet at {address}, which is not the launch's address, so they run without "
        "Muster. To go through it, start each node with `muster run` and meet at MASTER_ADDR and "
        "MASTER_PORT as the command is given them"
    )
    if launcher and launcher.is_here:
        launcher.tell_once(text)
    elif rank == 0:
        tell(text)
