"""Asks musterd to dial its own port number at each address, and prints those that it refuses.

It must be the root of a network namespace of its own, which has no way out.
"""

import socket
import struct
import subprocess
from pathlib import Path

from harness.job_api import JobApi
from harness.musterd import Musterd
from harness.processes import PATIENCE_SECONDS
from harness.torchrun import eventually

PRIMARY, SECONDARY, ELSEWHERE = "10.7.0.1", "10.7.0.2", "10.8.0.1"
REFUSALS = 'muster_refusals_total{reason="dial_back"}'


def check_in(port, host):
    """As the only rank of a communicator, which is dialled at once."""
    address = struct.pack("<H", socket.AF_INET) + struct.pack(
        ">H4s20x", port, socket.inet_aton(host)
    )
    with socket.create_connection((PRIMARY, port), PATIENCE_SECONDS) as root:
        root.sendall(struct.pack("<QIIii", 0xDEADBEEF, 1, 64, 0, 1) + 2 * address)
        assert root.recv(1) == b""


def is_refused(server, host):
    api, before = JobApi(server), server.metrics()[REFUSALS]
    check_in(api.create(host, networks=["10.0.0.0/8"])["port"], host)

    def has_an_outcome():
        return len(api.call("GET", f"/jobs/{host}/why")["lines"]) > 1

    eventually(has_an_outcome, f"the dial to {host} to be refused or to fail")
    return server.metrics()[REFUSALS] > before


def main():
    commands = [
        "link set lo up",
        "link add near type veth peer name far",
        f"address add {PRIMARY}/24 dev near",
        f"address add {SECONDARY}/24 dev near",
        "link set near up",
    ]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    # With this, being able to bind an address is no sign of having it.
    Path("/proc/sys/net/ipv4/ip_nonlocal_bind").write_text("1")
    with Musterd(io="epoll", listen="0.0.0.0:0") as server:
        print(*(host for host in (PRIMARY, SECONDARY, ELSEWHERE) if is_refused(server, host)))


if __name__ == "__main__":
    main()
