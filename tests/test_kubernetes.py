"""The chart and the example jobs on a real control plane. The harness runs the pods' commands."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import environments
from harness.chart import CHART, DIGEST, read_manifests
from harness.kubernetes import ControlPlane, Namespace
from harness.kubernetes_jobs import jobs_of
from harness.kubernetes_node import Node
from harness.launches import RelayedRank, Site
from harness.pods import Container
from harness.processes import PROGRAMS
from harness.sandbox import DEPLOY
from harness.torchrun import eventually

TOKENS = {f"{it}.token": it for it in ("operator", "metrics", "vision")}
KINDS = "statefulsets,pods,jobs,services,configmaps,pvc,pdb,networkpolicies"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture
def node(plane, tmp_path):
    with Node(tmp_path, Namespace(plane, "restricted")) as node:
        yield node


def settings(**values):
    return [f"--set-json={json.dumps(values)}"]


def await_rollout(node, release="muster"):
    """Returns the release's servers, once all are of its latest revision and have their names."""
    namespace = node.namespace

    def servers():
        [workload] = [it for it in namespace.list("statefulsets") if belongs(it)]
        status, wanted = workload["status"], workload["spec"]["replicas"]
        if status.get("observedGeneration") != workload["metadata"]["generation"]:
            return None
        if {status.get(it) for it in ("readyReplicas", "updatedReplicas")} != {wanted}:
            return None
        pods = [node.latest(f"{workload['metadata']['name']}-{n}") for n in range(wanted)]
        names = [f"{it.name}.{release}-pods.{namespace.name}.svc" for it in pods]
        addresses = [it.host.address for it in pods]
        is_served = node.names.get(f"{release}.{namespace.name}.svc") in addresses
        return is_served and list(map(node.names.get, names)) == addresses and pods

    def belongs(workload):
        return workload["metadata"]["labels"]["app.kubernetes.io/instance"] == release

    return node.until(servers, f"the servers of {release}")


def start_a_job(node):
    server = f"muster.{node.namespace.name}.svc"
    rank = RelayedRank(node["node0"], "--job=train", MUSTER_SERVER=server, MUSTER_TOKEN="vision")
    assert rank.count() == 1
    return rank


def uninstall(node):
    """Returns what is left, once the servers have gone."""
    node.helm("uninstall", "muster").succeed()

    def have_gone():
        return all(it["metadata"]["name"] == "muster-test" for it in node.namespace.list("pods"))

    node.until(have_gone, "the pods to go")
    left = node.namespace.start("kubectl", "get", KINDS, "--output=name").succeed()
    return [it for it in left.split() if it != "configmap/kube-root-ca.crt"]


def test_a_lone_server_is_installed_tested_upgraded_and_removed(node):
    node.namespace.add_secret("muster-tokens", TOKENS)
    values = settings(tenants={"vision": {}}, networkPolicy={"enabled": True})
    node.helm("install", "muster", CHART, *values).succeed()
    [first] = await_rollout(node)
    node.helm("test", "muster").succeed()
    assert f"A job at {first.host.address}:" in node.latest("muster-test").process.output
    rank = start_a_job(node)

    upgrade = ["upgrade", "muster", CHART, "--reuse-values"]
    refused = node.helm(*upgrade, "--set=settings.keepalive=1s")
    assert refused.status != 0
    assert "pre-upgrade hooks failed" in refused.errors
    assert "for keepalive" in node.latest("muster-check").process.errors
    assert await_rollout(node) == [first]
    assert not first.pre_stop

    values = settings(image={"digest": DIGEST, "pullPolicy": "Never"}, podLabels={"team": "ml"})
    node.helm(*upgrade, *values).succeed()
    node.until(lambda: first.reported["conditions"][0]["status"] == "False", "the drain")
    assert rank.count() == 2
    rank.launcher.succeed()
    [second] = await_rollout(node)
    assert (first.pre_stop.status, first.process.status) == (0, 0)
    assert second.container.spec["image"] == f"muster@{DIGEST}"
    assert second.container.spec["imagePullPolicy"] == "Never"
    assert second.manifest["metadata"]["labels"]["team"] == "ml"

    # The server has not been told to read its tokens again.
    node.namespace.call("PATCH", "secrets/muster-tokens", {"stringData": {"operator.token": "new"}})
    assert node.helm("test", "muster").status != 0
    assert "token" in node.latest("muster-test").process.errors

    # Helm never removes the pod of a test.
    assert uninstall(node) == ["pod/muster-test"]
    assert (second.pre_stop.status, second.process.status) == (0, 0)


