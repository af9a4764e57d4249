"""Rosters, timelines, `muster hosts` and `muster status`, with each node on a host of its own."""

import json
import sys
import time

from harness.hosted_pool import HostedPool
from harness.hosts import Server
from harness.launches import JOB, PlainRank, counts, plain_ranks, relayed_ranks
from harness.processes import PROGRAMS, TESTS
from harness.torchrun import eventually

pytest_plugins = ["harness.launches"]

# The server calls a host late from 10 s behind.
LATE_SECONDS = 11
TRAIN = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
TRAIN += "; d.destroy_process_group()"


def rows(table):
    return [line.split() for line in table.splitlines()]


def roster(server, name=JOB):
    """As {(host, state, status): ranges}."""
    hosts = server.call("GET", f"/jobs/{name}/roster")["hosts"]
    return {
        (host["host"], group["state"], group["status"]): group["ranges"]
        for host in hosts
        for group in host["ranks"]
    }


def timeline(server, name=JOB):
    return {k: v for k, v in server.call("GET", f"/jobs/{name}/timeline").items() if k != "job"}


def test_the_node_that_made_three_jobs_start_late_is_named_afterwards(hosts):
    server = Server(hosts, tenants=["red", "blue"])
    # It has rank 0 in one job, whose other rank then cannot even start.
    jobs = {"first": ("node0", 1), "second": ("node1", 1), "third": ("node0", 0)}

    def launch(host, job, rank):
        line = ["muster", "run", "--job", job, "--ranks", 2, "--", sys.executable, "-c", TRAIN]
        return hosts[host].start(*line, RANK=rank, MUSTER_TOKEN="red")

    launchers = [launch(healthy, job, 1 - rank) for job, (healthy, rank) in jobs.items()]
    eventually(lambda: [job["holds"] for job in server.jobs()] == [1] * 3, "the healthy nodes")
    time.sleep(LATE_SECONDS)
    launchers += [launch("node2", job, rank) for job, (_, rank) in jobs.items()]
    for launcher in launchers:
        launcher.succeed()
    eventually(lambda: len(server.logged("job ended")) == 3, "the jobs to end")

    desk = hosts["node0"]
    [_, named] = rows(desk.run("muster", "hosts", MUSTER_TOKEN="red"))
    assert named[:5] == ["node2", "3", "3", "0", "0"]
    assert set(named[-1].split(",")) == set(jobs)
    assert desk.run("muster", "hosts", MUSTER_TOKEN="blue").startswith("No host was late")
    shown = desk.run("muster", "job", "timeline", "first", MUSTER_TOKEN="red")
    assert "slow host        node2, " in shown
    for line in server.logged("job ended"):
        summary = [line[field] for field in ("outcome", "hosts", "ranks_joined", "slowest_host")]
        assert summary == ["succeeded", 2, 2, "node2"]


def test_records_follow_a_job_through_a_restart_and_upgrades_to_its_failure(hosts):
    server, desk = Server(hosts, "--safe-to-exit"), hosts["node0"]
    ranks = relayed_ranks(hosts, 4, ["node0", "node0", "node1"], USER="ada", PBS_JOBID="48213.head")
    assert counts(ranks[:2]) == [1, 2]
    expected = {("node0", "connected", None): [[0, 1]], ("node1", "not_connected", None): [[2, 2]]}
    eventually(lambda: roster(server) == expected, "rank 2 to be expected")
    assert "1 unreported" in desk.run("muster", "job", "roster", JOB)
    failing = ["muster", "run", "--job", JOB, "--ranks", 4, "--", "sh", "-c", "read _; exit 3"]
    last = hosts["node1"].start(*failing, RANK=3, USER="ada")
    eventually(lambda: server.job()["holds"] == 4, "the last launcher")
    assert ranks[2].count() == 3

    def start():
        found = timeline(server)
        return found["restarts"], found["ranks_joined"], found["curve"]

    _, joined, curve = start()
    assert (joined, curve[-1]["hosts"], curve[-1]["ranks"]) == (3, 2, 3)
    server.restart()
    assert start() == (1, 3, curve)
    assert counts(ranks) == [4, 5, 6]
    desk.run("muster", "upgrade")
    assert start() == (1, 3, curve)

    last.close_input()
    assert last.wait() == 3
    for rank in ranks:
        rank.launcher.succeed()
    eventually(lambda: server.logged("job ended"), "the job to end")
    desk.run("muster", "upgrade")
    assert start() == (1, 3, curve)
    assert roster(server) == {
        ("node0", "succeeded", 0): [[0, 1]],
        ("node1", "succeeded", 0): [[2, 2]],
        ("node1", "failed", 3): [[3, 3]],
    }
    assert ["3", "node1", "failed", "3"] in [
        it[:4] for it in rows(desk.run("muster", "job", "roster", JOB))
    ]
    [_, listed] = rows(
        desk.run("muster", "job", "list", "--state=failed", "--user=ada", "--name=48213")
    )
    assert listed[-3:] == ["ada", "48213.head", "failed"]
    [job] = server.call("GET", "/jobs?state=failed")["jobs"]
    assert job["first_failure"] == {"host": "node1", "rank": 3, "status": 3}
    assert job["end_reason"] == "finished"
    [host] = server.call("GET", "/hosts")["hosts"]
    assert (host["host"], host["failed"]) == ("node1", 1)
    assert [line["token"] for line in server.logged("upgrade requested")] == ["none"] * 2


