"""Five frameworks' jobs on one server at the same time, with no job told its protocol."""

import contextlib
import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import environments, xgboost_job
from harness.job_api import JobApi
from harness.musterd import PLACEMENTS, Musterd
from harness.processes import PROGRAMS, run
from harness.torchrun import eventually

TCP_ESTABLISHED = "01"

# Ranks add these to their contributions, so a sum shows which job it came from.
TORCH_OFFSETS = {"torch-1.13": 10_000, "torch-2.1": 20_000, "torch-2.16": 30_000}
PADDLE_OFFSET = 40_000

# By environment: the ranks, the framework's module, and the program with its arguments.
JOBS = {
    **{name: (4, "torch", PROGRAMS / "gloo_job.py", it) for name, it in TORCH_OFFSETS.items()},
    "paddle-3.3": (4, "paddle", PROGRAMS / "paddle_job.py", PADDLE_OFFSET, "--fork"),
    "xgboost-3.2": (3, "xgboost", xgboost_job.PROGRAM, "train", *xgboost_job.TASKS),
}


def variables(job, python_package):
    return {
        "MASTER_ADDR": job["host"],
        "MASTER_PORT": str(job["port"]),
        "WORLD_SIZE": str(job["ranks"]),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINERS_NUM": str(job["ranks"]),
        "PADDLE_CURRENT_ENDPOINT": "127.0.0.1:0",
        "PYTHONPATH": python_package,
    }


@contextlib.contextmanager
def stopped(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def connections_by_port():
    """As the kernel counts them, which includes those that have yet to be accepted."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return Counter(int(row[1][-4:], 16) for row in rows if row[3] == TCP_ESTABLISHED)


def test_five_frameworks_share_one_server_at_once(io, python_package, tmp_path):
    pythons = {name: environments.python(name) for name in JOBS}
    with Musterd(*PLACEMENTS["spread"], io=io) as server, ThreadPoolExecutor(len(JOBS)) as pool:
        jobs = {name: JobApi(server).create(name, ranks=JOBS[name][0]) for name in JOBS}

        def launch(name):
            command = (PROGRAMS / "in_step.py", tmp_path, len(JOBS), *JOBS[name][1:])
            return run(pythons[name], *command, **variables(jobs[name], python_package))

        def all_have_connected():
            early = {name: it.exception() for name, it in launches.items() if it.done()}
            assert not early, f"ended without the server: {early}"
            connections = connections_by_port()
            return all(connections[job["port"]] >= job["ranks"] for job in jobs.values())

        # No job can get anywhere until every job has begun.
        with stopped(server):
            launches = {name: pool.submit(launch, name) for name in JOBS}
            eventually(all_have_connected, "every job's ranks to connect")
        outputs = {name: it.result() for name, it in launches.items()}
    assert server.logged("connection refused") == []

    for name, offset in TORCH_OFFSETS.items():
        sums = [{"world": 4 * offset + 1111, "group": 2 * offset + it} for it in (101, 1010)]
        assert json.loads(outputs[name].splitlines()[-1]) == sums * 2, name

    sums = [[4 * PADDLE_OFFSET + 1111] * 4 + [2 * PADDLE_OFFSET + it] for it in (101, 1010)]
    lines = sorted(it for it in outputs["paddle-3.3"].splitlines() if it.startswith('{"rank"'))
    assert [json.loads(line)["sums"] for line in lines] == sums * 2

    stock = xgboost_job.trained_with_stock_tracker(pythons["xgboost-3.2"], "task")
    assert xgboost_job.trained(outputs["xgboost-3.2"]) == stock
