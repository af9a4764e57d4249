"""The smallest distributed PyTorch program: the ranks meet, add up their ranks and print the sum.

It knows nothing of Muster, and needs no GPU. Start it with any launcher, for example:

    muster run -- torchrun --nproc-per-node 2 train.py
"""

import socket
import sys

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    total = torch.tensor(rank)
    dist.all_reduce(total)

    # One write for the whole line, since `print` lets the ranks of a node mix their lines.
    sys.stdout.write(f"rank {rank} of {world_size} on {socket.gethostname()}: sum {total.item()}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
