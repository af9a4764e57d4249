"""Gives torchrun Muster's back end, whichever of its own it was asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from .._entry_point import handler_factory
from .._environment import environment
from .._hold import find_muster
from .._launcher import Launcher, is_under_prolog_alone, tell
from .._torchrun.flags import REPLACES, stated_flags
from . import in_place

# From here on, torchrun takes its workers' address from the back end.
_BACKEND_RELEASE_MIN = (2, 6)
_STOCK_PORT = 29500
_FIRST_ADDRESS = "muster/first-address"


def install() -> None:
    if is_under_prolog_alone():
        return in_place.install_for_agents()
    api: Any = sys.modules["torch.distributed.launcher.api"]
    launch_agent = api.launch_agent

    @functools.wraps(launch_agent)
    def launch(config: Any, *arguments: object, **options: object) -> object:  # noqa: ANN401
        if (launcher := Launcher.find()) is None:
            return launch_agent(config, *arguments, **options)
        config = dataclasses.replace(config, rdzv_configs=dict(config.rdzv_configs))
        with _adapt(config, launcher):
            return launch_agent(config, *arguments, **options)

    api.launch_agent = launch


def _adapt(config: Any, launcher: Launcher) -> contextlib.AbstractContextManager[None]:  # noqa: ANN401
    """Changes torchrun's settings, and gives the environment to run it in."""
    backend, flags = config.rdzv_backend, stated_flags(launcher)
    if flags and flags.lacks_port and backend == "static":
        config.rdzv_endpoint = f"{config.rdzv_endpoint.rpartition(':')[0]}:{_STOCK_PORT}"
    is_ours = backend == "static" and launcher.serves(
        *parse_rendezvous_endpoint(config.rdzv_endpoint, default_port=0)
    )
    is_chosen = is_ours and launcher.fields["has_chosen_master"]
    if flags and flags.nodes is None:
        # With no address of its own, a scheduler's task is a node. With one, it is as on stock.
        tasks = launcher.fields["tasks"] if is_ours or backend == "muster" else None
        config.min_nodes = config.max_nodes = tasks or 1

    node_rank = flags.node_rank if flags else config.rdzv_configs.get("rank")
    is_fixed = config.min_nodes == config.max_nodes
    if config.max_nodes == 1:
        node_rank = 0
    elif node_rank is None and is_ours:
        node_rank = _task_rank(launcher)
    is_static = backend == "static" and node_rank is not None and is_fixed
    # A line with its own address keeps stock's restarts. Ours also replace a lost agent.
    is_static &= not (is_ours and config.max_restarts and config.max_nodes > 1)

    launcher.note_visit()
    obstacle = _obstacle(backend)
    # Nodes that have no launcher may have no shim either, and all must do the same.
    is_elsewhere = not launcher.is_here and backend != "muster" and config.max_nodes > 1
    if not obstacle and is_elsewhere and (is_static or not is_ours):
        obstacle = "not every node has a launcher"
    if not obstacle:
        with contextlib.suppress(ValueError):
            rendezvous_handler_registry.register("muster", handler_factory())
        config.rdzv_configs["rank"] = node_rank
        if backend != "muster":
            config.rdzv_backend = "muster"
            config.rdzv_configs[REPLACES] = "static" if is_static else "c10d"
            config.rdzv_endpoint = "" if is_chosen else config.rdzv_endpoint
        return contextlib.nullcontext()
    is_one_of_several = not launcher.is_here or (launcher.fields["tasks"] or 0) > 1
    if is_ours and config.max_nodes == 1 and is_one_of_several:
        # Each would find the others' keys in the job's store.
        config.rdzv_backend, config.rdzv_endpoint = "c10d", "localhost:0"
    elif is_ours:
        # torchrun's own static rendezvous then runs on the job's store.
        if node_rank is None:
            sys.exit(f"muster: each node needs its own --node-rank, since {obstacle}")
        if not is_fixed:
            tell(f"all {config.max_nodes} nodes must come, since {obstacle}")
        config.rdzv_configs["rank"] = node_rank
        return _learning_first_address(launcher)

    launcher.tell_once(
        f"torchrun runs without Muster, since {obstacle}. To go through it, start each node with "
        "`muster run --job NAME`, and give torchrun --nnodes and --node-rank but no address"
    )
    return environment(
        MUSTER_LAUNCH=None,
        MUSTER_PROLOG=None,
        MUSTER_HAS_MET="0",
        TORCHELASTIC_USE_AGENT_STORE=None,
    )


@contextlib.contextmanager
def _learning_first_address(launcher: Launcher) -> Iterator[None]:
    """Workers are given node 0's address, which a launcher with no node rank has not heard of."""
    kind: Any = StaticTCPRendezvous
    meet = kind.next_rendezvous

    def next_rendezvous(handler: Any) -> object:  # noqa: ANN401
        outcome, masters = meet(handler), launcher.fields["masters"]
        if handler.rank == 0:
            handler._store.set(_FIRST_ADDRESS, json.dumps(masters))
        elif launcher.relay and launcher.fields["node_rank"] is None:
            masters = [*masters, *json.loads(handler._store.get(_FIRST_ADDRESS))]
            os.environ["MUSTER_LAUNCH"] = Launcher({**launcher.fields, "masters": masters}).encode()
        return outcome

    kind.next_rendezvous = next_rendezvous
    try:
        with environment(MUSTER_LAUNCH=os.environ["MUSTER_LAUNCH"]):
            yield
    finally:
        kind.next_rendezvous = meet


def _obstacle(backend: str) -> str | None:
    """Why Muster's back end cannot stand in."""
    release = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if backend not in ("static", "c10d", "muster"):
        return f"its back end is {backend}"
    if release < _BACKEND_RELEASE_MIN:
        return "this PyTorch is older than 2.6"
    return None if find_muster() else "the `muster` command is not to be found here"


def _task_rank(launcher: Launcher) -> int | None:
    """The node's place, if the launcher or the srun below it has one."""
    if launcher.fields["slurm_step"] != os.environ.get("SLURM_STEP_ID"):
        return int(os.environ["SLURM_PROCID"])
    rank: int | None = launcher.fields["node_rank"]
    return rank