def test_a_rank_that_came_by_rank_0s_port_is_not_called_absent(hosts, server):
    assert counts(plain_ranks(hosts, [0, 1], 2)) == [1, 2]
    expected = {("node0", "connected", None): [[0, 0]], ("node1", "launched", None): [[1, 1]]}
    eventually(lambda: roster(server) == expected, "rank 1 to be launched")
    assert not any(host["is_awaited"] for host in timeline(server)["slowest"])


def test_a_pool_answers_for_all_its_servers_and_logs_who_asked(tmp_path):
    with HostedPool(tmp_path) as pool:
        pool.start('stuck_after = "1s"\ntenants.red.jobs_max = 5\ntenants.blue.token = "blue"\n')
        desk, ranks = pool["node0"], relayed_ranks(pool, 2, ["node0", "node1"])
        assert counts(ranks) == [1, 2]
        waiting = [sys.executable, "-S", PROGRAMS / "waiting_rank.py"]
        desk.start("muster", "run", "--job=waits", "--", *waiting, RANK=0, PYTHONPATH=TESTS).line()
        assert PlainRank(desk, "--job=other", MUSTER_TOKEN="blue").count() == 1

        leader, standby = pool.roles(JOB)
        pool.roles("waits")
        [third] = pool.others(leader, standby)
        before = timeline(third)
        assert before["ranks_joined"] == 2
        leader.muster("drain").succeed()
        assert counts(ranks) == [3, 4]
        pool.roles(JOB, [standby, third])
        path = f"/v1/jobs/{JOB}/timeline"
        eventually(lambda: leader.ask("GET", path)[0] != 503, "the move to be over")
        assert timeline(leader) == before | {"failovers": 1}
        assert leader.logged("drain requested")[0]["token"] == "operator"

        def stuck():
            jobs = json.loads(desk.run("muster", "job", "list", "--state=stuck", "--json"))["jobs"]
            return [(job["name"], job["stuck"]) for job in jobs]

        assert eventually(stuck, "a job to be stuck") == [("waits", True)]
        [_, first] = rows(desk.run("muster", "job", "list", "--sort=stuck", "--limit=1"))
        assert (first[0], first[2], first[-1]) == ("waits", "running", "stuck")

        assert ["red", "2", "of", "5"] in [it[:4] for it in rows(desk.run("muster", "status"))]
        status = json.loads(desk.run("muster", "status", "--json"))
        assert sorted(it["state"] for it in status["servers"]) == ["draining", "serving", "serving"]
        totals = [sum(it[field] for it in status["servers"]) for field in ("jobs", "stuck")]
        assert totals == [2, 1]
        assert {it["memory_max"] for it in status["servers"]} == {None}
        [tenant] = status["tenants"]
        assert (tenant["name"], tenant["jobs"]) == ("red", {"used": 2, "counted": 2, "quota": 5})

        pool["node1"].kill_everything()
        eventually(lambda: leader.call("GET", "/hosts")["hosts"], "the node to be missed")
        desk.run("muster", "job", "end", JOB, MUSTER_SERVER=leader.endpoint)
        [ended] = [it for it in standby.logged("job ended") if it["job"] == JOB]
        assert (ended["token"], ended["failovers"]) == ("red/default", 1)
        assert ended["peer"].rpartition(":")[0] == desk.address
        [_, named] = rows(desk.run("muster", "hosts", MUSTER_SERVER=third.endpoint))
        assert named[:5] == ["node1", "1", "0", "1", "0"]
        assert json.loads(third.ask("GET", "/v1/hosts", "blue")[1])["hosts"] == []
        for route in ("roster", "timeline"):
            assert third.ask("GET", f"/v1/jobs/{JOB}/{route}", "blue")[0] == 404

        with leader.process.stopped():
            status = third.call("GET", "/status")
        [silent] = [it for it in status["servers"] if it["state"] == "unreachable"]
        assert leader.name in silent["url"]
        assert len(status["gaps"]) == 1
