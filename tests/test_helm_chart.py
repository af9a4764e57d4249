"""What the chart makes of its values, and which it refuses."""

import json
import re
import subprocess

import pytest
import tomllib

from harness.chart import CHART, DIGEST, EVERYTHING, PERSISTENT, POOL, admits
from harness.processes import TESTS, binary, environment, run

pytest_plugins = ["harness.chart"]


def pods_of(release):
    """The server's, the check's and the test's."""
    by_kind = {kind: it for (kind, _), it in release.items()}
    return [by_kind[it]["spec"]["template"] for it in ("StatefulSet", "Job")] + [by_kind["Pod"]]


def test_every_pod_gets_the_image_labels_and_annotations(render):
    image = EVERYTHING["image"] | {"repository": "registry.example.com/muster", "digest": DIGEST}
    for pod in pods_of(render(EVERYTHING | {"image": image})):
        [container] = pod["spec"]["containers"]
        assert container["image"] == f"registry.example.com/muster@{DIGEST}"
        assert container["imagePullPolicy"] == "Always"
        assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
        assert pod["metadata"]["labels"]["cost-centre"] == "7"
        assert pod["metadata"]["annotations"]["team"] == "platform"


def test_values_that_an_older_release_lacks_may_be_absent(render):
    """As they are under `helm upgrade --reuse-values`."""
    absent = dict.fromkeys(["nameOverride", "fullnameOverride", "podLabels", "affinity"])
    assert render(absent | {"image": {"digest": None, "pullPolicy": None}}) == render({})


def test_an_affinity_and_an_annotation_replace_the_charts_own(render):
    term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    evict = "cluster-autoscaler.kubernetes.io/safe-to-evict"
    values = {"affinity": {"nodeAffinity": required}, "podAnnotations": {evict: "true"}}
    server, *_ = pods_of(render(values))
    assert server["spec"]["affinity"] == values["affinity"]
    assert server["metadata"]["annotations"][evict] == "true"


@pytest.mark.parametrize(
    ("release", "values", "name", "label"),
    [
        # The longest that has always worked. A new name would replace its servers.
        ("m" * 52, {}, "m" * 52, "muster"),
        ("platform", {"nameOverride": "store"}, "platform-store", "store"),
        ("our-store", {"nameOverride": "store"}, "our-store", "store"),
        ("platform", {"fullnameOverride": "store"}, "store", "muster"),
    ],
)
def test_objects_are_named_after_the_release_or_an_override(render, release, values, name, label):
    objects = render(EVERYTHING | PERSISTENT | values, release)
    kinds = ["ConfigMap", "NetworkPolicy", "PrometheusRule", "Service", "ServiceMonitor"]
    assert objects.keys() == {
        *((kind, name) for kind in [*kinds, "StatefulSet"]),
        *((kind, f"{name}-check") for kind in ["ConfigMap", "Job"]),
        ("Service", f"{name}-pods"),
        ("PersistentVolumeClaim", f"{name}-state"),
        ("Pod", f"{name}-test"),
    }
    assert all(f'"{name}-tokens"' in json.dumps(pod) for pod in pods_of(objects))
    selector = {"app.kubernetes.io/name": label, "app.kubernetes.io/instance": release}
    assert objects["StatefulSet", name]["spec"]["selector"] == {"matchLabels": selector}


def state_volume(release, workload=("StatefulSet", "muster")):
    [_, volume] = release[workload]["spec"]["template"]["spec"]["volumes"]
    return {key: value for key, value in volume.items() if key != "name"}


def test_persistence_can_be_turned_on_in_an_installed_release(render):
    # As `--reuse-values` renders a release whose values lack it.
    before = render({"persistence": None})
    assert state_volume(before) == {"emptyDir": {}}
    after = render({"persistence": {"enabled": True, "size": None, "storageClass": "fast"}})
    assert state_volume(after) == {"persistentVolumeClaim": {"claimName": "muster-state"}}
    assert state_volume(after, ("Job", "muster-check")) == {"emptyDir": {}}
    claim = after["PersistentVolumeClaim", "muster-state"]["spec"]
    assert claim["storageClassName"] == "fast"
    assert claim["resources"] == {"requests": {"storage": "10Gi"}}
    # Kubernetes refuses a change to most of the rest.
    old, new = (it["StatefulSet", "muster"]["spec"] | {"template": None} for it in (before, after))
    assert old == new


