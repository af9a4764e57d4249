"""One rank of a Paddle gloo job that finds its store through the environment.

Prints, as JSON, its rank and its sum in the world and in each new group that it is in. Rank r
contributes the first argument plus 10**r, so a sum shows who took part. With `--fork` it is every
rank, and uses the Python package to keep rank 0 from hosting.
"""

import json
import multiprocessing
import os
import sys

import paddle
import paddle.distributed as dist

WORLD_SIZE = int(os.environ["PADDLE_TRAINERS_NUM"])


def all_reduce(number, group):
    tensor = paddle.to_tensor([number])
    dist.all_reduce(tensor, group=group)
    return int(tensor.numpy()[0])


def train():
    dist.init_parallel_env()
    rank, everyone = dist.get_rank(), list(range(WORLD_SIZE))
    # Every group uses the same keys: first one after another, then two groups at the same time.
    groups = [None, *(dist.new_group(everyone) for _ in range(3))]
    if WORLD_SIZE == 4:
        groups.append([dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2])
    sums = [all_reduce(int(sys.argv[1]) + 10**rank, group) for group in groups]
    dist.barrier()
    # One write, since the ranks may share a pipe.
    os.write(1, f"{json.dumps({'rank': rank, 'sums': sums})}\n".encode())


def forked_rank(rank):
    from muster_rendezvous.paddle import connect

    os.environ["PADDLE_TRAINER_ID"] = str(rank)
    connect()
    train()


def fork():
    # Forked, because importing Paddle takes longer than the job.
    process = multiprocessing.get_context("fork").Process
    ranks = [process(target=forked_rank, args=(rank,)) for rank in range(WORLD_SIZE)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    fork() if "--fork" in sys.argv else train()
