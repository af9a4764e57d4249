"""Stands in for a cluster's scheduler, kubelet and DNS, for the pods of one namespace.

Each pod's command runs on a host of its own, and the control plane is told how it does. Images,
limits, security contexts and network policies have no effect.
"""

import contextlib
import http.client
import signal
import time

from harness.hosts import Hosts
from harness.kubernetes import NODE
from harness.pods import Container
from harness.torchrun import eventually


class RunningPod:
    def __init__(self, manifest, host, container):
        self.manifest, self.host, self.container = manifest, host, container
        self.name = manifest["metadata"]["name"]
        self.process = host.start(*container.command, **container.variables)
        self.pre_stop = None
        self.reported = None

    def status(self):
        phase = {None: "Running", 0: "Succeeded"}.get(self.process.status, "Failed")
        is_ready = phase == "Running" and self._passes_probe()
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        return {"phase": phase, "podIP": self.host.address, "conditions": conditions}

    def stop(self):
        """Takes the next step in stopping, if the last has ended."""
        hook = self.container.spec.get("lifecycle", {}).get("preStop")
        if hook and not self.pre_stop:
            self.pre_stop = self.host.start(*hook["exec"]["command"], **self.container.variables)
        if not hook or self.pre_stop.status is not None:
            self.process.kill(signal.SIGTERM)

    def _passes_probe(self):
        if "readinessProbe" not in self.container.spec:
            return True
        _, port, path = self.container.probe("readinessProbe")
        probe = http.client.HTTPConnection(self.host.address, port)
        with contextlib.suppress(OSError), contextlib.closing(probe):
            probe.sock = self.host.connect(self.host.address, port)
            probe.request("GET", path)
            return probe.getresponse().status == 200
        return False


class Node(Hosts):
    """It acts only during `until` and `helm`. The hosts node0 and etcd are left to the test."""

    def __init__(self, directory, namespace):
        super().__init__(directory)
        self.namespace = namespace
        # All that have run, by uid and in that order.
        self.pods = {}
        self.names = {}
        self._free = ["store0", "store1", "store2", "store", "node1", "node2", "stranger"]

    def until(self, look, what):
        def after_a_turn():
            time.sleep(0.05)
            for pod in self.namespace.list("pods"):
                self._tend(pod)
            self._publish_names()
            return look()

        return eventually(after_a_turn, what)

    def helm(self, *arguments):
        """Returns the process, once it has ended."""
        helm = self.namespace.start("helm", *arguments)
        self.until(lambda: helm.status is not None, f"helm {arguments} to end")
        return helm

    def latest(self, prefix):
        """The last pod to start whose name begins so."""
        return [pod for pod in self.pods.values() if pod.name.startswith(prefix)][-1]

    def _tend(self, manifest):
        uid, path = manifest["metadata"]["uid"], f"pods/{manifest['metadata']['name']}"
        if uid not in self.pods:
            binding = {"metadata": {"name": manifest["metadata"]["name"]}, "target": {"name": NODE}}
            self.namespace.call("POST", f"{path}/binding", binding)
            host = self[self._free.pop(0)]
            manifest["status"]["podIP"] = host.address
            container = Container(manifest, self.namespace.keys_of, self.home)
            self.pods[uid] = RunningPod(manifest, host, container)
        pod, is_deleted = self.pods[uid], "deletionTimestamp" in manifest["metadata"]
        if is_deleted and pod.process.status is None:
            pod.stop()
        status = pod.status()
        has_ended = status["phase"] != "Running"
        if status != pod.reported:
            pod.reported = status
            self.namespace.call("PATCH", f"{path}/status", {"status": status})
            self._free += [pod.host.name] * has_ended
        # The control plane itself removes a pod that had ended before it was deleted.
        if is_deleted and has_ended and pod.pre_stop:
            self.namespace.call("DELETE", path, {"gracePeriodSeconds": 0})

    def _publish_names(self):
        """A Service's name leads straight to its first ready pod."""
        names = {"localhost": "127.0.0.1"} | self.addresses
        for endpoints in self.namespace.list("endpointslices"):
            service = endpoints["metadata"]["labels"]["kubernetes.io/service-name"]
            service = f"{service}.{self.namespace.name}.svc"
            for endpoint in endpoints["endpoints"] or []:
                if endpoint["conditions"]["ready"]:
                    names.setdefault(service, endpoint["addresses"][0])
                    if "hostname" in endpoint:
                        names[f"{endpoint['hostname']}.{service}"] = endpoint["addresses"][0]
        table = "".join(f"{address} {name}\n" for name, address in names.items())
        if table != self.table.read_text():
            self.table.write_text(table)
        self.names = names
