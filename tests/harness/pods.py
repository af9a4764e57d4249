"""Pods' containers as plain processes, with the built binaries for an image."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

from harness.certificates import Authority
from harness.processes import binary

POD_IP = "127.0.0.7"
SCRAPE = """
from urllib.request import Request, urlopen
token = {"Authorization": "Bearer of-metrics"}
print(urlopen(Request("http://127.0.0.1:29501/metrics", headers=token)).read().decode())
"""


class Container:
    """The files, variables and command that a kubelet would give a pod's one container.

    `find(kind, name)` gives the keys of a ConfigMap or a Secret, or None if there is none.
    """

    def __init__(self, pod, find, directory):
        self._pod, self._find = pod, find
        [self.spec] = pod["spec"]["containers"]
        own = Path(tempfile.mkdtemp(dir=directory))
        self.volumes = {}
        for volume in pod["spec"].get("volumes", []):
            claim = volume.get("persistentVolumeClaim")
            path = directory / claim["claimName"] if claim else own / volume["name"]
            path.mkdir(exist_ok=True)
            self.volumes[volume["name"]] = path
            for source in volume.get("projected", {}).get("sources", []):
                for name, text in self._files(source).items():
                    (path / name).write_text(text)
        self.variables = {}
        for variable in self.spec["env"]:
            self.variables[variable["name"]] = self._value(variable)
        self.command = [self.expand(word) for word in self.spec["command"]]

    def expand(self, text):
        """Fills in $(NAME), and moves mount points to where the volumes are."""
        text = re.sub(r"\$\((\w+)\)", lambda name: self.variables[name[1]], text)
        for mount in self.spec.get("volumeMounts", []):
            text = text.replace(mount["mountPath"], str(self.volumes[mount["name"]]))
        return text

    def probe(self, name):
        """Its scheme, port and path."""
        get = self.spec[name]["httpGet"]
        [port] = [it["containerPort"] for it in self.spec["ports"] if it["name"] == get["port"]]
        return get["scheme"].lower(), port, get["path"]

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                section, field, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.+)'\])?", path).groups()
                value = self._pod[section][field]
                return value[key] if key else value
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._find("Secret", name)[key]
        return self.expand(variable["value"])

    def _files(self, source):
        match source:
            case {"configMap": wanted}:
                keys = self._find("ConfigMap", wanted["name"])
            case {"secret": wanted}:
                keys = self._find("Secret", wanted["name"])
            case _:
                # The service account's token, which nothing here reads.
                return {}
        assert keys is not None or wanted.get("optional"), f"the pod would wait for {source}"
        if "items" in wanted:
            return {it["path"]: keys[it["key"]] for it in wanted["items"]}
        return keys or {}


def make_secrets(authority):
    holders = ("operator", "metrics", "vision.eu", "new")
    ours = authority.issue("pod", f"subjectAltName=DNS:localhost,DNS:muster.muster.svc,IP:{POD_IP}")
    paths = zip(("tls.crt", "tls.key", "ca.crt"), (*ours, authority.certificate), strict=True)
    return {
        "muster-tokens": {f"{it}.token": f"of-{it}" for it in holders},
        "muster-tls": {name: Path(path).read_text() for name, path in paths},
    }


class Pod:
    """A workload of a rendered release, started in a sandbox."""

    def __init__(self, sandbox, release, directory, workload=("StatefulSet", "muster"), edits=()):
        """`edits` gives Secrets' keys other contents. None removes a key, or a whole Secret."""
        self.sandbox, self._release, self._directory = sandbox, release, directory
        self.authority = Authority(Path(tempfile.mkdtemp(dir=directory)), workload[1])
        self._secrets = make_secrets(self.authority)
        for name, keys in dict(edits).items():
            secret = self._secrets.pop(name)
            if keys is not None:
                self._secrets[name] = {k: v for k, v in (secret | keys).items() if v is not None}

        self._container = self.beside(release[workload]["spec"]["template"]["spec"])
        self.container = self._container.spec
        self.mount, self.state = self._container.volumes.values()
        path = {"PATH": f"{binary('musterd').parent}:{os.environ['PATH']}"}
        self.variables = path | self._container.variables
        self.process = self.start(self.container["command"])

    def beside(self, spec):
        """The container of a pod that sees the same ConfigMaps and Secrets."""
        pod = {"metadata": {"name": "muster-0", "uid": "0-0"}, "status": {"podIP": POD_IP}}
        return Container(pod | {"spec": spec}, self._find, self._directory)

    def start(self, command):
        return self.sandbox.start(*map(self._container.expand, command), **self.variables)

    def muster(self, *arguments, **variables):
        return json.loads(
            self.sandbox.run("muster", *arguments, "--json", **self.variables | variables)
        )

    def passes(self, probe):
        assert self.process.poll() is None
        scheme, port, path = self._container.probe(probe)
        url = f"{scheme}://{POD_IP}:{port}{path}"
        return self.sandbox.get(url, SSL_CERT_FILE=self.authority.certificate) is not None

    def sample(self, metric, job):
        """The job's value on a server with no TLS, or None."""
        page = self.sandbox.run(sys.executable, "-Sc", SCRAPE, no_proxy="*")
        found = re.search(rf'(?m)^{metric}{{.*job_name="{job}".*}} (.+)$', page)
        return found and float(found[1])

    def _find(self, kind, name):
        return self._secrets.get(name) if kind == "Secret" else self._release[kind, name]["data"]
