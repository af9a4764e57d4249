"""Has more ranks connect than the backlog holds, and prints the counts that their ADDs got.

It must be the root of a network namespace of its own. The argument is the server's driver.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.job_api import JobApi
from harness.musterd import Musterd
from harness.processes import PATIENCE_SECONDS
from harness.pytorch_wire import PING, Connection, Op, encode_field, request

BACKLOG, RANKS = 16, 24


def listen_overflows():
    names, counts = Path("/proc/net/netstat").read_text().splitlines()[:2]
    return int(counts.split()[names.split().index("ListenOverflows")])


def check_in(job):
    rank = Connection(socket.create_connection((job["host"], job["port"]), PATIENCE_SECONDS))
    return int.from_bytes(rank.call(request(Op.ADD, b"count", 1)), "little")


def main(io):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    Path("/proc/sys/net/core/somaxconn").write_text(str(BACKLOG))

    with Musterd("--reactors", "1", io=io) as server, ThreadPoolExecutor(RANKS) as ranks:
        job = JobApi(server).create("job")
        bystander, writer = Connection(server.connect()), Connection(server.connect())
        writer.call(request(Op.SET, b"acknowledged", b"kept"))
        writer.call(PING)
        bystander.socket.sendall(request(Op.WAIT, [b"end"]).encode())
        bystander.call(PING)

        server.process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(server.process.pid, os.WUNTRACED)
            counts = ranks.map(check_in, [job] * RANKS)
            deadline = time.monotonic() + PATIENCE_SECONDS
            while listen_overflows() == 0:
                assert time.monotonic() < deadline, "the backlog never overflowed"
                time.sleep(0.005)
        finally:
            server.process.send_signal(signal.SIGCONT)

        # Those that were dropped are still waiting to try again.
        writer.call(request(Op.SET, b"end", b""))
        assert bystander.read(1) == b"\0"
        print(*sorted(counts))
        assert bystander.call(request(Op.GET, b"acknowledged")) == encode_field(b"kept")
        assert server.metrics()["muster_listen_overflows_total"] > 0


if __name__ == "__main__":
    main(sys.argv[1])
