"""`muster why` on real hangs. The server and each node have a host of their own."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import pytest

from harness.hosts import Hosts, Process, Server
from harness.launches import JOB, NODES
from harness.processes import PROGRAMS
from harness.torchrun import eventually

pytest_plugins = ["harness.launches"]

TIME = r"[\d.ms ]+s"


class Hang:
    """One job, and what is said of it."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts, self.server = hosts, Server(hosts, "--stuck-after=1s")

    def launch(
        self, way: str, size: int, places: list[tuple[str, int]], python: object = sys.executable
    ) -> list[Process]:
        line = ["muster", "run", "--job", JOB, "--ranks", size, python]
        program = PROGRAMS / "hanging_rank.py"
        return [self.hosts[host].start(*line, program, way, RANK=rank) for host, rank in places]

    def reached(self, step: str, *ranks: int) -> None:
        paths = [self.hosts.directory / f"{step}.{rank}" for rank in ranks]
        eventually(lambda: all(map(Path.exists, paths)), f"ranks {ranks} to reach {step}")

    def tell(self, word: str) -> None:
        (self.hosts.directory / word).touch()

    def says(self, headline: str, *, stuck: bool) -> dict[str, Any]:
        """Waits for that headline, in which <time> is any. The command and metrics must agree."""
        pattern, heard = re.escape(headline).replace("<time>", TIME), [""]

        def diagnosis() -> dict[str, Any] | None:
            why = self.server.call("GET", f"/jobs/{JOB}/why")
            heard[0] = why["headline"]
            return why if re.fullmatch(pattern, heard[0]) and why["stuck"] == stuck else None

        eventually(lambda: JOB in self.server.leased(), "the job")
        try:
            why = eventually(diagnosis, headline)
        finally:
            print("last heard:", heard[0])
        report = self.hosts["node0"].run("muster", "why", JOB)
        assert re.fullmatch(pattern, report.splitlines()[0])
        assert (f"\n{JOB} is stuck" in report) == stuck
        assert self.server.metric("muster_jobs_stuck") == stuck
        return why


@pytest.fixture
def hang(hosts: Hosts) -> Hang:
    return Hang(hosts)


def stuck_notices(launchers: list[Process]) -> list[str]:
    lines = [line for launcher in launchers for line in launcher.errors.splitlines()]
    return [line for line in lines if line.startswith(f"muster: job {JOB} is stuck. ")]


def healthy(came: str) -> str:
    return (
        f"Healthy: {came} and none is waiting; if the job hangs, look outside the store, as in a "
        "collective."
    )


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_two_of_three_nodes_start(hang: Hang, backend: str) -> None:
    def start(node: int) -> Process:
        flags = {
            "c10d": ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400"],
            "static": [f"--node-rank={node}"],
        }[backend]
        worker = ["--no-python", "sh", "-c", "touch started.$RANK; exec sleep 1d"]
        line = ["muster", "run", "--job", JOB, "torchrun", "--nnodes=3", *flags, *worker]
        return hang.hosts[f"node{node}"].start(*line)

    agents = [start(0), start(2)]
    which = "; node rank 1 is missing" if backend == "static" else ""
    hang.says(f"torchrun has 2 of 3 nodes, on node0 and node2, after <time>{which}.", stuck=True)
    eventually(lambda: stuck_notices(agents), "a launcher to say so")

    start(1)
    hang.reached("started", 0, 1, 2)

    def is_over() -> bool:
        why = hang.server.call("GET", f"/jobs/{JOB}/why")
        return not (why["stuck"] or why["rounds"])

    eventually(is_over, "the agents to count as met")


