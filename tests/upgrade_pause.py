"""Measures how long upgrades pause a server that has many parked ranks and a running PyTorch job.

It fails if a connection or a key is lost, or if a pause reaches half a second.
"""

import argparse
import contextlib
import os
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.musterd import DRIVERS
from harness.processes import PATIENCE_SECONDS
from harness.pytorch_wire import PING, VALIDATE, Op, encode_field, request
from harness.upgrading import Upgradable, await_true, connect, running_job

PAUSE_SECONDS_MAX = 0.5
PING_SECONDS = 0.001
STOP_WAITING = b"\0"


def key_and_value(rank):
    return b"/address/%d" % rank, b"%064d" % rank


@contextlib.contextmanager
def parked_ranks(server, address, count):
    """Each has set a key and waits for another. On exit each must be woken, and read its own."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            ranks.append(stack.enter_context(socket.create_connection(address, PATIENCE_SECONDS)))
            said = [VALIDATE, request(Op.SET, *key_and_value(rank)), request(Op.WAIT, [b"/go"])]
            ranks[-1].sendall(b"".join(it.encode() for it in said))
        await_true(lambda: server.metrics()["muster_waiters"] >= count)
        yield
        with connect(address) as starter:
            starter.call(request(Op.SET, b"/go", b""))
        for rank, connection in enumerate(ranks):
            assert connection.recv(1) == STOP_WAITING
            key, value = key_and_value(rank)
            connection.sendall(request(Op.GET, key).encode())
            assert connection.recv(1024) == encode_field(value)


@contextlib.contextmanager
def stored_keys(address, count):
    """On exit all must still be there."""
    pairs = [key_and_value(number) for number in range(count)]
    with connect(address) as owner:
        for pair in pairs:
            owner.call(request(Op.SET, *pair))
        owner.call(PING)
        yield
        for key, value in pairs:
            assert owner.call(request(Op.GET, key)) == encode_field(value)


def worst_round_trip(connection, stop):
    worst = 0
    while not stop.wait(PING_SECONDS):
        sent = time.monotonic()
        connection.call(PING)
        worst = max(worst, time.monotonic() - sent)
    return worst


def measure(server, ranks, keys, upgrades):
    """Returns, for each upgrade, the worst round trip in either job and the server's own report."""
    crowd, training, results = server.lease("crowd"), server.lease("training"), []
    with (
        running_job(training, world_size=2) as see_progress,
        parked_ranks(server, crowd, ranks),
        stored_keys(server.lease("keys"), keys),
        connect(crowd) as in_crowd,
        connect(training) as in_training,
        ThreadPoolExecutor() as pool,
    ):
        see_progress()
        for _ in range(upgrades):
            stop = threading.Event()
            pingers = [pool.submit(worst_round_trip, it, stop) for it in (in_crowd, in_training)]
            try:
                report = server.upgrade()
                see_progress()
            finally:
                stop.set()
            results.append((max(pinger.result() for pinger in pingers), report))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("musterd", type=Path, help="the server's binary")
    parser.add_argument("muster", type=Path, help="the command's binary")
    parser.add_argument("--io", choices=DRIVERS, default=DRIVERS[0])
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--keys", type=int, default=400_000, help="in a job of their own")
    parser.add_argument("--upgrades", type=int, default=5)
    parser.add_argument("--log", default=os.devnull, help="where the server's log goes")
    arguments = parser.parse_args()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    programs = {"program": arguments.musterd.resolve(), "muster": arguments.muster.resolve()}
    with (
        open(arguments.log, "w") as log,
        contextlib.redirect_stderr(log),
        Upgradable(io=arguments.io, **programs) as server,
    ):
        results = measure(server, arguments.ranks, arguments.keys, arguments.upgrades)
    for pause, report in results:
        print(
            f"worst round trip {pause * 1e3:.0f} ms; the server reports"
            f" {report['pause_seconds'] * 1e3:.0f} ms and {report['connections']} connections"
        )
    print("nothing was lost")
    return 0 if all(pause < PAUSE_SECONDS_MAX for pause, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
