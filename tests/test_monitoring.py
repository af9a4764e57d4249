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
from harness.cluster import Cluster
from harness.job_api import JobApi
from harness.musterd import Musterd
from harness.pool import Etcd
from harness.processes import PATIENCE_SECONDS, TESTS, binary, run
from harness.prometheus import Prometheus, program
from harness.pytorch_wire import Connection, Op, request
from harness.sandbox import DEPLOY
from harness.torchrun import eventually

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
tenants.vision = { token = "of-vision", jobs_max = 3, networks = ["127.0.0.1"] }
"""
# The ranks of each launch of train-7, by its id. One has none.
LAUNCHES = {"a.1": 8, "b.2": 256, None: 4}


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
    """It has seen three launches of one name get stuck. One had a storm, and refused a stranger."""
    api = JobApi(server, "of-vision")
    addresses = {}
    for launch, ranks in LAUNCHES.items():
        job = api.create(f"train-7@{launch}" if launch else "train-7", ranks=ranks)
        addresses[launch] = (job["host"], job["port"])
    with (
        Prometheus(tmp_path_factory.mktemp("data"), api.endpoint, "of-prometheus") as prometheus,
        contextlib.ExitStack() as waiting,
    ):
        prometheus.await_scrape()
        run(binary("bench"), "--ranks", 256, "--target", "{}:{}".format(*addresses["b.2"]))
        with socket.create_connection(addresses["b.2"], PATIENCE_SECONDS) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            server.await_metric('muster_refusals_total{reason="http"}', 1)
        for address in addresses.values():
            connected = socket.create_connection(address, PATIENCE_SECONDS)
            rank = waiting.enter_context(contextlib.closing(Connection(connected)))
            rank.socket.sendall(request(Op.WAIT, [b"never"]).encode())
        server.await_metric("muster_jobs_stuck", len(LAUNCHES))
        prometheus.await_scrape()
        yield prometheus


@pytest.fixture(scope="module")
def prometheus_of_restarts(tmp_path_factory):
    """It has seen a lone server fail to write a journal, then recover one job and lose another."""
    directory = tmp_path_factory.mktemp("restarts")
    state, no_folder = directory / "state", directory / "file"
    no_folder.touch()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        admin = "{}:{}".format(*spare.getsockname())

    def musterd(state_dir):
        server = Musterd("--state-dir", state_dir, io="uring")
        server.flags[server.flags.index("--admin") + 1] = admin
        return server

    def launch_protected(cluster, server, name):
        """Returns the files that appear for it."""
        before = set(state.rglob("*"))
        cluster.relay(name, MUSTER_JOB=name, MUSTER_LAUNCH_ID="a.1")
        series = re.compile(rf'muster_job_protected{{.*job_name="{name}"')
        eventually(
            lambda: any(value for it, value in server.metrics().items() if series.match(it)),
            f"{name} to be protected",
        )
        return set(state.rglob("*")) - before

    with (
        Prometheus(directory, admin, "of-prometheus") as prometheus,
        contextlib.ExitStack() as jobs,
    ):
        with musterd(no_folder / "state") as server, Cluster(server) as cluster:
            cluster.relay("exposed", MUSTER_JOB="exposed")
            server.await_metric("muster_jobs_unprotected", 1)
            prometheus.await_scrape()
            # A range has one step a second, which could miss a lone sample.
            prometheus.await_scrape()
        with musterd(state) as server:
            cluster = jobs.enter_context(Cluster(server))
            launch_protected(cluster, server, "train")
            [journal] = launch_protected(cluster, server, "damaged")
        journal.write_bytes(b"not a journal" * 100)
        with musterd(state) as server:
            server.await_metric('muster_recoveries_total{cause="restart"}', 1)
            server.await_metric("muster_recovery_failures_total", 1)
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
def test_every_query_of_a_panel_has_data(request, dashboard, panel):
    needs_restarts = re.search("protected|recover", json.dumps(panel["targets"]))
    prometheus = request.getfixturevalue(
        "prometheus_of_restarts" if needs_restarts else "prometheus"
    )
    variables = choose_variables(dashboard, prometheus)
    assert panel["targets"]
    for target in panel["targets"]:
        query = string.Template(target["expr"]).substitute(variables)
        values = prometheus.now(query) if target["instant"] else prometheus.lately(query)
        assert values, query
        assert all(map(math.isfinite, values)), query
        # The storm is too small to overflow a queue, and no server dies.
        assert any(values) or re.search("overflows|lost", query), query


def queries(dashboard, prometheus, **choices):
    """Each query of the dashboard, with its panel and its legend."""
    variables = choose_variables(dashboard, prometheus) | choices
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            query = string.Template(target["expr"]).substitute(variables)
            yield panel, target.get("legendFormat"), query


def by_launch(prometheus, query):
    series = prometheus.series(query)
    found = {labels.get("launch_id"): value for labels, value in series}
    assert len(found) == len(series), query
    return found


@pytest.mark.parametrize("chosen", [None, "a.1", "b.2"], ids=lambda it: it or "All")
def test_the_job_dashboard_keeps_launches_of_one_name_apart(prometheus, chosen):
    dashboard = DASHBOARDS["muster-job"]
    [variable] = [it for it in dashboard["templating"]["list"] if it["name"] == "launch_id"]
    shown = {chosen: LAUNCHES[chosen]} if chosen else LAUNCHES
    every = list(queries(dashboard, prometheus, launch_id=chosen or variable["allValue"]))
    for panel, legend, query in every:
        if "on (instance)" in query:
            # A join with several launches must give what a join with one does.
            alone = query.replace(f'launch_id=~"{chosen or ".*"}"', 'launch_id="b.2"')
            assert alone != query
            assert sorted(prometheus.now(query)) == pytest.approx(sorted(prometheus.now(alone)))
            assert prometheus.now(query), query
        else:
            assert by_launch(prometheus, query).keys() == shown.keys(), query
            assert panel["type"] == "stat" or "{{launch_id}}" in legend
    [ranks] = [query for panel, _, query in every if panel["title"] == "Ranks"]
    assert by_launch(prometheus, ranks) == shown


def test_the_pool_dashboard_has_a_row_for_each_launch(prometheus):
    every = queries(DASHBOARDS["muster-pool"], prometheus)
    [table] = [query for panel, _, query in every if panel["type"] == "table"]
    assert by_launch(prometheus, f"{table} > 0").keys() == LAUNCHES.keys()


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
    runbook = (TESTS.parent / "docs/operating/runbook.md").read_text()
    assert list(rules) == re.findall(r"^## (\w+)$", runbook, re.MULTILINE)
    for selector in re.findall(r"\b(?:muster_\w+|up)\b(?:\{.*?\})?", " ".join(rules.values())):
        assert prometheus.now(selector), selector

    holding = {name for name, query in rules.items() if prometheus.now(query)}
    # A busy host can cause these two.
    assert holding - {"MusterListenOverflow", "MusterEtcdUnreachable"} == {
        "MusterJobStuck",
        "MusterQuotaNearlyUsed",
    }
    assert by_launch(prometheus, rules["MusterJobStuck"]).keys() == LAUNCHES.keys()


def test_the_alerts_see_an_unprotected_job_and_a_lost_journal(prometheus_of_restarts):
    prometheus = prometheus_of_restarts
    [group] = prometheus.api("rules")["groups"]
    rules = {rule["name"]: rule["query"] for rule in group["rules"]}
    assert set(prometheus.lately(rules["MusterJobsUnprotected"])) == {1}
    assert not prometheus.now(rules["MusterJobsUnprotected"])
    assert prometheus.now(rules["MusterRecoveryFailed"])
