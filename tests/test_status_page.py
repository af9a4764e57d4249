"""The status page, in real Chromium on a host of its own."""

import re
import sys

from harness.browser import Browser
from harness.hosted_pool import HostedPool
from harness.hosts import Server
from harness.launches import NODES, RelayedRank, counts, plain_ranks, relayed_ranks
from harness.processes import PROGRAMS, TESTS
from harness.torchrun import eventually

pytest_plugins = ["harness.launches"]

PAGE = "http://store:29501/"
HOSTILE = "<img src=x onerror=alert(1)>'\"&amp;"
VALUE = "a-value-that-must-stay-secret"
PHONE, DESK = {"width": 360, "height": 740}, {"width": 1100, "height": 700}


def sign_in(token):
    return ("fill", "#token", token), ("press", "#token", "Enter")


def until(selector):
    return "wait_for_selector", selector


def rows(shown, table):
    """The first two cells of each."""
    return [line.split("\t")[:2] for line in shown["parts"][table].splitlines()[1:] if "\t" in line]


def stuck_job(hosts, server):
    """Three ranks wait. Returns the fourth, which is launched and has yet to connect."""
    flags, variables = ["--job=train-7", "--ranks=4"], {"MUSTER_TOKEN": "vision"}
    waiting = ["muster", "run", *flags, "--", sys.executable, "-S", PROGRAMS / "waiting_rank.py"]
    keys = {"AWAITED": HOSTILE, "VALUE": VALUE, "PYTHONPATH": TESTS}
    for rank in range(3):
        hosts[NODES[rank // 2]].start(*waiting, RANK=rank, **keys, **variables).line()
    late = RelayedRank(hosts["node1"], *flags, RANK=3, **variables)
    late.variables()
    eventually(lambda: server.leased()["train-7"]["stuck"], "the job to be stuck")
    return late


def test_two_tenants_see_their_own_healthy_stuck_and_ended_jobs(hosts):
    server = Server(hosts, "--stuck-after=1s", tenants=["vision", "speech"])
    browser = Browser(hosts, hosts["stranger"])
    healthy = plain_ranks(hosts, range(2), 2, job="a-healthy", MUSTER_TOKEN="vision")
    others = plain_ranks(hosts, range(2), 2, job="of-speech", MUSTER_TOKEN="speech")
    assert counts(healthy) == counts(others) == [1, 2]
    crash = ["muster", "run", "--job=crashed", "--ranks=2", "--", "sh", "-c", "exit $((3 * RANK))"]
    crashed = [hosts[f"node{r}"].start(*crash, RANK=r, MUSTER_TOKEN="vision") for r in range(2)]
    assert [launcher.wait() for launcher in crashed] == [0, 3]
    server.call("PUT", "/jobs/made-ahead?tenant=vision", user=HOSTILE, scheduler_id=HOSTILE)
    late = stuck_job(hosts, server)

    shown = browser.do(("set_viewport_size", DESK), ("goto", PAGE), until("#token"))
    assert "train-7" not in shown["html"]
    shown = browser.do(*sign_in("wrong"), until("#notice"))
    assert shown["parts"]["notice"] == "Refused: the token is not known."

    shown = browser.do(*sign_in("vision"), until("#live"))
    assert shown["parts"]["headline"] == "1 job is stuck"
    assert rows(shown, "live") == [
        *(["train-7", "!stuck"], ["a-healthy", "·running"], ["made-ahead", "·running"])
    ]
    assert rows(shown, "ended") == [["crashed", "\N{MULTIPLICATION SIGN}failed"]]
    assert rows(shown, "hosts") == [["node1", "1"]]
    assert "speech" not in shown["html"]
    assert "<img src=x" in shown["parts"]["live"]
    assert "<img" not in shown["html"]
    browser.screenshot("overview")

    shown = browser.do(("click", "text=train-7"), until("#rank-grid"))
    assert re.search(r"[Rr]ank 3\b.*node1", shown["parts"]["headline"])
    # The marks tell the states apart without colour.
    assert shown["parts"]["rank-grid"].split() == ["·", "·", "·", "○"]
    assert shown["parts"]["host-grid"].split() == ["·", "○"]
    assert "3 of 4 ranks connected" in shown["text"]
    assert "<img src=x" in shown["parts"]["diagnosis"]
    assert "<img" not in shown["html"]
    assert VALUE not in shown["html"]
    browser.screenshot("job")
    assert not browser.do(("set_viewport_size", PHONE))["overflows"]
    browser.screenshot("job-on-a-phone")

    assert late.count() == 1
    browser.do(until("text=4 of 4 ranks connected"))
    assert not browser.do(("click", "#home"), until("#live"))["overflows"]
    browser.screenshot("overview-on-a-phone")
    shown = browser.do(("click", "#ended >> text=crashed"), until("#rank-grid"))
    assert "1: failed, status 3" in shown["parts"]["hosts"]

    for view in ["job=of-speech", "job=of-speech&tenant=speech", "tenant=speech"]:
        shown = browser.do(("goto", f"{PAGE}#{view}"), ("reload",), until("#notice"))
        assert shown["parts"]["notice"].startswith("Nothing to show")
        assert shown["parts"]["view"] == ""
    shown = browser.do(("goto", f"{PAGE}#"), ("click", "#forget"), until("#token"))
    assert "train-7" not in shown["html"]
    shown = browser.do(*sign_in("operator"), until("#live"))
    assert {"train-7", "of-speech"} < {name for name, _ in rows(shown, "live")}

    server.process.kill()
    shown = browser.do(("fill", "#find", "x"), until("text=the server does not answer"))
    assert "train-7" in shown["parts"]["live"]
    for method, url in shown["requests"]:
        assert method == "GET"
        assert url.startswith(PAGE)
        assert "operator" not in url


def test_a_thousand_jobs_and_a_large_one_make_small_pages(hosts):
    server = Server(hosts)
    browser = Browser(hosts, hosts["stranger"])
    for number in range(1000):
        server.call("PUT", f"/jobs/job-{number}")
    job = server.call("PUT", "/jobs/large", ranks=131_072)
    for node in range(31):
        # A relay's hello, a JOIN for each of its ranks, and the end of its batch.
        host, ranks = b"<b>gpu-%02d" % node, range(node * 4096, (node + 1) * 4096)
        hello = b"MUSTRLAY\2\0\0\0\0\0" + len(host).to_bytes(2, "little") + host
        joins = b"".join(b"\x84" + rank.to_bytes(4, "little") for rank in ranks)
        hosts["node0"].connect("store", job["port"]).sendall(hello + joins + b"\x86")
    eventually(lambda: server.call("GET", "/jobs/large")["clients_seen"] == 31 * 4096, "ranks")

    shown = browser.do(("set_viewport_size", DESK), ("goto", PAGE), until("#live"))
    assert len(rows(shown, "live")) == 100
    assert shown["elements"] < 2000
    shown = browser.do(("fill", "#find", "larg"), until("#live >> text=large"))
    shown = browser.do(until("#live tbody tr:only-child"), ("click", "text=large"), until("#curve"))
    cells = shown["parts"]["rank-grid"].split()
    assert cells == ["·"] * 992 + ["?"] * 32
    assert shown["elements"] < 2000
    assert "<b>gpu-30" in shown["parts"]["hosts"]
    browser.screenshot("large-job")


def test_any_server_of_a_pool_shows_a_job_and_its_rounds(tmp_path):
    with HostedPool(tmp_path) as pool:
        pool.start()
        assert counts(relayed_ranks(pool, 2, NODES)) == [1, 2]
        [job] = [job for it in pool.servers for job in it.own_jobs().values()]
        round_name = f"train.{job['id'][:8]}.round-0"
        pool.nodes[0].run("muster", "job", "create", round_name)
        for server in pool.servers:
            status, overview = server.ask("GET", "/page/view")
            assert status == 200
            assert all(it.name in overview for it in pool.servers)
            assert ">train</a>" in overview
            status, view = server.ask("GET", "/page/view?job=train")
            assert status == 200
            assert "2 of 2 ranks connected" in view
            assert f">{round_name}</a>" in view
