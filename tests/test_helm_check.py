"""The chart's hook, which stops a change with which no server would start."""

import pytest

from harness.chart import EVERYTHING, HOOK, PERSISTENT, POOL, annotation
from harness.pods import Pod
from harness.processes import PATIENCE_SECONDS

pytest_plugins = ["harness.chart"]

TENANT = {"tenants": {"new": {}}}
TLS = {"tls": {"secret": "muster-tls"}}


def hooks_pass(sandbox, release, directory, event="pre-upgrade", edits=()):
    """Runs an event's hooks in Helm's order. Each sees earlier hooks, and none of the release."""
    hooks = [key for key, it in release.items() if event in annotation(it, HOOK).split(",")]
    hooks.sort(key=lambda key: int(annotation(release[key], f"{HOOK}-weight", 0)))
    created = {}
    for key in hooks:
        created[key] = release[key]
        if key[0] == "Job":
            pod = Pod(sandbox, created, directory, key, edits)
            if pod.process.wait(PATIENCE_SECONDS) != 0:
                return False
    return True


@pytest.mark.parametrize(
    ("values", "edits", "complaint"),
    [
        ({"settings": {"keepalive": "1s"}}, {}, "for keepalive"),
        ({"settings": {"value_bytes_max": "1GiB"}}, {}, "past request_bytes_max"),
        ({"tenants": {"new": {"networks": ["10.2.0.0/33"]}}}, {}, "is not a network"),
        ({"tenants": {"speech": {}}}, {}, "token_file cannot be read"),
        (TENANT, {"muster-tokens": {"new.token": "\n"}}, "token is not usable"),
        (TENANT, {"muster-tokens": {"new.token": "of-operator"}}, "the same token"),
        ({}, {"muster-tokens": {"metrics.token": None}}, "metrics_token_file cannot be read"),
        ({}, {"muster-tokens": None}, "operator_token_file cannot be read"),
        (TLS, {"muster-tls": {"tls.key": "words"}}, "not usable as tls_key"),
        (TLS, {"muster-tls": None}, "not usable as tls_cert"),
        (TLS | {"tenants": {"new": {"client_ca": "new.crt"}}}, {}, "not usable as client_ca"),
        (POOL, {"muster-tls": {"ca.crt": "words"}}, "not usable as pool_ca"),
        # The server would start, and then stop with no drain.
        ({"tls": POOL["tls"]}, {"muster-tls": {"ca.crt": None}}, "tls.admin needs ca.crt"),
    ],
)
def test_a_hook_stops_an_upgrade_that_would_break_the_server(
    render, sandbox, tmp_path, capfd, values, edits, complaint
):
    assert not hooks_pass(sandbox, render(values), tmp_path, edits=edits)
    assert complaint in capfd.readouterr().err


@pytest.mark.parametrize("event", ["pre-install", "pre-rollback"])
def test_the_hook_guards_installs_and_rollbacks_too(render, sandbox, tmp_path, event):
    assert not hooks_pass(sandbox, render({"tenants": {"speech": {}}}), tmp_path, event)


@pytest.mark.parametrize(
    "values",
    [{}, EVERYTHING, POOL, PERSISTENT],
    ids=["default", "everything", "pool", "persistent"],
)
def test_the_hook_passes_good_values_on_a_host_that_falls_short(
    render, sandbox, tmp_path, capfd, values
):
    settings = values.get("settings", {}) | {"expect_ranks": 4_000_000_000}
    assert hooks_pass(sandbox, render(values | {"settings": settings}), tmp_path)
    assert "SHORT" in capfd.readouterr().out


def test_the_hooks_pod_starts_as_a_server_does_and_is_not_taken_for_one(render):
    release = render(EVERYTHING)
    server, hook = (
        release[key]["spec"]["template"]
        for key in [("StatefulSet", "muster"), ("Job", "muster-check")]
    )
    for key in ("securityContext", "imagePullSecrets", "nodeSelector", "tolerations"):
        assert hook["spec"][key] == server["spec"][key]
    for key in ("image", "imagePullPolicy", "securityContext", "env"):
        assert hook["spec"]["containers"][0][key] == server["spec"]["containers"][0][key]
    selector = release["Service", "muster"]["spec"]["selector"]
    assert not selector.items() <= hook["metadata"]["labels"].items()
