"""Unmodified PyTorch jobs that meet through musterd."""

import contextlib
import json

import pytest

from harness.musterd import Musterd
from harness.processes import PROGRAMS, run
from harness.pytorch_wire import Connection, Op, encode_field, request

WORLD_SIZE = 4


def run_job(python, address, offset):
    output = run(
        python,
        PROGRAMS / "gloo_job.py",
        offset,
        MASTER_ADDR=address.host,
        MASTER_PORT=str(address.port),
        WORLD_SIZE=str(WORLD_SIZE),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    "python", ["torch-1.13", "torch-2.1", "torch-2.3", "torch-2.16"], indirect=True
)
def test_a_job_runs_twice_in_a_row_on_one_port(python, io):
    with Musterd(io=io) as server:
        for launch in (1, 2):
            offset = launch * 10_000
            evens = {"world": 4 * offset + 1111, "group": 2 * offset + 101}
            odds = {"world": 4 * offset + 1111, "group": 2 * offset + 1010}
            assert run_job(python, server.address, offset) == [evens, odds, evens, odds]

            # Each rank publishes its address for two groups. Only /metrics may look between
            # launches: a store request would call off the reset.
            assert server.requests_served("set") >= launch * WORLD_SIZE * 2
            assert server.metrics()["muster_keys"] > WORLD_SIZE * 2

        # A launch can pass on stale keys by luck, but it would have counted on from four.
        with contextlib.closing(Connection(server.connect())) as connection:
            assert connection.call(request(Op.GET, b"init/")) == encode_field(b"4")
