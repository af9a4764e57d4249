"""Launches on separate hosts, under Muster or as the control on stock PyTorch.

A test module gets the fixtures with `pytest_plugins = ["harness.launches"]`.
"""

import json
import sys

import pytest

from harness.hosts import Hosts, Server
from harness.processes import PROGRAMS, TESTS
from harness.torchrun import eventually

JOB = "train"
NODES = ["node0", "node1"]
WITH_CONTROL = ["muster", pytest.param("stock", marks=pytest.mark.control)]


class PlainRank:
    """programs/plain_rank.py under a launcher of its own. It takes no time to start."""

    # The shell's child outlives a launcher that is killed.
    COMMAND = ("sh", "-c", '"$@"; exit', "sh", sys.executable, "-S", PROGRAMS / "plain_rank.py")

    def __init__(self, host, *flags, **variables):
        line = ["muster", "run", *flags, "--", *self.COMMAND]
        self.launcher = host.start(*line, PYTHONPATH=TESTS, **variables)
        self._variables = None

    def variables(self):
        """Waits until the command has started."""
        self._variables = self._variables or json.loads(self.launcher.line())
        return self._variables

    def count(self):
        """Adds one to its job's counter. Gives the count, or None if the store has dropped it."""
        self.variables()
        return json.loads(self.launcher.ask())


def plain_ranks(hosts, ranks, size, *flags, job=JOB, **variables):
    """Starts those ranks of a job, in that order, with the job's lower half on the first node."""
    flags = ["--job", job, "--ranks", size, *flags]
    return [PlainRank(hosts[NODES[r * 2 // size]], *flags, RANK=r, **variables) for r in ranks]


class RelayedRank(PlainRank):
    """It dials its own node's relay, as the shim has PyTorch do, so the server learns its rank."""

    SCRIPT = 'MASTER_ADDR=${MUSTER_RELAY%:*} MASTER_PORT=${MUSTER_RELAY#*:} "$@"; exit'
    COMMAND = ("sh", "-c", SCRIPT, *PlainRank.COMMAND[3:])


def relayed_ranks(hosts, size, nodes, job=JOB, **variables):
    flags = ["--job", job, "--ranks", size]
    return [RelayedRank(hosts[it], *flags, RANK=rank, **variables) for rank, it in enumerate(nodes)]


def counts(ranks):
    return [rank.count() for rank in ranks]


class Site(Hosts):
    """Hosts with a `server`, or with none if `store` is "stock"."""

    def __init__(self, directory, store, tenant=None, **options):
        super().__init__(directory, **options)
        self._tenants = [tenant] if tenant else []
        if tenant:
            self.variables["MUSTER_TOKEN"] = tenant
        self.has_muster = store == "muster"

    def __enter__(self):
        super().__enter__()
        try:
            self.nodes = [self[name] for name in NODES]
            self.server = Server(self, tenants=self._tenants) if self.has_muster else None
        except BaseException:
            self.close()
            raise
        return self

    def muster_run(self, *flags):
        """What goes in front of a launch line. On stock, nothing does."""
        return ["muster", "run", *flags, "--"] if self.has_muster else []

    def start_ranks(self, size, *command, **variables):
        """A launcher for each rank, with the lower half on the first node."""
        if not self.has_muster:
            variables = {
                "MASTER_ADDR": "node0",
                "MASTER_PORT": 29500,
                "WORLD_SIZE": size,
            } | variables
        command = [*self.muster_run("--job", JOB, "--ranks", size), *command]
        return [
            self.nodes[rank * 2 // size].start(*command, RANK=rank, **variables)
            for rank in range(size)
        ]

    def until(self, launchers, look, what):
        """As `eventually`, but fails as soon as one of the launchers has ended."""

        def while_running():
            for launcher in launchers:
                assert launcher.status is None, f"it ended before {what}: {launcher}"
            return look()

        return eventually(while_running, what)

    def tell(self, word):
        """Programs wait for a file of this name."""
        (self.directory / word).touch()

    def reports(self, launchers, count=2):
        """What the ranks gave to `report` in programs/reporting.py, in the order of their names."""

        def all_in():
            paths = sorted(self.directory.glob("*.report"))
            return len(paths) >= count and [json.loads(path.read_text()) for path in paths]

        return self.until(launchers, all_in, f"{count} ranks have reported")

    def jobs_with_marks(self, reports):
        """For each report, the leased job that holds its rank's key, or None."""
        keys = [(job, self.nodes[0].keys_at("store", job["port"])) for job in self.server.jobs()]
        return [
            next((job for job, held in keys if report["mark"].encode() in held), None)
            for report in reports
        ]

    def finish(self, launchers):
        self.tell("finish")
        for launcher in launchers:
            launcher.succeed()

    def complete(self, launchers, count=2):
        """Sees a launch to its end, and returns its reports. A server must have been its store."""
        reports = self.reports(launchers, count)
        if self.has_muster:
            assert all(self.jobs_with_marks(reports)), "a rank's keys are not on the server"
        self.finish(launchers)
        assert not any(map(notices, launchers))
        return reports

    def complete_as_stock(self, launchers, count=2):
        """The same for a launch that Muster cannot serve. Each launcher says so once, and early."""
        reports = self.reports(launchers, count)
        if self.has_muster:
            assert not any(self.jobs_with_marks(reports))
            self.until(launchers, lambda: all(map(notices, launchers)), "each gave its notice")
        self.finish(launchers)
        assert {len(notices(launcher)) for launcher in launchers} == {int(self.has_muster)}
        return reports


def await_nothing_left(hosts, server):
    """For after the launchers have exited."""
    assert not any(job["holds"] for job in server.jobs())
    eventually(lambda: not server.jobs(), "the jobs to end")
    eventually(lambda: not any(hosts[name].relays() for name in NODES), "the relays to exit")


def notices(launcher):
    lines = launcher.errors.splitlines()
    return [line for line in lines if line.startswith("muster:") and "without Muster" in line]


def program(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


def placement(reports):
    """The host of each rank, once each is known to have summed over them all."""
    assert [report["rank"] for report in reports] == list(range(len(reports)))
    assert {report["sum"] for report in reports} == {int("1" * len(reports))}
    return [report["host"] for report in reports]


@pytest.fixture
def hosts(tmp_path):
    """Hosts on which nothing runs yet."""
    with Hosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture(params=WITH_CONTROL)
def site(request, tmp_path):
    """Two nodes and a server. With `-m control`, the test runs on stock PyTorch instead."""
    with Site(tmp_path, request.param) as site:
        yield site


@pytest.fixture
def server(hosts):
    return Server(hosts)
