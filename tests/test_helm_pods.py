"""The chart's pods, run as a kubelet would run them: they serve, drain and keep their jobs."""

import json
import signal
import socket

from harness.chart import EVERYTHING, HOOK, PERSISTENT, POOL, admits, annotation
from harness.pods import POD_IP, Pod
from harness.processes import DIE_WITH_PARENT, PATIENCE_SECONDS, binary
from harness.torchrun import eventually

pytest_plugins = ["harness.chart"]


def serve_a_job_then_stop(pod, token):
    eventually(lambda: pod.passes("readinessProbe"), "the pod to be ready")
    job = pod.muster("job", "create", "train", MUSTER_TOKEN=token)
    assert job["host"] == POD_IP
    pod.sandbox.run(binary("bench"), "--ranks", 8, "--target", f"{POD_IP}:{job['port']}")

    hook = pod.start(pod.container["lifecycle"]["preStop"]["exec"]["command"])
    eventually(lambda: not pod.passes("readinessProbe"), "the pod to drain")
    assert pod.passes("livenessProbe")
    assert hook.poll() is None
    pod.muster("job", "end", "train")
    assert hook.wait(PATIENCE_SECONDS) == 0
    pod.process.terminate()
    assert pod.process.wait(PATIENCE_SECONDS) == 0
    return job


def test_the_default_release_serves_and_drains(render, sandbox, tmp_path):
    release = render({})
    lasting = {kind for (kind, _), it in release.items() if not annotation(it, HOOK)}
    assert lasting == {"ConfigMap", "Service", "StatefulSet"}
    assert release["Service", "muster"]["spec"]["publishNotReadyAddresses"]
    assert 'listen = "127.0.0.1:29500"' in release["ConfigMap", "muster"]["data"]["muster.toml"]
    serve_a_job_then_stop(Pod(sandbox, release, tmp_path), "of-operator")


def test_a_release_with_every_option_serves_and_drains(render, sandbox, tmp_path):
    release = render(EVERYTHING)
    job = serve_a_job_then_stop(Pod(sandbox, release, tmp_path), "of-vision.eu")
    assert job["tenant"] == "vision.eu"
    assert "jobs_max = 0" in release["ConfigMap", "muster"]["data"]["muster.toml"]

    policy = release["NetworkPolicy", "muster"]
    [client] = policy["spec"]["ingress"][0]["from"]
    assert 'listen = "[::]:9500"' in release["ConfigMap", "muster"]["data"]["muster.toml"]
    assert admits(policy, client, 9500)
    assert admits(policy, client, job["port"])
    [scrape] = release["ServiceMonitor", "muster"]["spec"]["endpoints"]
    key = scrape["authorization"]["credentials"]["key"]
    assert f'metrics_token_file = "{key}"' in release["ConfigMap", "muster"]["data"]["muster.toml"]
    wanted = release["ServiceMonitor", "muster"]["spec"]["selector"]["matchLabels"].items()
    services = [it["metadata"] for (kind, _), it in release.items() if kind == "Service"]
    assert [it["name"] for it in services if wanted <= it["labels"].items()] == ["muster-pods"]
    [group] = release["PrometheusRule", "muster"]["spec"]["groups"]
    assert group["rules"][0]["alert"] == "MusterServerDown"


def test_a_pod_of_a_pool_is_ready_once_it_has_reached_etcd(render, sandbox, tmp_path):
    release = render(POOL)
    pod = Pod(sandbox, release, tmp_path)
    eventually(lambda: pod.passes("livenessProbe"), "the pod to start")
    assert not pod.passes("readinessProbe")
    assert pod.variables["MUSTER_ADVERTISE_ADMIN"] == "muster-0.muster-pods.muster.svc:29501"

    sandbox.start_etcd(tmp_path)
    serve_a_job_then_stop(pod, "of-operator")
    assert ("PodDisruptionBudget", "muster") in release
    assert not release["Service", "muster"]["spec"]["publishNotReadyAddresses"]


def start_a_relayed_job(pod):
    eventually(lambda: pod.passes("readinessProbe"), "the pod to be ready")
    pod.start(["muster", "run", "--job=train", "--", *DIE_WITH_PARENT, "sleep", "infinity"])
    eventually(lambda: pod.sample("muster_job_protected", "train") == 1, "a journal")
    assert any(path.is_file() for path in pod.state.rglob("*"))
    return pod.muster("job", "show", "train")


