"""Unmodified PyTorch and torchrun on two nodes, each behind a relay."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from harness.cluster import JOB, Cluster
from harness.musterd import Musterd
from harness.processes import PROGRAMS, binary
from harness.torchrun import Launch, eventually

NODES = ("node-a", "node-b")
RANK = PROGRAMS / "reporting_rank.py"
TORCHRUN = Path(sys.executable).with_name("torchrun")
IDLE_WORKER = ("--no-python", "sh", "-c", "echo $MASTER_PORT; exec cat")


@pytest.fixture
def cluster():
    with Musterd(io="uring") as server, Cluster(server) as cluster:
        yield cluster


def column(launchers, field):
    return [json.loads(launcher.line())[field] for launcher in launchers]


def finish(cluster, launchers):
    for launcher in launchers:
        launcher.process.stdin.close()
    assert {launcher.finish() for launcher in launchers} == {0}
    assert not any("muster: warning" in launcher.errors() for launcher in launchers)
    assert not any("muster: the relay" in launcher.errors() for launcher in launchers)
    await_nothing_left(cluster)


def await_nothing_left(cluster):
    assert not any(job["holds"] for job in cluster.api.leased().values())
    eventually(lambda: not cluster.api.leased(), "the jobs to end")
    eventually(lambda: not any(map(cluster.relay_pids, cluster.hosts)), "the relays to exit")


def test_a_gloo_job_clones_its_store_and_splits_its_group(cluster):
    command = ("--relay-only", "--ranks=3", sys.executable, RANK, 0, "--split")
    launchers = [cluster.launch(NODES[rank // 2], *command, RANK=rank) for rank in range(3)]
    reports = [json.loads(launcher.line()) for launcher in launchers]
    results = [(it["sum"], it["neighbour"], it["split_sum"]) for it in reports]
    assert results == [(111, 1, 1), (111, 2, 110), (111, 0, 110)]
    assert [len(cluster.relay_pids(host)) for host in NODES] == [1, 1]
    assert cluster.whereabouts() == {}
    finish(cluster, launchers)


@pytest.mark.parametrize("python", ["torch-1.13", "torch-2.3"], indirect=True)
def test_an_old_pytorch_runs_in_a_closed_job(cluster, python):
    command = ("--relay-only", "--ranks=2", python, RANK, 0)
    launchers = [cluster.launch(host, *command, RANK=rank) for rank, host in enumerate(NODES)]
    assert column(launchers, "sum") == [11, 11]
    finish(cluster, launchers)


@pytest.mark.parametrize("python", ["torch-2.1"], indirect=True)
def test_every_call_of_2_1_works(cluster, python):
    launcher = cluster.launch("node-a", "--relay-only", python, PROGRAMS / "old_store.py")
    expected = {"add": 3, "swap": "new", "wait": "failed", "after": 7}
    assert json.loads(launcher.line()) == expected | {"multi": ["y", "z"], "delete": True}


@pytest.mark.parametrize("python", ["torch-2.3"], indirect=True)
def test_a_torchrun_that_must_listen_is_refused(cluster, python):
    launcher = cluster.launch("node-a", "--relay", python, "-m", "torch.distributed.run", RANK)
    assert launcher.finish() == 125
    assert "before PyTorch 2.7" in launcher.errors()


def test_torchrun_without_the_plugin_and_no_agent_passes_for_a_rank(cluster):
    # The workers never connect, and each agent has its node's number as RANK.
    launchers = [
        cluster.launch(
            host,
            "--relay-only",
            TORCHRUN,
            "--nnodes=2",
            f"--node-rank={node}",
            *IDLE_WORKER,
            RANK=node,
        )
        for node, host in enumerate(NODES)
    ]
    ports = [int(launcher.line()) for launcher in launchers]
    assert ports == [cluster.relay(host).address.port for host in NODES]
    cluster.signal_relays("node-b", signal.SIGKILL)
    cluster.await_job(connections=1)
    assert cluster.whereabouts() == {}


def test_muster_run_hands_the_relay_to_the_plugin(cluster, python_package):
    command = ("--relay-only", TORCHRUN, "--local-addr=127.0.0.1", *IDLE_WORKER)
    launcher = cluster.launch("node-a", *command, PYTHONPATH=python_package)
    port = int(launcher.line())
    [round_job] = [job for name, job in cluster.api.leased().items() if name != JOB]
    assert round_job["relay_only"]
    relay = cluster.relay("node-a", MUSTER_JOB=round_job["name"])
    assert relay.address.port == port
    assert relay.launcher.finish() == 0
    launched = {("node-a", "not_connected"): [[0, 0]]}
    eventually(lambda: cluster.whereabouts(round_job["name"]) == launched, "the agent's report")
    finish(cluster, [launcher])


def test_torchrun_gets_fresh_relays_when_it_restarts_its_workers(cluster, python_package, tmp_path):
    flags = (f"--rdzv-endpoint={cluster.api.endpoint}", f"--rdzv-id={JOB}", "--rdzv-conf=relay=1")
    path = f"{binary('muster').parent}:{os.environ['PATH']}"
    options = ("--nnodes=2", "--max-restarts=1")
    with Launch(tmp_path / "run", *flags, *options, PYTHONPATH=python_package, PATH=path) as launch:
        for host in NODES:
            launch.start_agent(cluster.on(host))
        first = launch.next_round(2, ports=2)
        assert cluster.job(first[0]["job"])["port"] not in [worker["port"] for worker in first]

        os.kill(first[1]["pid"], signal.SIGKILL)
        second = launch.next_round(2, ports=2)
        assert second[0]["job"] != first[0]["job"]
        eventually(
            lambda: [len(cluster.relay_pids(it)) for it in NODES] == [1, 1], "one relay each"
        )

        # Training needs no store, so it goes on.
        [rank] = [it["rank"] for it in second if it["agent"] == launch.agents[1].pid]
        cluster.signal_relays("node-b", signal.SIGKILL)
        cut_off = {("node-b", "cut_off"): [[rank, rank]]}
        eventually(lambda: cluster.whereabouts(second[0]["job"]) == cut_off, "the host and rank")
        assert launch.finish() == [0, 0]
    await_nothing_left(cluster)


def test_the_packages_store_finds_its_own_way_into_a_closed_job(cluster, python_package):
    cluster.muster("job", "create", JOB, "--relay-only")
    program = f"""
import os, muster_rendezvous
for path in ("", {str(binary("muster").parent)!r}):
    os.environ["PATH"] = path
    try:
        print(muster_rendezvous.store({JOB!r}).add("count", 7), flush=True)
    except muster_rendezvous.MusterError as error:
        print(error, flush=True)
"""
    cluster.relay("node-b")
    process = cluster.start("node-a", sys.executable, "-c", program, PYTHONPATH=python_package)
    assert "needs the `muster` command" in process.line()
    assert process.line() == "7"
    assert process.finish() == 0
