"""The dashboards and alerts, against a real Prometheus that scrapes musterd under bench."""

import contextlib
import json
import math
import re
import socket
import string
import subprocess
import urllib.request

import pytest

from harness import environments
from harness.job_api import JobApi
from harness.musterd import Musterd
from harness.pool import Etcd
from harness.processes import PATIENCE_SECONDS, TESTS, binary, run
from harness.prometheus import Prometheus, program
from harness.pytorch_wire import Connection, Op, request
from harness.sandbox import DEPLOY

GRAFANA = TESTS.parent / "grafana"
ALERTS = DEPLOY / "prometheus/muster-alerts.yml"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in GRAFANA.glob("dashboards/*")}
PANELS = [
    pytest.param(dashboard, panel, id=f"{name}: {panel['type']} {panel['title']}")
    for name, dashboard in sorted(DASHBOARDS.items())
    for panel in dashboard["panels"]
    if panel["type"] != "row"
]
CONFIG = """
operator_token = "of-the-operator"
metrics_token = "of-prometheus"
stuck_after = "1ms"
tenants.vision = { token = "of-vision", jobs_max = 1 }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    config = directory / "muster.toml"
    config.write_text(CONFIG)
    with (
        Etcd(directory) as etcd,
        Musterd("--config", config, "--etcd", etcd.url, io="uring") as server,
    ):
        server.await_metric('muster_pool_servers{state="ready"}', 1)
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """It has seen a job have a storm, get stuck, and refuse a stranger."""
    api = JobApi(server, "of-vision")
    job = api.create("train-7", ranks=256)
    address = (job["host"], job["port"])
    with Prometheus(tmp_path_factory.mktemp("data"), api.endpoint, "of-prometheus") as prometheus:
        prometheus.await_scrape()
        run(binary("bench"), "--ranks", 256, "--target", "{}:{}".format(*address))
        with socket.create_connection(address, PATIENCE_SECONDS) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            server.await_metric('muster_refusals_total{reason="http"}', 1)
        connected = socket.create_connection(address, PATIENCE_SECONDS)
        with contextlib.closing(Connection(connected)) as rank:
            rank.socket.sendall(request(Op.WAIT, [b"never"]).encode())
            server.await_metric("muster_jobs_stuck", 1)
            prometheus.await_scrape()
            yield prometheus


def choose_variables(dashboard, prometheus):
    """As a user would: the last choice of each list, which is not the standing job."""
    chosen = {"__rate_interval": "5m"}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            query = string.Template(variable["query"]).substitute(chosen)
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
            choices = prometheus.api(f"label/{label}/values", **{"match[]": series})
            chosen[variable["name"]] = max(choices)
    return chosen


@pytest.mark.parametrize(("dashboard", "panel"), PANELS)
def test_every_query_of_a_panel_has_data(prometheus, dashboard, panel):
    variables = choose_variables(dashboard, prometheus)
    assert panel["targets"]
    for target in panel["targets"]:
        query = string.Template(target["expr"]).substitute(variables)
        values = prometheus.now(query) if target["instant"] else prometheus.lately(query)
        assert values, query
        assert all(map(math.isfinite, values)), query
        # The storm is too small to overflow a queue, and no server dies.
        assert any(values) or re.search("overflows|lost", query), query


def test_the_committed_dashboards_are_what_the_generator_writes(tmp_path):
    run(environments.python("grafana-sdk"), GRAFANA / "generate.py", tmp_path)
    assert {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()} == DASHBOARDS


def test_promtool_has_nothing_to_say_about_the_metrics(server, prometheus):
    url = "http://{}:{}/metrics".format(*server.admin)
    scrape = urllib.request.Request(url, headers={"Authorization": "Bearer of-prometheus"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(scrape, timeout=PATIENCE_SECONDS).read()
    assert b"muster_tenant_quota{" in page
    command = [program("promtool"), "check", "metrics"]
    check = subprocess.run(command, input=page, capture_output=True)
    assert (check.returncode, check.stdout + check.stderr) == (0, b"")


def test_the_alerts_fire_when_they_should():
    run(program("promtool"), "test", "rules", ALERTS.with_suffix(".test.yml"))


def test_the_alerts_read_series_that_exist_and_have_runbook_entries(prometheus):
    [group] = prometheus.api("rules")["groups"]
    rules = {rule["name"]: rule["query"] for rule in group["rules"]}
    runbook = (TESTS.parent / "docs/runbook.md").read_text()
    assert list(rules) == re.findall(r"^## (\w+)$", runbook, re.MULTILINE)
    for selector in re.findall(r"\b(?:muster_\w+|up)\b(?:\{.*?\})?", " ".join(rules.values())):
        assert prometheus.now(selector), selector

    holding = {name for name, query in rules.items() if prometheus.now(query)}
    # A busy host can cause these two.
    assert holding - {"MusterListenOverflow", "MusterEtcdUnreachable"} == {
        "MusterJobStuck",
        "MusterQuotaNearlyUsed",
    }
