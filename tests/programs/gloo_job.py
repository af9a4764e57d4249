"""A gloo job of WORLD_SIZE processes that finds its store through the environment.

Prints, as JSON, each rank's sum over the world and over the ranks of its own parity. Rank r
contributes the first argument plus 10**r, so a sum shows who took part.
"""

import json
import multiprocessing
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD_SIZE = int(os.environ["WORLD_SIZE"])
TIMEOUT = timedelta(seconds=60)


def all_reduce(number, group=None):
    tensor = torch.tensor([number])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def train(rank, results):
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    groups = [dist.new_group(list(range(parity, WORLD_SIZE, 2)), TIMEOUT) for parity in (0, 1)]
    number = int(sys.argv[1]) + 10**rank
    results.put(
        (rank, {"world": all_reduce(number), "group": all_reduce(number, groups[rank % 2])})
    )
    dist.barrier()
    dist.destroy_process_group()


def main():
    # Forked, because importing PyTorch takes longer than the job.
    results = multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(train, (results,), WORLD_SIZE, start_method="fork")
    sums = dict(results.get() for _ in range(WORLD_SIZE))
    print(json.dumps([sums[rank] for rank in range(WORLD_SIZE)]))


if __name__ == "__main__":
    main()