def test_a_pool_keeps_a_job_while_an_upgrade_replaces_every_server(node):
    etcd = f"http://{node['etcd'].address}:2379"
    program = [environments.install("etcd") / "usr/bin/etcd", "--data-dir=/run/etcd"]
    node["etcd"].start(*program, f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}")
    node.namespace.add_secret("muster-tokens", TOKENS)
    values = settings(tenants={"vision": {}}, replicas=2, etcd={"urls": [etcd]})
    node.helm("install", "muster", CHART, *values).succeed()
    old = await_rollout(node)
    rank = start_a_job(node)

    upgrade = ["upgrade", "muster", CHART, "--reuse-values", "--set=settings.stuck_after=2m"]
    node.helm(*upgrade).succeed()
    assert not set(await_rollout(node)) & set(old)
    assert [(it.pre_stop.status, it.process.status) for it in old] == [(0, 0)] * 2
    assert rank.count() == 2
    rank.launcher.succeed()
    assert uninstall(node) == []


def test_two_releases_of_the_longest_names_work_side_by_side(node):
    releases = ["long-" * 10 + end for end in ("one", "two")]
    node.namespace.add_secret("tokens", TOKENS)
    # With a claim, jobs dial the pod by its name.
    values = settings(tokensSecret="tokens", persistence={"enabled": True})

    def helm_for_both(verb, *arguments):
        both = [node.namespace.start("helm", verb, it, *arguments) for it in releases]
        node.until(lambda: None not in [it.status for it in both], f"helm {verb} to end")
        return [it.succeed() for it in both]

    notes = helm_for_both("install", CHART, *values)
    servers = [server for release in releases for server in await_rollout(node, release)]
    helm_for_both("test")
    for release, server, note in zip(releases, servers, notes, strict=True):
        assert f"exec {server.name} --" in note
        assert f"at {server.name}.{release}-pods." in node.latest(f"{release}-test").process.output


def test_a_shortened_name_starts_no_server_beside_one_of_the_whole_name(plane):
    namespace, release = Namespace(plane, "restricted"), "m" * 53
    labels = {"chart": "earlier"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "m", "image": "m"}]}}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": pod}
    namespace.call("POST", "statefulsets", {"metadata": {"name": release}, "spec": spec})
    helm = namespace.start("helm", "upgrade", "--install", release, CHART)
    assert helm.wait() != 0
    assert f"delete --cascade=foreground statefulset {release}" in helm.errors


@pytest.fixture(scope="module")
def examples():
    names = ["job", "jobset", "trainjob"]
    job, jobset, *trainer = read_manifests(
        *(DEPLOY / f"examples/kubernetes-{it}.yaml" for it in names)
    )
    return dict(zip(names, ([job], [jobset], trainer), strict=True))


@pytest.fixture
def team(plane):
    namespace = Namespace(plane, "baseline")
    namespace.add_secret("muster-token", {"token": "vision"})
    return namespace


def pods_of_a_launch(namespace, example, uid=None, restarts=0):
    """The two that the Job controller makes, in order. The names are then free again."""
    jobs = jobs_of(example, uid or str(uuid.uuid4()), restarts)
    for job in jobs:
        namespace.call("POST", "jobs", job)
    eventually(lambda: len(namespace.list("pods")) == 2, "two pods")
    pods = sorted(namespace.list("pods"), key=lambda it: it["spec"]["hostname"])
    namespace.call("DELETE", "jobs", {"propagationPolicy": "Background"})
    eventually(lambda: not namespace.list("pods"), "the pods to go")
    return pods