def test_an_existing_claim_is_used_and_no_other_made(render):
    release = render({"persistence": {"enabled": True, "existingClaim": "ours"}})
    assert state_volume(release) == {"persistentVolumeClaim": {"claimName": "ours"}}
    assert "PersistentVolumeClaim" not in {kind for kind, _ in release}


def test_settings_replace_the_pods_and_tenants_do_not(helm):
    def pods(values):
        only = "--show-only=templates/statefulset.yaml"
        return helm("template", "muster", only, values=values).stdout

    assert pods({"tenants": {"vision": {}}}) == pods({}) != pods({"settings": {"io": "epoll"}})


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replicas": 2}, "needs etcd.urls"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"tenants": {"vision": {"networks": [10]}}}, "networks"),
        ({"tls": {"admin": True}}, "needs tls.secret"),
        ({"settings": {"job_ports": "1-2"}}, "settings.job_ports is the chart's"),
        ({"hostNetwork": True, "sysctls": {"net.core.somaxconn": 1}}, "on the nodes"),
        ({"settings": {"stuck_afer": "2m"}}, "stuck_afer"),
        ({"settings": {"stuck_after": "soon"}}, "stuck_after"),
        ({"settings": {"operator_token": "word"}}, "settings.operator_token is the chart's"),
        ({"settings": {"standing": [{"listen": "[::]:9"}]}}, "settings.standing is the chart's"),
        ({"settings": {"state_dir": "/tmp"}}, "settings.state_dir is the chart's"),
        (POOL | PERSISTENT, "persistence is for a lone server"),
        ({"persistence": {"size": "10GiB"}}, "size"),
        ({"settings": {"io": "uring"}}, "needs seccompProfile"),
        ({"etcd": {"urls": ["etcd:2379"]}}, "urls"),
        ({"ports": {"admin": 29500}}, "ports.admin is 29500"),
        ({"ports": {"standing": 29501}}, "ports.admin is 29501"),
        ({"ports": {"firstJob": 28000}}, "past ports.lastJob"),
        ({"tenants": {"vision": {"job_max": 1}}}, "job_max"),
        ({"tenants": {"vision": {"bytes_max": "plenty"}}}, "bytes_max"),
        ({"tenants": {"vision": {"token": "word"}}}, "token"),
        ({"tenants": {"our team": {}}}, "our team"),
        ({"tenants": {"vision": {"token_file": ""}}}, "tenants.vision has no token"),
        ({"tenants": {"operator": {}}}, "would share operator.token"),
        ({"tenants": {"vision": {"tokens": ["eu"]}, "vision.eu": {}}}, "share vision.eu.token"),
        ({"tenants": {"vision": {"tokens": ["b", "b"]}}}, "tokens': items at 0 and 1 are equal"),
        ({"tenants": {"vision": {"tokens": ["a/b"]}}}, "tokens"),
        ({"image": {"digest": "5a5a"}}, "digest"),
        ({"image": {"pullPolicy": "always"}}, "pullPolicy"),
        ({"podLabels": {"app.kubernetes.io/name": "ours"}}, "the chart's to set"),
        ({"podLabels": {"cost-centre": 7}}, "cost-centre"),
        ({"fullnameOverride": "m" * 54}, "fullnameOverride"),
        ({"nameOverride": "Our Store"}, "nameOverride"),
    ],
)
def test_values_that_cannot_work_are_refused(helm, values, complaint):
    template = helm("template", "muster", values=values)
    assert template.returncode != 0
    assert complaint in template.stderr


@pytest.mark.parametrize("has_clients", [True, False])
def test_the_network_policy_needs_no_port_ranges(render, has_clients):
    client, monitor, stranger = ({"podSelector": {"matchLabels": {"is": it}}} for it in "abc")
    peers = {"clients": [client] * has_clients, "monitors": [monitor]}
    release = render({"networkPolicy": {"enabled": True, **peers}, "ports": {"standing": 29500}})
    policy = release["NetworkPolicy", "muster"]
    served = {29500, 29501, *range(20000, 28000)}

    def reached(peer):
        return {port for port in served if admits(policy, peer, port)}

    assert reached(client) == (served if has_clients else set())
    assert reached(monitor) == reached({"podSelector": policy["spec"]["podSelector"]}) == {29501}
    assert not reached(stranger)
    [tester] = policy["spec"]["ingress"][-1]["from"]
    labels = release["Pod", "muster-test"]["metadata"]["labels"]
    assert tester["podSelector"]["matchLabels"].items() <= labels.items()
    assert reached(tester) == served
    # Some plug-ins reject the whole policy for it.
    assert "endPort" not in json.dumps(policy)