def assert_comes_back(pod, job):
    eventually(lambda: pod.passes("readinessProbe"), "the pod to be ready")
    eventually(lambda: pod.sample("muster_job_connections", "train") == 1, "the relay to return")
    found = pod.muster("job", "show", "train")
    assert all(found[key] == job[key] for key in ("id", "host", "port")), found


def test_a_relayed_job_outlasts_the_container_by_default(render, sandbox, tmp_path):
    pod = Pod(sandbox, render({}), tmp_path)
    job = start_a_relayed_job(pod)
    pod.process.kill()
    pod.process.wait()
    pod.process = pod.start(pod.container["command"])
    assert_comes_back(pod, job)


def test_a_relayed_job_outlasts_the_pod_and_its_address_with_persistence(render, sandbox, tmp_path):
    release = render(PERSISTENT | {"drainSeconds": 1})
    name, hosts = "muster-0.muster-pods.muster.svc", tmp_path / "hosts"
    others = f"127.0.0.1 localhost {socket.gethostname()}\n"
    hosts.write_text(f"{others}127.0.0.8 {name}\n")
    sandbox.run("mount", "--no-mtab", "--bind", hosts, "/etc/hosts")
    pod = Pod(sandbox, release, tmp_path)
    job = start_a_relayed_job(pod)
    assert job["host"] == name

    # The drain gives up by itself, while the kubelet still has time for a clean stop.
    spec = release["StatefulSet", "muster"]["spec"]["template"]["spec"]
    hook = pod.start(pod.container["lifecycle"]["preStop"]["exec"]["command"])
    assert hook.wait(spec["terminationGracePeriodSeconds"] / 2) == 8
    pod.process.terminate()
    assert pod.process.wait(PATIENCE_SECONDS) == 0

    sandbox.run("ip", "route", "add", "unreachable", "127.0.0.8", "table", "local")
    hosts.write_text(f"{others}{POD_IP} {name}\n")
    assert_comes_back(Pod(sandbox, release, tmp_path), job)


def test_nodes_outside_the_cluster_get_an_address_also_with_persistence(render, sandbox, tmp_path):
    pod = Pod(sandbox, render(PERSISTENT | {"hostNetwork": True}), tmp_path)
    assert serve_a_job_then_stop(pod, "of-operator")["host"] == POD_IP


def test_a_tenants_job_admits_ranks_with_no_launcher_once_networks_does(render, sandbox, tmp_path):
    pod = Pod(sandbox, render({"tenants": {"new": {}}}), tmp_path)
    eventually(lambda: pod.passes("readinessProbe"), "the pod to be ready")
    job = pod.muster("job", "create", "train", MUSTER_TOKEN="of-new")
    ranks = [binary("bench"), "--ranks", 2, "--target", f"{POD_IP}:{job['port']}"]
    assert sandbox.attempt(*ranks).returncode != 0
    assert "no live launch" in json.dumps(pod.muster("why", "train"))

    release = render({"tenants": {"new": {"networks": ["10.2.0.0/16", "127.0.0.0/8"]}}})
    (pod.mount / "muster.toml").write_text(release["ConfigMap", "muster"]["data"]["muster.toml"])
    pod.process.send_signal(signal.SIGHUP)
    sandbox.await_success(pod.process, *ranks)


def test_helm_test_passes_over_https_and_fails_without_the_job_ports(render, sandbox, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text(f"127.0.0.1 localhost muster.muster.svc {socket.gethostname()}\n")
    sandbox.run("mount", "--no-mtab", "--bind", hosts, "/etc/hosts")
    release = render(EVERYTHING)
    server = Pod(sandbox, release, tmp_path)
    eventually(lambda: server.passes("readinessProbe"), "the pod to be ready")
    test = server.beside(release["Pod", "muster-test"]["spec"])
    variables = test.variables | {"PATH": server.variables["PATH"]}
    assert {it.name for it in test.volumes["config"].iterdir()} == {"operator.token", "ca.crt"}
    assert f"A job at {POD_IP}:90" in sandbox.run(*test.command, **variables)

    sandbox.run("ip", "route", "add", "unreachable", POD_IP, "table", "local")
    variables |= {"MUSTER_LAUNCH_ID": "second", "MUSTER_RETRY_FOR": "1"}
    blocked = sandbox.attempt(*test.command, **variables)
    assert blocked.returncode != 0
    assert f"cannot link to {POD_IP}" in blocked.stderr