def container_of(pod, address, namespace, directory):
    return Container(pod | {"status": {"podIP": address}}, namespace.keys_of, directory)


@pytest.mark.parametrize("example", ["job", "jobset", "trainjob"])
def test_each_launch_of_an_example_has_one_id_of_its_own(examples, team, tmp_path, example):
    uid = str(uuid.uuid4())
    launches = [pods_of_a_launch(team, examples[example], *it) for it in [(uid, 0), (uid, 1), ()]]
    ids = [
        {container_of(pod, "", team, tmp_path).variables["MUSTER_LAUNCH_ID"] for pod in pods}
        for pods in launches
    ]
    assert [len(it) for it in ids] == [1, 1, 1]
    assert len(set.union(*ids)) == 3


@pytest.mark.parametrize("example", ["job", "jobset", "trainjob"])
def test_the_network_policy_admits_an_example(examples, example):
    [job, *_] = jobs_of(examples[example], "uid", 0)
    labels = job["spec"]["template"]["metadata"]["labels"]
    [(label, value)] = [it for it in labels.items() if not it[0].startswith("jobset.")]
    assert f'matchLabels: {{{label}: "{value}"}}' in (CHART / "values.yaml").read_text()


def start_example_pod(site, host, pod, namespace, number):
    """Runs its command on `host`, with one rank in place of eight. The rank adds `number`."""
    # A pod can resolve Services and its own name, and no other pod's.
    table = site.logs / f"{host.name}.hosts"
    names = {"127.0.0.1": "localhost", site.addresses["store"]: "muster.muster.svc"}
    names[host.address] = host.name
    table.write_text("".join(f"{address} {name}\n" for address, name in names.items()))
    host.run("mount", "--no-mtab", "--bind", table, "/etc/hosts")

    container = container_of(pod, host.address, namespace, site.home)
    *torchrun, script = container.command
    return host.start(*torchrun, "--nproc-per-node=1", script, number, **container.variables)


@pytest.mark.parametrize(("example", "count"), [("job", 2), ("jobset", 1), ("trainjob", 1)])
def test_an_example_runs_and_launches_of_one_name_stay_apart(
    examples, team, python_package, tmp_path, example, count
):
    launches = [pods_of_a_launch(team, examples[example]) for _ in range(count)]
    # The later pod has the lower address, so only its rank can put it second.
    places = [("node2", "node0"), ("stranger", "node1")]
    with Site(tmp_path, "muster", tenant="vision") as site:
        # A pod has what its image and its manifest give it.
        del site.variables["MUSTER_SERVER"], site.variables["MUSTER_TOKEN"]
        site.variables["PYTHONPATH"] = python_package
        (site.directory / "train.py").symlink_to(PROGRAMS / "reporting_rank.py")
        running = [
            start_example_pod(site, site[host], pod, team, 100 * number)
            for number, pods in enumerate(launches)
            for host, pod in zip(places[number], pods, strict=True)
        ]
        reports = [json.loads(it.line()) for it in running]
        assert [it["sum"] for it in reports] == [11, 11, 211, 211][: 2 * count]
        assert [it["rank"] for it in reports] == [0, 1] * count
        named = [it["launch_id"] for it in site.server.jobs() if it["name"] == "train-7"]
        given = [container_of(pods[0], "", team, tmp_path).variables for pods in launches]
        assert sorted(named) == sorted(it["MUSTER_LAUNCH_ID"] for it in given)
        assert len(set(named)) == count
        # Each waits for its peer.
        with ThreadPoolExecutor(len(running)) as waiters:
            list(waiters.map(lambda it: it.succeed(), running))
