"""Cuts off a host with three ranks, and prints who `why` says has left.

It must be the root of a network namespace of its own. The argument is the server's driver.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from harness.musterd import Musterd
from harness.processes import PATIENCE_SECONDS
from harness.pytorch_wire import PING, Connection, Op, encode_field, request

CLONE_NEWNET = 0x40000000
SERVER, NODE = "192.0.2.1", "192.0.2.2"


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def become_a_node():
    """Moves the calling thread to a new namespace, with a cable to the process's."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    ip(
        f"link add node type veth peer name server netns {os.getpid()}",
        f"address add {NODE}/24 dev node",
        "link set node up",
    )


def api(server, method, path):
    url = f"http://{server.admin.host}:{server.admin.port}/v1/jobs/{path}"
    opener = build_opener(ProxyHandler({}))
    with opener.open(Request(url, method=method), timeout=PATIENCE_SECONDS) as reply:
        return json.load(reply)


def join(address):
    return Connection(socket.create_connection(address, PATIENCE_SECONDS))


def park(rank, key):
    rank.socket.sendall(request(Op.WAIT, [key]).encode())
    rank.call(PING)


def main(io):
    node = ThreadPoolExecutor(1)
    node.submit(become_a_node).result()
    ip("link set lo up", f"address add {SERVER}/24 dev server", "link set server up")
    # What finds out a host that has a reply on its way. The default takes 15 minutes.
    Path("/proc/sys/net/ipv4/tcp_retries2").write_text("3")

    with Musterd("--keepalive", "4s", "--reactors", "2", io=io, listen=f"{SERVER}:0") as server:
        job = (SERVER, api(server, "PUT", "job")["port"])
        bystander, writer, survivor = join(server.address), join(server.address), join(job)
        park(bystander, b"end")
        idle, parked, answered = (node.submit(join, job).result() for _ in range(3))
        idle.call(request(Op.SET, b"acknowledged", b"kept"))
        idle.call(PING)
        park(parked, b"never")
        park(answered, b"soon")

        node.submit(ip, "address flush dev node").result()
        survivor.call(request(Op.SET, b"soon", b""))
        server.await_metric("muster_connections", 3)

        assert server.metrics()["muster_waiters"] == 1
        assert survivor.call(request(Op.GET, b"acknowledged")) == encode_field(b"kept")
        # It has been quiet for longer than the host that was given up on.
        writer.call(request(Op.SET, b"end", b""))
        assert bystander.read(1) == b"\0"
        for gone in api(server, "GET", "job/why")["disconnected"]:
            print(gone["host"], gone["how"], gone["count"])


if __name__ == "__main__":
    main(sys.argv[1])
