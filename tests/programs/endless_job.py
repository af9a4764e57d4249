"""A gloo job that needs its store at every step, and runs until the key `stop` is set.

Each step forms a new group, sums over it, and adds one for each rank to the key `steps`.
"""

import itertools
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD_SIZE = int(os.environ["WORLD_SIZE"])
TIMEOUT = timedelta(seconds=60)
STEP_SECONDS = 0.02


def train(rank):
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    for step in itertools.count():
        group = dist.new_group(timeout=TIMEOUT)
        counted = store.add("steps", 1)
        sums = torch.tensor([counted, store.check(["stop"])])
        dist.all_reduce(sums, group=group)
        # An ADD that was lost or applied twice would show here.
        assert sums[0] == sum(range(step * WORLD_SIZE + 1, (step + 1) * WORLD_SIZE + 1))
        dist.barrier()
        dist.destroy_process_group(group)
        if sums[1]:
            break
        time.sleep(STEP_SECONDS)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (), WORLD_SIZE, start_method="fork")
