"""PyTorch 1.13 and 2.1 under `muster run`. `test_gloo_job.py` has them on a standing port."""

import json

import pytest

from harness.job_api import JobApi
from harness.musterd import Musterd
from harness.processes import PROGRAMS, binary, run

COMMON = {"add": 3, "swap": "new", "wait": "failed", "after": 7}


def launch(server, *arguments):
    variables = {"MUSTER_SERVER": JobApi(server).endpoint, "GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(run(binary("muster"), "run", *arguments, **variables).splitlines()[-1])


@pytest.mark.parametrize("python", ["torch-1.13", "torch-2.1"], indirect=True)
def test_a_gloo_job_needs_no_setting(python):
    with Musterd(io="uring") as server:
        sums = launch(server, "--ranks=4", python, PROGRAMS / "gloo_job.py", 0)
        assert sums == [{"world": 1111, "group": group} for group in (101, 1010, 101, 1010)]
        assert server.requests_served("set") >= 8
        assert server.requests_served("validate") == 0


@pytest.mark.parametrize("python", ["torch-2.1"], indirect=True)
def test_every_call_of_2_1_needs_no_setting(python):
    with Musterd(io="epoll") as server:
        results = launch(server, python, PROGRAMS / "old_store.py")
        assert results == COMMON | {"multi": ["y", "z"], "delete": True}
        assert server.requests_served("append") == 1


@pytest.mark.parametrize("python", ["torch-1.13"], indirect=True)
def test_a_delete_of_1_13_needs_the_setting_that_its_refusal_names(python):
    with Musterd(io="epoll") as server:
        command = (python, PROGRAMS / "old_store.py")
        assert launch(server, "--protocol=pytorch-2.0", *command) == COMMON | {"delete": True}
        assert launch(server, *command) == COMMON | {"delete": "failed"}
        assert server.requests_served("delete_key") == 1
    [refusal] = server.logged("connection refused")
    assert "protocol to pytorch-2.0" in refusal["cause"]
