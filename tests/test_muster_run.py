"""Unmodified PyTorch under `muster run`."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.job_api import JobApi, list_keys
from harness.musterd import Musterd
from harness.processes import DIE_WITH_PARENT, PATIENCE_SECONDS, PROGRAMS, binary, environment, run
from harness.torchrun import eventually

RANK = PROGRAMS / "reporting_rank.py"
TORCHRUN = Path(sys.executable).with_name("torchrun")


class Pool:
    """A server, and the launchers started against it."""

    def __init__(self, server):
        self.api = JobApi(server)
        self.launchers = []

    def launch(self, *arguments, **variables):
        settings = {"MUSTER_SERVER": self.api.endpoint, "GLOO_SOCKET_IFNAME": "lo", **variables}
        launcher = subprocess.Popen(
            [*DIE_WITH_PARENT, binary("muster"), "run", *map(str, arguments)],
            env=environment(**{name: str(value) for name, value in settings.items()}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.launchers.append(launcher)
        return launcher

    def why(self, name):
        return run(binary("muster"), "why", name, MUSTER_SERVER=self.api.endpoint)

    def job_of(self, reports):
        """The workers' job, checked to hold the address of each."""
        [name] = {report["job"] for report in reports}
        job = self.api.leased()[name]
        keys = list_keys(job)
        assert all(b"/cpu//0/%d" % report["rank"] in keys for report in reports), keys
        return job

    def finish(self):
        for launcher in self.launchers:
            launcher.stdin.close()
        assert {launcher.wait(PATIENCE_SECONDS) for launcher in self.launchers} == {0}
        assert not any(job["holds"] for job in self.api.leased().values())
        eventually(lambda: not self.api.leased(), "the jobs to end")


@pytest.fixture
def pool():
    with Musterd(io="epoll") as server:
        pool = Pool(server)
        yield pool
        for launcher in pool.launchers:
            with launcher:
                launcher.kill()


def read_line(launcher):
    assert select.select([launcher.stdout], [], [], PATIENCE_SECONDS)[0], "the command is silent"
    return launcher.stdout.readline()


def reports(*launchers):
    """One worker's report for each mention of a launcher."""
    return [json.loads(read_line(launcher)) for launcher in launchers]


def column(reports, field):
    return [report[field] for report in reports]


def slurm_task(rank, count):
    step = {"SLURM_JOB_ID": 77, "SLURM_STEP_ID": 1, "SLURM_RESTART_COUNT": 2}
    return step | {"SLURM_NTASKS": count, "SLURM_PROCID": rank, "SLURM_LOCALID": 0}


def test_two_jobs_with_the_same_keys_keep_their_own_sums(pool):
    launchers = {1000: [], 2000: []}
    for rank in range(2):
        for offset, job in launchers.items():
            options = (f"--job=job-{offset}", "--ranks=2", "--")
            job.append(pool.launch(*options, sys.executable, RANK, offset, RANK=rank))

    workers = {offset: reports(*job) for offset, job in launchers.items()}
    assert column(workers[1000], "sum") == [2011, 2011]
    assert column(workers[2000], "sum") == [4011, 4011]
    first, second = (pool.job_of(job) for job in workers.values())
    assert first["port"] != second["port"]
    pool.finish()


def test_slurm_tasks_clone_the_store_and_split_the_group(pool):
    command = (sys.executable, RANK, 0, "--split")
    workers = reports(*[pool.launch(*command, **slurm_task(rank, 3)) for rank in range(3)])
    assert column(workers, "rank") == [0, 1, 2]
    assert column(workers, "neighbour") == [1, 2, 0]
    assert column(workers, "split_sum") == [1, 110, 110]

    job = pool.job_of(workers)
    assert (job["name"], job["ranks"]) == ("slurm-77.1.2", 3)
    assert job["clients_seen"] > 2 * 3, "the split made connections of its own"
    assert list_keys(job).count(b"cloned/") == 3
    pool.finish()


@pytest.mark.parametrize("python", ["torch-2.3"], indirect=True)
def test_an_old_pytorch_hosts_no_store_either(pool, python):
    launchers = [pool.launch("--job=old", python, RANK, 0, RANK=n, WORLD_SIZE=2) for n in range(2)]
    workers = reports(*launchers)
    assert column(workers, "sum") == [11, 11]
    assert pool.job_of(workers)["ranks"] == 2
    pool.finish()


def test_torchrun_without_the_plugin_on_two_slurm_nodes(pool):
    workers = reports(*[pool.launch(TORCHRUN, RANK, 0, **slurm_task(n, 2)) for n in range(2)])
    assert column(workers, "sum") == [11, 11]
    job = pool.job_of(workers)
    assert (job["name"], job["ranks"]) == ("slurm-77.1.2", None)
    pool.finish()


def test_torchrun_with_the_plugin_on_two_nodes(pool, python_package):
    command = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", RANK, 0)
    variables = {"PYTHONPATH": python_package, "PET_LOCAL_ADDR": "127.0.0.1"}
    workers = reports(*[pool.launch("--job=train", *command, **variables) for _ in range(2)])
    assert column(workers, "sum") == [11, 11]
    name = pool.job_of(workers)["name"]
    assert name.startswith("train.")
    assert f"\n{name} is running" in pool.why("train")
    pool.finish()


def test_a_script_that_calls_torchrun_gets_the_plugin_too(pool, python_package, tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(f"torchrun --local-addr 127.0.0.1 {RANK} 0\n")
    path = f"{TORCHRUN.parent}:{os.environ['PATH']}"
    workers = reports(pool.launch("sh", script, PATH=path, PYTHONPATH=python_package))
    assert re.fullmatch(r"run-\w+\.\w+\.round-0", pool.job_of(workers)["name"])
    pool.finish()


def test_torchruns_workers_do_not_outlive_a_killed_launcher(pool):
    launcher = pool.launch(TORCHRUN, RANK, 0)
    pool.job_of(reports(launcher))
    launcher.send_signal(signal.SIGKILL)
    # The worker would wait on its standard input for ever, and keep this pipe open.
    assert read_line(launcher) == b""


def test_why_names_the_rank_that_never_started(pool):
    for rank in (0, 1, 3):
        pool.launch("--job=hung", "--ranks=4", sys.executable, RANK, 0, RANK=rank)

    def all_wait_for_rank_2():
        job = pool.api.leased().get("hung")
        return job and list_keys(job).count(b"/cpu//0/") == 3 and job["waiters"] == 3

    eventually(all_wait_for_rank_2, "three ranks to wait")
    assert re.search(r"^  inferred +Rank 2 is missing", pool.why("hung"), re.MULTILINE)
