"""The load generator at full size, against the stock server, and across hosts."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.job_api import JobApi
from harness.musterd import Musterd
from harness.networks import Network
from harness.processes import PROGRAMS, binary, run


def test_a_boot_storm_of_16384_ranks_completes_three_times_back_to_back(io):
    report = json.loads(run(binary("bench"), "--ranks", 16384, "--runs", 3, "--io", io, "--json"))
    [result] = report["results"]
    assert (result["scenario"], result["ranks"]) == ("boot", 16384)
    assert [it["server_io"] for it in result["runs"]] == [io] * 3
    assert report["setup"]["generator_io"] == io


def test_every_scenario_passes_on_the_stock_server(stock):
    scenarios = ["boot", "ops", "gather", "fanout", "abort", "gloo", "nccl", "torchrun"]
    load = ["--scenario", ",".join(scenarios), "--ranks", 3, "--jobs", 2, "--hold", "1s"]
    target = f"{stock.address.host}:{stock.address.port}"
    report = json.loads(stock.run_beside(binary("bench"), *load, "--target", target, "--json"))
    assert [result["scenario"] for result in report["results"]] == scenarios


def test_stock_and_another_musterd_are_started_and_measured():
    servers = [f"stock,python={sys.executable}", f"muster,path={binary('musterd')},name=ours"]
    load = ["--scenario", "fanout", "--ranks", 20, "--isolate", "--json"]
    report = json.loads(run(binary("bench"), *load, *(f"--server={spec}" for spec in servers)))
    stock, ours = report["results"]
    assert (stock["server"], ours["server"], ours["ratios"]["of"]) == ("stock", "ours", "stock")
    for result in (stock, ours):
        assert result["server_cpu_seconds"]["median"] > 0
        assert result["server_memory_growth_bytes"]["median"] > 0


@pytest.mark.slow
def test_a_launch_passes_if_its_job_ends_before_a_node_has_read_its_release(tmp_path):
    library = tmp_path / "slow_reads.so"
    run("cc", "-shared", "-fPIC", "-o", library, PROGRAMS / "slow_reads.c")
    with Musterd(io="epoll") as server:
        host, port = server.admin
        load = ["--scenario=launch", "--ranks=2", f"--target=http://{host}:{port}", "--json"]
        report = json.loads(run(binary("bench"), *load, LD_PRELOAD=str(library)))
        assert JobApi(server).leased() == {}
    assert [result["ranks"] for result in report["results"]] == [2]


def test_loopback_gives_more_addresses_when_ports_run_short():
    with Network() as host:
        host.set("net.ipv4.ip_local_port_range", "40000 40199")
        report = json.loads(host.run(binary("bench"), "--ranks", 500, "--json"))
    assert report["results"][0]["runs"][0]["connect_retries"] == 0


def test_slices_on_two_hosts_make_one_storm(tmp_path):
    with Network() as hub, Network(hub) as first, Network(hub) as second:
        server = hub.start(binary("musterd"), "--listen", "0.0.0.0:29500")
        assert any(" ready " in line for line in server.stdout)

        def play(number, host):
            # A slice has 300 ranks and the host 200 ports, so it needs all its addresses.
            sources = [f"10.0.{number}.{last}" for last in (2, 3, 4)]
            hub.wire(host, f"cable{number}", [f"10.0.{number}.1"], sources)
            host.set("net.ipv4.ip_local_port_range", "40000 40199")
            load = ["--scenario", "boot,abort", "--ranks", 600, "--source", ",".join(sources)]
            part = ["--target", f"10.0.{number}.1:29500", "--slice", f"{number}/2", "--meet", "a"]
            path = tmp_path / f"{number}.json"
            path.write_text(host.run(binary("bench"), *load, *part, "--json"))
            return path

        with ThreadPoolExecutor() as pool:
            paths = list(pool.map(play, (1, 2), (first, second)))

    def barrier(text):
        return json.loads(text)["results"][0]["runs"][0]["phases"][-1]

    parts = [barrier(path.read_text()) for path in paths]
    assert [sum(count for _, count in part["buckets"]) for part in parts] == [300, 300]
    merged = barrier(run(binary("bench"), "--merge", *paths, "--json"))
    assert merged["max_seconds"] == max(part["max_seconds"] for part in parts)
