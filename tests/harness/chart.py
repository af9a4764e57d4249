"""The Helm chart, rendered and checked against Kubernetes' schemas.

A test module gets the fixtures with `pytest_plugins = ["harness.chart"]`.
"""

import json
import subprocess

import pytest

from harness import environments
from harness.processes import PROGRAMS, run
from harness.sandbox import DEPLOY, ETCD

CHART = DEPLOY / "helm/muster"
HOOK = "helm.sh/hook"
DIGEST = "sha256:" + "5a" * 32

EVERYTHING = {
    "image": {"tag": "7", "pullPolicy": "Always", "pullSecrets": ["registry"]},
    "tenants": {
        # bench has no launcher, so only a network admits it.
        "vision.eu": {"keys_max": 10_000_000, "bytes_max": "4GiB", "networks": ["127.0.0.0/8"]},
        "new": {"jobs_max": 0},
    },
    "settings": {"request_keys_max": 2_000_000, "standing_reset": False},
    "listenHost": "[::]",
    "ports": {"standing": 9500, "admin": 9501, "firstJob": 9000, "lastJob": 9099},
    "tls": {"secret": "muster-tls", "admin": True},
    "seccompProfile": "muster.json",
    "sysctls": {"net.core.somaxconn": 65535},
    "monitoring": {
        "serviceMonitor": True,
        "rules": (DEPLOY / "prometheus/muster-alerts.yml").read_text(),
        "labels": {"release": "prometheus"},
    },
    "networkPolicy": {"enabled": True},
    "podLabels": {"cost-centre": "7"},
    "podAnnotations": {"team": "platform"},
    "priorityClassName": "critical",
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"key": "infrastructure", "operator": "Exists"}],
}
POOL = {
    "replicas": 3,
    "etcd": {"urls": [ETCD]},
    "hostNetwork": True,
    "tls": EVERYTHING["tls"],
}
PERSISTENT = {"persistence": {"enabled": True}}


@pytest.fixture(scope="module")
def helm():
    program = environments.install("helm") / "bin/helm"

    def helm(*arguments, values):
        command = [program, *arguments, CHART, "--namespace=muster", "--values=-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)

    return helm


def read_manifests(*paths):
    python = environments.python("kubernetes-schemas")
    return json.loads(run(python, PROGRAMS / "read_manifests.py", *paths))


@pytest.fixture
def render(helm, tmp_path):
    def render(values, name="muster"):
        lint = helm("lint", "--strict", values=values)
        assert lint.returncode == 0, lint.stdout + lint.stderr
        template = helm("template", name, values=values)
        assert template.returncode == 0, template.stderr
        (tmp_path / "release.yaml").write_text(template.stdout)
        objects = read_manifests(tmp_path / "release.yaml")
        return {(it["kind"], it["metadata"]["name"]): it for it in objects}

    return render


def annotation(manifest, name, default=""):
    return manifest["metadata"].get("annotations", {}).get(name, default)


def admits(policy, peer, port):
    """As a network plug-in that ignores endPort decides it."""
    rules = [it for it in policy["spec"]["ingress"] if not it.get("from") or peer in it["from"]]
    return any(not it.get("ports") or port in [p["port"] for p in it["ports"]] for it in rules)
