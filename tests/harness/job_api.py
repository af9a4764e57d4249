"""The job API and a leased job's keys, seen without the clients under test."""

import contextlib
import http.client
import json
import socket

from harness.processes import PATIENCE_SECONDS
from harness.pytorch_wire import Connection, Op, request


class JobApi:
    def __init__(self, server, token=None, tls=None):
        self.address = server.admin
        self.endpoint = f"{server.admin.host}:{server.admin.port}"
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tls = tls

    def call(self, method, path, **body):
        if self._tls:
            admin = http.client.HTTPSConnection(*self.address, context=self._tls)
        else:
            admin = http.client.HTTPConnection(*self.address)
        admin.timeout = PATIENCE_SECONDS
        with contextlib.closing(admin):
            admin.request(method, f"/v1{path}", json.dumps(body) if body else None, self._headers)
            response = admin.getresponse()
            reply = json.load(response)
        assert response.status in (200, 201), reply
        return reply

    def create(self, name, **fields):
        return self.call("PUT", f"/jobs/{name}", **fields)

    def leased(self):
        """The live leased jobs, by name."""
        jobs = self.call("GET", "/jobs")["jobs"]
        return {job["name"]: job for job in jobs if job["kind"] == "leased"}


def list_keys(job):
    """The raw reply to LIST_KEYS, in which each key can be searched for."""
    connected = socket.create_connection((job["host"], job["port"]), PATIENCE_SECONDS)
    with contextlib.closing(Connection(connected)) as connection:
        return connection.call(request(Op.LIST_KEYS))