def musterd_refusal(directory, settings):
    """Why the server refuses a settings file, or nothing."""
    (directory / "muster.toml").write_text(settings)
    command = [binary("musterd"), "--check", "--config", directory / "muster.toml"]
    check = subprocess.run(command, env=environment(), capture_output=True, text=True)
    return check.stderr if check.returncode == 2 else ""


def schema_keys():
    values = json.loads((CHART / "values.schema.json").read_text())["properties"]
    tenant = values["tenants"]["additionalProperties"]
    return values["settings"]["properties"], tenant["properties"]


def test_the_schema_has_the_keys_that_the_server_has(tmp_path):
    settings, tenant = schema_keys()
    flags = re.findall(r"(?m)^ {6}--([a-z-]+)", run(binary("musterd"), "--help"))
    assert {it.replace("-", "_") for it in flags} - settings.keys() == {"config", "check"}
    keys = [*settings, "misspelt"]
    unknown = [it for it in keys if "not a known key" in musterd_refusal(tmp_path, f"{it} = 1")]
    assert unknown == ["misspelt"]

    _, known = musterd_refusal(tmp_path, "tenants.new.misspelt = 1").split("expected one of")
    # In values, `tokens` is a list of names, and a token itself has no place.
    assert set(re.findall(r"`(\w+)`", known)) - {"token", "tokens"} == tenant.keys() - {"tokens"}


def test_the_schema_refuses_nonsense_and_no_value_that_the_server_takes(helm, tmp_path):
    has_a_form = re.compile(r'"pattern"|/(count|size|duration|switch)"').search
    settings, tenant = (
        {key for key, rule in rules.items() if has_a_form(json.dumps(rule))}
        for rules in schema_keys()
    )
    assert settings >= {"reactors", "memory_max", "job_idle", "standing_reset", "io"}
    assert tenant >= {"jobs_max", "bytes_max"}

    def refused_by_chart(value):
        values = {"settings": dict.fromkeys(settings, value)}
        values["tenants"] = {"new": dict.fromkeys(tenant, value)}
        complaints = helm("template", "muster", values=values).stderr
        return set(re.findall(r"(?:settings|new)[./](\w+)", complaints))

    for value in ("plenty", -1, [1], ""):
        assert refused_by_chart(value) == settings | tenant
    spellings = [0, 1, 45, "45", " 45 ", True, "Off", "yes", "64MiB", "1.5 gb", 1.5, "1h 30m"]
    spellings += ["1.5h", "2days", "EPOLL", "auto", "text", "json", "warn", "TRACE"]
    for value in spellings:
        for key in refused_by_chart(value):
            table = "[tenants.new]\ntoken = 'word'\n" if key in tenant else ""
            assert musterd_refusal(tmp_path, f"{table}{key} = {json.dumps(value)}"), (key, value)


# One token, then two, then only the second.
ROTATION = [{}, {"tokens": ["2.b"]}, {"tokens": ["2.b"], "token_file": ""}]


def test_named_tokens_are_keys_of_the_secret_and_replace_no_pod(render):
    releases = [render({"tenants": {"new": it | {"jobs_max": 0}}}) for it in ROTATION]
    files = [tomllib.loads(it["ConfigMap", "muster"]["data"]["muster.toml"]) for it in releases]
    first, second = (
        {"token_file": "new.token"},
        {"tokens": {"2.b": {"token_file": "new.2.b.token"}}},
    )
    assert [it["tenants"]["new"] for it in files] == [
        it | {"jobs_max": 0} for it in (first, first | second, second)
    ]
    assert all(
        it["StatefulSet", "muster"] == releases[0]["StatefulSet", "muster"] for it in releases
    )


def test_the_chart_has_the_version_of_the_server():
    [version] = re.findall(r'(?m)^version = "(.*)"', (TESTS.parent / "Cargo.toml").read_text())
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
