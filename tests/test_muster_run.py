"""Unmodified PyTorch under `muster run`, with the server and each node on separate hosts."""

import json
import re
import sys

import pytest

from harness.launches import JOB, NODES, await_nothing_left
from harness.processes import PROGRAMS
from harness.torchrun import eventually

pytest_plugins = ["harness.launches"]

RANK = PROGRAMS / "reporting_rank.py"
IDLE_WORKER = ("--no-python", "sh", "-c", "echo $MUSTER_JOB; exec cat")


def reports(*launchers):
    """One worker's report for each mention of a launcher."""
    return [json.loads(launcher.line()) for launcher in launchers]


def column(reports, field):
    return [report[field] for report in reports]


def job_of(server, reports):
    """The workers' job, checked to hold the address of each."""
    [name] = {report["job"] for report in reports}
    job = server.leased()[name]
    keys = server.keys_of(job)
    assert all(b"/cpu//0/%d" % report["rank"] in keys for report in reports), keys
    return job


def finish(hosts, server, launchers):
    for launcher in launchers:
        launcher.close_input()
    for launcher in launchers:
        launcher.succeed()
        assert not re.search("muster: (warning|the relay)", launcher.errors)
    if server:
        await_nothing_left(hosts, server)


def slurm_tasks(hosts, count, *arguments):
    """The lower half is on the first node."""
    step = {"SLURM_JOB_ID": 77, "SLURM_STEP_ID": 1, "SLURM_RESTART_COUNT": 2, "SLURM_NTASKS": count}
    return [
        hosts[NODES[rank * 2 // count]].start(
            "muster", "run", *arguments, SLURM_PROCID=rank, **step
        )
        for rank in range(count)
    ]


def test_two_jobs_with_the_same_keys_keep_their_own_sums(hosts, server):
    launchers = {1000: [], 2000: []}
    for rank, name in enumerate(NODES):
        for offset, job in launchers.items():
            line = ("muster", "run", f"--job=job-{offset}", "--ranks=2", "--", sys.executable, RANK)
            job.append(hosts[name].start(*line, offset, RANK=rank))

    workers = {offset: reports(*job) for offset, job in launchers.items()}
    assert column(workers[1000], "sum") == [2011, 2011]
    assert column(workers[2000], "sum") == [4011, 4011]
    first, second = (job_of(server, job) for job in workers.values())
    assert first["port"] != second["port"]
    finish(hosts, server, launchers[1000] + launchers[2000])


def assert_cloned_and_split(workers):
    results = [(it["rank"], it["sum"], it["neighbour"], it["split_sum"]) for it in workers]
    assert results == [(0, 111, 1, 1), (1, 111, 2, 110), (2, 111, 0, 110)]


@pytest.mark.control
@pytest.mark.parametrize("site", ["stock"], indirect=True)
def test_ranks_clone_the_store_and_split_the_group_on_stock(site):
    assert_cloned_and_split(reports(*site.start_ranks(3, sys.executable, RANK, 0, "--split")))


@pytest.mark.parametrize("route", ["--no-relay", "--relay-only"])
def test_slurm_tasks_clone_the_store_and_split_the_group(hosts, server, route):
    launchers = slurm_tasks(hosts, 3, route, sys.executable, RANK, 0, "--split")
    workers = reports(*launchers)
    assert_cloned_and_split(workers)

    job = server.job()
    assert (job["name"], job["ranks"]) == ("slurm-77.1.2", 3)
    assert job["clients_seen"] > 2 * 3, "the split made connections of its own"
    if route == "--no-relay":
        assert server.keys_of(job_of(server, workers)).count(b"cloned/") == 3
    else:
        assert [len(hosts[name].relays()) for name in NODES] == [1, 1]
        assert server.whereabouts(job["name"]) == {}
    finish(hosts, server, launchers)


@pytest.mark.parametrize("python", ["torch-1.13", "torch-2.3"], indirect=True)
def test_an_old_pytorch_hosts_no_store_either(site, python):
    if site.has_muster:
        site.server.call("PUT", f"/jobs/{JOB}", ranks=2, relay_only=True)
    launchers = site.start_ranks(2, python, RANK, 0)
    assert column(reports(*launchers), "sum") == [11, 11]
    assert not site.has_muster or site.server.requests_served("set") >= 2
    finish(site, site.server, launchers)


def test_torchrun_takes_its_nodes_from_slurm(hosts, server):
    launchers = slurm_tasks(hosts, 2, "torchrun", RANK, 0)
    workers = reports(*launchers)
    assert [(it["rank"], it["sum"]) for it in workers] == [(0, 11), (1, 11)]
    assert re.fullmatch(r"slurm-77\.1\.2\.\w+\.round-0", job_of(server, workers)["name"])
    finish(hosts, server, launchers)


@pytest.mark.parametrize("python", ["torch-2.3"], indirect=True)
@pytest.mark.parametrize("route", ["--relay", "--no-relay"])
def test_an_old_torchrun_meets_in_the_launchers_job(hosts, server, python, route):
    launchers = slurm_tasks(hosts, 2, route, python, "-m", "torch.distributed.run", RANK, 0)
    workers = reports(*launchers)
    assert [(it["rank"], it["sum"]) for it in workers] == [(0, 11), (1, 11)]
    assert job_of(server, workers)["name"] == "slurm-77.1.2"
    finish(hosts, server, launchers)


@pytest.mark.parametrize("python", ["torch-2.3"], indirect=True)
def test_an_old_torchruns_workers_use_their_own_relay_when_a_flag_gives_the_node_rank(
    hosts, server, python
):
    # Only a node's own relay admits them.
    line = ("muster", "run", "--job=train", "--relay-only", python, "-m", "torch.distributed.run")
    launchers = [
        hosts[name].start(*line, "--nnodes=2", f"--node-rank={number}", RANK, 0)
        for number, name in enumerate(NODES)
    ]
    assert column(reports(*launchers), "sum") == [11, 11]
    finish(hosts, server, launchers)
    assert not any("without Muster" in launcher.errors for launcher in launchers)


def test_torchrun_needs_no_node_rank_or_address_in_a_named_job(hosts, server):
    line = ("muster", "run", "--job=train", sys.executable, "-m", "torch.distributed.run")
    launchers = [hosts[name].start(*line, "--nnodes=2", RANK, 0) for name in NODES]
    workers = reports(*launchers)
    assert column(workers, "sum") == [11, 11]
    name = job_of(server, workers)["name"]
    assert name.startswith("train.")
    assert f"\n{name} is running" in hosts["node0"].run("muster", "why", "train")
    finish(hosts, server, launchers)


def test_a_script_that_calls_torchrun_gets_the_back_end_too(hosts, server):
    (hosts.directory / "train.sh").write_text(f"torchrun {RANK} 0\n")
    launcher = hosts["node0"].start("muster", "run", "sh", "train.sh")
    assert re.fullmatch(r"run-\w+\.\w+\.round-0", job_of(server, reports(launcher))["name"])
    finish(hosts, server, [launcher])


def test_torchruns_workers_are_known_before_they_connect_and_no_agent_passes_for_one(hosts, server):
    # Each agent has its node's number as RANK, as some schedulers give it.
    line = ("muster", "run", "--job=train", "--relay-only", "torchrun", "--nnodes=2")
    launchers = [
        hosts[name].start(*line, "--nproc-per-node=2", f"--node-rank={n}", *IDLE_WORKER, RANK=n)
        for n, name in enumerate(NODES)
    ]
    [name] = {launcher.line() for launcher in launchers}
    assert server.leased()[name]["relay_only"]
    launched = {("node0", "not_connected"): [[0, 1]], ("node1", "not_connected"): [[2, 3]]}
    eventually(lambda: server.whereabouts(name) == launched, "the agents' reports")
    assert server.whereabouts("train") == {}
    finish(hosts, server, launchers)


def test_torchruns_workers_do_not_outlive_a_killed_launcher(hosts, server):
    launcher = hosts["node0"].start("muster", "run", "torchrun", RANK, 0)
    job_of(server, reports(launcher))
    # The worker would wait on its standard input for ever.
    launcher.kill()
    eventually(lambda: not hosts["node0"].pids(str(RANK)), "the worker to exit")


@pytest.mark.parametrize(
    ("route", "line"),
    [
        ("--no-relay", "inferred +Rank 2 is missing"),
        ("--relay", "known +Rank 2: no word from any relay"),
    ],
)
def test_why_names_the_rank_that_never_started(hosts, server, route, line):
    for rank in (0, 1, 3):
        command = ("muster", "run", route, "--job=hung", "--ranks=4", sys.executable, RANK, 0)
        hosts[NODES[rank // 2]].start(*command, RANK=rank)

    def all_wait_for_rank_2():
        job = server.leased().get("hung")
        return job and server.keys_of(job).count(b"/cpu//0/") == 3 and job["waiters"] == 3

    eventually(all_wait_for_rank_2, "three ranks to wait")
    assert re.search(f"^  {line}", hosts["node0"].run("muster", "why", "hung"), re.MULTILINE)


def test_a_gloo_job_runs_on_the_packages_store_in_a_job_for_relays_alone(
    hosts, server, python_package
):
    program = """
import json, os, sys, torch, torch.distributed as dist, muster_rendezvous
store = muster_rendezvous.store("own")
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
total = torch.tensor([10 ** dist.get_rank()])
dist.all_reduce(total)
print(json.dumps([total.item(), sum("/cpu/" in key for key in store.list_keys())]), flush=True)
sys.stdin.read()
dist.destroy_process_group()
"""
    made = server.call("PUT", "/jobs/own", relay_only=True)
    # The only `muster` is the wheel's.
    variables = {"PYTHONPATH": python_package, "WORLD_SIZE": 2, "PATH": "/usr/bin:/bin"}
    ranks = [
        hosts[name].start(sys.executable, "-c", program, RANK=rank, **variables)
        for rank, name in enumerate(NODES)
    ]
    assert reports(*ranks) == [[11, 2]] * 2
    assert (server.job()["id"], server.job()["holds"]) == (made["id"], 2)
    finish(hosts, server, ranks)
