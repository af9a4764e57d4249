"""A real Kubernetes control plane, on a host of its own: etcd, the API server and controllers.

It has no scheduler and no kubelet, which would change the machine's settings. `Node` in
harness/kubernetes_node.py stands in for both.
"""

import base64
import contextlib
import http.client
import json
import ssl
import uuid

from harness import environments
from harness.certificates import Authority
from harness.hosts import Hosts
from harness.torchrun import eventually

PORT = 6443
CONTROLLERS = [
    *("statefulset", "job", "endpointslice", "garbagecollector", "pvc-protection"),
    *("serviceaccount", "root-ca-cert-publisher"),
]
NODE = "only"
GROUPS = {
    "jobs": "apis/batch/v1",
    "statefulsets": "apis/apps/v1",
    "endpointslices": "apis/discovery.k8s.io/v1",
}


class ControlPlane(Hosts):
    def __enter__(self):
        super().__enter__()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        self.host = self["etcd"]
        programs = environments.install("kubernetes") / "bin"
        self.variables["PATH"] += f":{programs}:{environments.install('helm') / 'bin'}"
        authority = Authority(self.home, "kubernetes")
        certificate, key = authority.issue("api", "subjectAltName=IP:127.0.0.1")
        self._tls = ssl.create_default_context(cafile=authority.certificate)
        (self.home / "tokens.csv").write_text("admin,admin,1,system:masters\n")
        server = {"server": f"https://127.0.0.1:{PORT}"}
        server["certificate-authority"] = authority.certificate
        settings = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.variables["KUBECONFIG"] = kubeconfig = self.home / "kubeconfig"
        kubeconfig.write_text(json.dumps(settings))
        kubeconfig.chmod(0o600)

        self.host.start(environments.install("etcd") / "usr/bin/etcd", "--data-dir=/run/etcd")
        api = self.host.start(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--advertise-address={self.host.address}", f"--secure-port={PORT}"),
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://127.0.0.1",
            f"--token-auth-file={self.home / 'tokens.csv'}",
            "--service-cluster-ip-range=10.96.0.0/16",
        )

        def is_ready():
            with contextlib.suppress(OSError):
                return self._request("GET", "readyz")[0] == 200

        api.until(is_ready, "the API server is ready")
        self.host.start(
            *("kube-controller-manager", f"--kubeconfig={kubeconfig}"),
            *(f"--controllers={','.join(CONTROLLERS)}", "--leader-elect=false", "--secure-port=0"),
        )
        self.call("POST", "api/v1/nodes", {"metadata": {"name": NODE}})

    def _request(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": "Bearer admin", "Content-Type": f"application/{kind}"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as api:
            plain = self.host.connect("127.0.0.1", PORT)
            api.sock = self._tls.wrap_socket(plain, server_hostname="127.0.0.1")
            api.request(method, f"/{path}", body and json.dumps(body), headers)
            response = api.getresponse()
            return response.status, response.read().decode()

    def call(self, method, path, body=None):
        """The reply, or None if there is no such object."""
        status, text = self._request(method, path, body)
        assert status < 300 or status == 404, text
        return None if status == 404 else json.loads(text)


class Namespace:
    """A fresh one, which refuses pods that do not meet that Pod Security level."""

    def __init__(self, plane, level, name=None):
        self._plane = plane
        self.name = name or f"test-{uuid.uuid4().hex[:8]}"
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        plane.call("POST", "api/v1/namespaces", {"metadata": metadata})
        needs = ["serviceaccounts/default", "configmaps/kube-root-ca.crt"]
        eventually(lambda: all(self.call("GET", it) for it in needs), "what every pod needs")

    def call(self, method, path, body=None):
        group = GROUPS.get(path.split("/")[0], "api/v1")
        path = f"{group}/namespaces/{self.name}/{path}?fieldValidation=Strict"
        return self._plane.call(method, path, body)

    def list(self, resource):
        return self.call("GET", resource)["items"]

    def add_secret(self, name, keys):
        self.call("POST", "secrets", {"metadata": {"name": name}, "stringData": keys})

    def keys_of(self, kind, name):
        """Of a ConfigMap or a Secret, or None if there is none."""
        found = self.call("GET", f"{kind.lower()}s/{name}")
        if found and kind == "Secret":
            return {key: base64.b64decode(text).decode() for key, text in found["data"].items()}
        return found and found["data"]

    def start(self, program, *arguments):
        """Starts helm or kubectl."""
        return self._plane.host.start(program, f"--namespace={self.name}", *arguments)