def test_a_collective_then_a_subgroup_then_a_barrier_that_has_overshot(hang: Hang) -> None:
    hang.launch("one_hang_after_another", 4, [(NODES[rank // 2], rank) for rank in range(4)])
    hang.reached("collective", 3)
    hang.reached("entered", 0, 1, 2)
    hang.says(healthy("all 4 ranks came"), stuck=False)

    hang.tell("collective")
    why = hang.says(
        "Member 1 of process group 1 has not joined it; rank 2 on node1 has waited <time>.",
        stuck=True,
    )
    assert not re.search(r"[Rr]ank [013]|node0", " ".join(line["text"] for line in why["lines"]))

    hang.tell("subgroup")
    hang.reached("barrier", 0, 1, 2, 3)
    hang.says(healthy("all 4 ranks came"), stuck=False)
    hang.tell("barrier")
    hang.says(
        "A barrier has counted more than the job's 4 ranks; ranks 0-3 on node0 and node1 have "
        "waited <time> at barrier /default_pg/0//store_based_barrier_key:stale, whose count is 8.",
        stuck=True,
    )


def test_all_wait_for_one_id_while_a_rank_never_connects_and_then_crashes(hang: Hang) -> None:
    first, second, third = hang.launch("one_id", 3, [("node0", 0), ("node0", 1), ("node1", 2)])
    hang.reached("crash", 2)
    hang.reached("ask", 0, 1)
    hang.tell("ask")
    absent = "Rank 2 on node1 was launched and has not connected; "
    wait = "ranks 0-1 on node0 have waited <time> for /default_pg/0//cuda//0."
    hang.says(absent + wait, stuck=True)
    eventually(
        lambda: stuck_notices([first, second]) and stuck_notices([third]), "each node's line"
    )

    hang.tell("crash")
    assert third.wait() == 1
    assert "ModuleNotFoundError" in third.errors
    hang.says(f"Rank 2's command exited with status 1, on node1; {wait}", stuck=True)
    for node in ([first, second], [third]):
        [notice] = stuck_notices(node)
        assert absent in notice


def test_the_command_that_a_notice_suggests_works_while_launches_share_a_name(hang: Hang) -> None:
    script = "import torch.distributed as dist; dist.init_process_group('gloo')"
    line = ["muster", "run", "--job", JOB, "--ranks=2", sys.executable, "-c", script]
    nodes = ("node0", "node1")
    launchers = [hang.hosts[node].start(*line, RANK=0, MUSTER_LAUNCH_ID=node) for node in nodes]
    eventually(lambda: all("is stuck" in it.errors for it in launchers), "both notices")

    for node, launcher in zip(nodes, launchers, strict=True):
        [command] = re.findall(r"See `(.*)`", launcher.errors)
        assert command == f"muster why {JOB}@{node}"
        assert f"\n{JOB} is stuck" in hang.hosts[node].run(*command.split())


def test_a_script_sets_the_wrong_world_size(hang: Hang) -> None:
    hang.launch("wrong_size", 2, [("node0", 0), ("node1", 1)])
    why = hang.says(
        "The world sizes disagree: ranks 0-1 on node0 and node1 gave 3, but the job has 2 ranks.",
        stuck=True,
    )
    assert why["missing"] == []


def test_two_nodes_use_ranks_0_and_1(hang: Hang) -> None:
    hang.launch("init", 4, [("node0", 0), ("node0", 1)])
    eventually(lambda: hang.server.leased().get(JOB, {}).get("holds") == 2, "the first node")
    hang.launch("init", 4, [("node1", 0), ("node1", 1)])
    hang.says(
        "Ranks 0-1 were started more than once, on node0 and node1; ranks 0-1 on node0 have waited "
        "<time> for /default_pg/0//cpu//0/2.",
        stuck=True,
    )


@pytest.mark.parametrize("python", ["torch-1.13"], indirect=True)
def test_a_barrier_that_polls(hang: Hang, python: Path) -> None:
    hang.launch("lone_new_group", 2, [("node0", 0), ("node1", 1)], python)
    hang.reached("group", 1)
    hang.says(
        "Rank 0 on node0 has polled <time> at barrier /default_pg/store_based_barrier_key:2, whose "
        "count is 1.",
        stuck=True,
    )
    hang.tell("group")
    hang.says(healthy("all 2 ranks came"), stuck=False)
