"""Churns jobs through one musterd, and fails unless its memory and descriptors stay flat."""

import argparse
import contextlib
import itertools
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from harness.churn import run_job
from harness.musterd import DRIVERS, PLACEMENTS, Musterd
from harness.processes import PATIENCE_SECONDS
from harness.pytorch_wire import Connection, Op, request

FLAGS = [*PLACEMENTS["spread"], "--job-idle", "1s", "--port-rest", "2s", "--history-max", "256"]
# That server remembers 256 ended jobs, so it is meant to grow until then.
WARM_UP_JOBS = 512
JOBS_PER_SAMPLE = 70
SAMPLES_MIN = 9
# The heap's noise. Over 13,000 jobs it would hide a leak of 60 bytes each.
GROWTH_BYTES_MAX = 256 << 10
AT_REST = {
    "muster_jobs": 1,
    "muster_connections": 0,
    "muster_waiters": 0,
    "muster_keys": 0,
    "muster_memory_bytes": 0,
}


class Sample(NamedTuple):
    jobs: int
    memory_bytes: int
    descriptors: int


def sample_at_rest(server, jobs):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not AT_REST.items() <= (metrics := server.metrics()).items():
        assert time.monotonic() < deadline, {series: metrics[series] for series in AT_REST}
        time.sleep(1)
    descriptors = len(os.listdir(f"/proc/{server.process.pid}/fd"))
    return Sample(jobs, server.size_bytes("RssAnon", "RssShmem", "VmSwap"), descriptors)


def faults(samples):
    """Compares the least of the middle third with that of the last. Only a leak raises the floor.

    The heap takes a few thousand jobs to reach its high-water mark, so the first third is left out.
    """
    warm = [sample for sample in samples if sample.jobs >= WARM_UP_JOBS]
    if len(warm) < SAMPLES_MIN:
        return [f"{len(warm)} samples after the warm-up are too few to judge; run for longer"]
    third = len(warm) // 3
    early, late = (
        Sample(*map(min, zip(*part, strict=True))) for part in (warm[third:-third], warm[-third:])
    )
    print(f"middle: {early}\nlast:   {late}")
    found = []
    if late.memory_bytes > early.memory_bytes + GROWTH_BYTES_MAX:
        found.append(f"memory grew by {late.memory_bytes - early.memory_bytes} bytes")
    if late.descriptors > early.descriptors:
        found.append(f"descriptors grew by {late.descriptors - early.descriptors}")
    return found


def cpu_seconds(server):
    """Ours and the server's."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return time.process_time() + (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fill_buffer_rings(server):
    """io_uring's buffers become resident page by page, which would otherwise look like a leak."""
    flood = request(Op.SET, b"k", bytes(32 << 10)).encode() * 1024
    with contextlib.ExitStack() as closing:
        for _reactor in range(2):
            rank = closing.enter_context(contextlib.closing(Connection(server.connect())))
            rank.socket.sendall(flood)
            rank.call(request(Op.DELETE_KEY, b"k"))


def soak(server, seconds, cores):
    fill_buffer_rings(server)
    start, samples = time.monotonic(), []
    for jobs in itertools.count(1):
        run_job(server, jobs)
        time.sleep(max(0, start + cpu_seconds(server) / cores - time.monotonic()))
        if jobs % JOBS_PER_SAMPLE == 0:
            samples.append(sample_at_rest(server, jobs))
            print(f"{time.monotonic() - start:6.0f} s  {samples[-1]}", flush=True)
            server.log.clear()
        if time.monotonic() > start + seconds:
            return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("musterd", type=Path, help="the binary")
    parser.add_argument("--io", choices=DRIVERS, default=DRIVERS[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--cores", type=float, default=0.1, help="for both sides together")
    parser.add_argument("--log", default=os.devnull, help="where the server's log goes")
    arguments = parser.parse_args()
    with (
        open(arguments.log, "w") as log,
        contextlib.redirect_stderr(log),
        Musterd(*FLAGS, io=arguments.io, program=arguments.musterd.resolve()) as server,
    ):
        found = faults(soak(server, arguments.minutes * 60, arguments.cores))
    print("\n".join(found) or "flat")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
