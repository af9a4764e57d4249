"""One rank of a Paddle gloo job that finds its store through the environment.

Prints, as JSON, its rank and its sum in the world and in each new group that it is in. Rank r
contributes the first argument plus 10**r, so a sum shows who took part.
"""

import json
import os
import sys

import paddle
import paddle.distributed as dist


def all_reduce(number, group=None):
    tensor = paddle.to_tensor([number])
    dist.all_reduce(tensor, group=group)
    return int(tensor.numpy()[0])


def train(offset):
    dist.init_parallel_env()
    rank, everyone = dist.get_rank(), list(range(dist.get_world_size()))
    # Back to back, so that each group overwrites the keys of the one before at once.
    groups = [None, *(dist.new_group(everyone) for _ in range(3))]
    sums = [all_reduce(offset + 10**rank, group) for group in groups]
    dist.barrier()
    # One write, so that ranks that share an output do not mix their lines.
    os.write(1, f"{json.dumps({'rank': rank, 'sums': sums})}\n".encode())


if __name__ == "__main__":
    train(int(sys.argv[1]))
