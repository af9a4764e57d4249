"""Scripts that know nothing of Muster. The first argument names one, and the second its report."""

import json
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=int(os.environ.get("TIMEOUT_SECONDS", "200")))


def init(**options):
    dist.init_process_group("gloo", timeout=TIMEOUT, **options)


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.1)


def report(name):
    """Each rank counts itself in the store, so a count above the world's size shows shared keys."""
    store = dist.distributed_c10d._get_default_store()
    store.add("visits", 1)
    group = [None] * dist.get_world_size()
    dist.all_gather_object(group, [os.environ["SLURM_JOB_ID"], name, socket.gethostname()])
    path = Path(f"report-{os.environ['SLURM_JOB_ID']}-{name}-{dist.get_rank()}.json")
    path.write_text(json.dumps({"group": group, "visits": store.add("visits", 0)}))
    dist.barrier()


def plain(name):
    init()
    report(name)
    dist.destroy_process_group()


def read_slurm():
    nodes = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
    os.environ.update(
        MASTER_ADDR=subprocess.check_output(nodes, text=True).split()[0],
        MASTER_PORT=str(30000 + int(os.environ["SLURM_JOB_ID"])),
        RANK=os.environ["SLURM_PROCID"],
        WORLD_SIZE=os.environ["SLURM_NTASKS"],
    )


def reads_slurm(name):
    read_slurm()
    plain(name)


def twice(name):
    """The last rank is still in the first group when rank 0 begins the second."""
    read_slurm()
    init()
    report(f"{name}-first")
    if dist.get_rank() != 0:
        await_file("destroyed")
    dist.destroy_process_group()
    Path("destroyed").touch()
    plain(name)


def early_for_the_second(name):
    """The other way about, in which stock would read the first group's keys."""
    read_slurm()
    init()
    report(f"{name}-first")
    time.sleep(3 if dist.get_rank() == 0 else 0)
    dist.destroy_process_group()
    plain(name)


def lazy(name):
    """Its back end, like NCCL, waits for nobody in the init. So rank 0 could be gone at once."""
    dist.Backend.register_backend(
        "lazy", lambda store, rank, size, timeout: dist.ProcessGroup(rank, size), devices=["cpu"]
    )
    read_slurm()
    dist.init_process_group("lazy", timeout=TIMEOUT)
    Path(f"{name}-{dist.get_rank()}").touch()


def own_stores(name):
    """A client of the launch's address, a store that shares its server, and one beside it."""
    read_slurm()
    init()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    rank, size = dist.get_rank(), dist.get_world_size()
    client = dist.TCPStore(host, port, is_master=False, timeout=TIMEOUT)
    shared = dist.TCPStore(host, port, size, rank == 0, TIMEOUT, multi_tenant=True)
    beside = dist.TCPStore(host, port + 100, size, rank == 0, TIMEOUT)
    for writer, reader in [(client, shared), (beside, beside)]:
        writer.set(f"from-{rank}", str(rank))
        assert [int(reader.get(f"from-{it}")) for it in range(size)] == list(range(size))
    report(name)


def checkpoints(name):
    """The process that saves makes a group of its own."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    read_slurm()
    init()
    options = {"checkpoint_id": "saved", "async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    dcp.async_save({"weights": torch.ones(1)}, **options).result()
    report(name)


def trains(name):
    init()
    report(name)
    await_file("go")
    dist.barrier()
    dist.destroy_process_group()


def restarts(name):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    plain(name)


def spawned(rank, name):
    init(init_method="tcp://localhost:12355", rank=rank, world_size=2)
    report(name)


def spawns(name):
    torch.multiprocessing.spawn(spawned, (name,), nprocs=2)


def forks(name):
    torch.multiprocessing.start_processes(spawned, (name,), nprocs=2, start_method="fork")


def with_lightning(name):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            return self.model(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    shape = {"accelerator": "cpu", "strategy": "ddp", "num_nodes": 2, "devices": 1}
    lightning.Trainer(**shape, max_epochs=1, barebones=True).fit(Module(), torch.ones(2, 4, 2))
    report(name)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else "main")
