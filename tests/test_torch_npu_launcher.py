"""The launcher shim, against a stand-in for torch_npu. The real one needs Ascend's libraries."""

import json
import subprocess
import sys

import pytest

from harness.processes import PATIENCE_SECONDS, environment

RENDEZVOUS = """
def ParallelStore(*arguments, **options):
    return [arguments, options]
"""

# Like the real launcher, it looks the class up late and passes `is_server` by position.
LAUNCHER = """
import json, os, sys
from . import rendezvous

def _main():
    store = rendezvous.ParallelStore(*json.loads(sys.argv[1]), multi_tenant=True)
    proxy = os.environ.setdefault("PROXY_AGENT_PID_USE_LOCAL_SOCKET_PATH", str(os.getpid()))
    print(json.dumps({"store": store, "proxy_is_ours": proxy == str(os.getpid())}))
"""


def launch(path, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "muster_rendezvous.torch_npu", json.dumps(arguments)],
        env=environment(PYTHONPATH=path, PROXY_AGENT_PID_USE_LOCAL_SOCKET_PATH="0"),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )


@pytest.fixture
def with_stand_in(python_package, tmp_path):
    package = tmp_path / "torch_npu" / "distributed"
    package.mkdir(parents=True)
    (package / "rendezvous.py").write_text(RENDEZVOUS)
    (package / "run.py").write_text(LAUNCHER)
    return f"{python_package}:{tmp_path}"


@pytest.mark.parametrize(
    ("before", "after"),
    [(["host", 1, 4], [600]), (["host", 1, 4, True, 99], [True, 600])],
    ids=["6.0", "7.0"],
)
def test_node_0_does_not_host_and_nothing_else_changes(with_stand_in, before, after):
    assert json.loads(launch(with_stand_in, *before, True, *after).stdout) == {
        "store": [[*before, False, *after], {"multi_tenant": True}],
        "proxy_is_ours": True,
    }


def test_an_unknown_signature_is_an_error(with_stand_in):
    outcome = launch(with_stand_in, "host", 1, 4, True)
    assert outcome.returncode == 1
    assert "without its launcher" in outcome.stderr


def test_a_missing_torch_npu_is_an_error(python_package):
    outcome = launch(python_package)
    assert outcome.returncode == 1
    assert "cannot import torch_npu's launcher" in outcome.stderr
