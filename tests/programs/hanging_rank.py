"""A rank that hangs in the way that its argument names. It moves on when the test says a word."""

from __future__ import annotations

import importlib
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

RANK = int(os.environ["RANK"])


def reach(step: str) -> None:
    """Says that it has got this far, and waits to be let on. It needs no PyTorch."""
    Path(f"{step}.{RANK}").touch()
    while not Path(step).exists():
        time.sleep(0.05)


def one_hang_after_another() -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if RANK == 3:
        reach("collective")
    Path(f"entered.{RANK}").touch()
    dist.barrier()

    if RANK == 3:
        reach("subgroup")
    dist.new_group([2, 3])
    dist.barrier()

    # As an earlier attempt leaves a barrier's counter.
    c10d = dist.distributed_c10d
    store = c10d._get_default_store()
    store.add("store_based_barrier_key:stale", 1)
    reach("barrier")
    c10d._store_based_barrier(RANK, store, "stale", 4, timedelta(minutes=5))


def one_id() -> None:
    if RANK == 2:
        reach("crash")
        importlib.import_module("a_module_that_this_node_lacks")
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    reach("ask")
    store.get("default_pg/0//cuda//0")


def init() -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")


def wrong_size() -> None:
    os.environ["WORLD_SIZE"] = "3"
    init()


def lone_new_group() -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if RANK == 1:
        reach("group")
    dist.new_group([0])
    reach("finish")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
