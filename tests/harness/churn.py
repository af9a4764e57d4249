"""Short leased jobs, one after another, in every protocol and with every kind of ending."""

import contextlib
import json
import random
import socket
import struct

from harness.job_api import JobApi
from harness.processes import PATIENCE_SECONDS
from harness.pytorch_wire import CANCEL_WAIT, PING, Connection, Op, encode_field, request

RELEASED, CANCELED = b"\0", b"\1"


class Launch:
    """One job's connections. Those that a story leaves open are there when the job ends."""

    def __init__(self, job, dice, closing):
        self.job, self.dice, self.closing = job, dice, closing

    def connect(self):
        connected = socket.create_connection((self.job["host"], self.job["port"]), PATIENCE_SECONDS)
        return self.closing.enter_context(connected)

    def stream(self):
        return self.closing.enter_context(self.connect().makefile("rwb"))

    def ranks(self, count):
        ranks = [Connection(self.connect()) for _ in range(count)]
        for rank in ranks:
            self.closing.callback(rank.close)
        return ranks


def send(rank, *requests):
    rank.socket.sendall(b"".join(each.encode() for each in requests))


def say(stream, message):
    stream.write(message)
    stream.flush()


def boot(launch):
    ranks = launch.ranks(launch.job["ranks"])
    value = launch.dice.randbytes(launch.dice.choice([128, 4096, 300_000]))
    for number, rank in enumerate(ranks):
        rank.call(request(Op.ADD, b"init/", 1))
        send(rank, request(Op.SET, b"rank/%d" % number, b"address"), request(Op.WAIT, [b"id"]))
    launch.ranks(1)[0].call(request(Op.SET, b"id", value))
    for rank in ranks:
        assert rank.read(1) == RELEASED
        assert rank.call(request(Op.GET, b"id")) == encode_field(value)
        send(rank, request(Op.BARRIER, b"ready", len(ranks)))
    assert all(rank.read(1) == RELEASED for rank in ranks)


def stuck(launch):
    timed_out, killed, *parked = launch.ranks(launch.job["ranks"])
    for rank in (timed_out, killed, *parked):
        rank.call(request(Op.QUEUE_PUSH, b"work", b"item"))
        send(rank, request(Op.WAIT, [b"never", launch.dice.randbytes(8)]))
    assert timed_out.call(CANCEL_WAIT) == CANCELED
    send(timed_out, request(Op.BARRIER, b"short", 1000))
    killed.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    killed.close()


def refused(launch):
    miscounting, oversized, cut_short, bystander = launch.ranks(4)
    send(miscounting, request(Op.SET, b"text", b"x"), request(Op.ADD, b"text", 1))
    oversized.socket.sendall(bytes([Op.GET]) + encode_field(1 << 40))
    cut_short.socket.sendall(request(Op.SET, b"half", bytes(100_000)).encode()[:-1])
    assert miscounting.read_until_closed() == oversized.read_until_closed() == b""
    assert bystander.call(PING) == PING.encode()[1:]
    browser = launch.stream()
    say(browser, b"GET / HTTP/1.1\r\n\r\n")
    with contextlib.suppress(ConnectionResetError):
        browser.read()
    launch.connect()


def relay(launch):
    link = launch.stream()
    say(link, b"MUSTRLAY" + struct.pack("<IHH", 1, 0, 4) + b"node")
    assert link.read(38)[0] == 0
    joins = b"".join(struct.pack("<BI", 0x84, rank) for rank in range(3))
    parks = [
        struct.pack("<BII", 0x80, wait, clients) + request(Op.WAIT, [key]).encode()
        for wait, clients, key in [(0, 2, b"id"), (1, 1, b"never")]
    ]
    say(link, joins + b"".join(parks) + b"\x86")
    assert link.read(1) == b"\4"
    launch.ranks(1)[0].call(request(Op.SET, b"id", b"value"))
    assert link.read(9) == struct.pack("<BII", 3, 0, 2)


def torch_npu(launch):
    def message(kind, tag, keys, values):
        body = struct.pack("<Bi", kind, tag) + encode_field(keys) + encode_field(values)
        return encode_field(8 + len(body)) + body

    proxy = launch.stream()
    say(proxy, message(5, 1, [b"never"], []) + message(5, 2, [b"id"], []))
    launch.ranks(1)[0].call(request(Op.SET, b"id", b"value"))
    release = message(5, 2, [], [b"\0"])
    assert proxy.read(len(release)) == release


def xgboost(launch):
    def frame(**fields):
        text = json.dumps(fields).encode()
        return struct.pack("<i", len(text)) + text

    magic = struct.pack("<i", 0xFF99)
    port = launch.closing.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    workers = [launch.stream() for _ in range(launch.job["ranks"])]
    for task, worker in enumerate(workers):
        hello = frame(rank=-1, task_id=str(task), world_size=-1)
        say(worker, magic + hello + frame(cmd=1, port=port, error_port=port))
    for worker in workers:
        assert worker.read(4) == magic
        (length,) = struct.unpack("<i", worker.read(4))
        assert json.loads(worker.read(length)) == {"world_size": len(workers)}


def bootstrap(launch):
    listener = launch.closing.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE_SECONDS)
    port = struct.pack(">H", listener.getsockname()[1])
    address = (b"\2\0" + port + socket.inet_aton("127.0.0.1")).ljust(28, b"\0")
    whole, incomplete = (b"mu" + launch.dice.randbytes(6) for _ in range(2))
    for magic, rank in [(incomplete, 0), (whole, 0), (whole, 1)]:
        launch.connect().sendall(magic + struct.pack("<IIii", 1, 64, rank, 2) + address * 2)
    for _ in range(2):
        with listener.accept()[0] as dialled, dialled.makefile("rb") as answer:
            assert answer.read(44) == whole + struct.pack("<II", 1, 28) + address


STORIES = [boot, stuck, refused, relay, torch_npu, xgboost, bootstrap]


def run_job(server, number):
    """Plays story after story as `number` rises. The job has ended, or will once it is idle."""
    api, dice, name = JobApi(server), random.Random(number), f"churn-{number}"
    story = STORIES[number % len(STORIES)]
    # Workers that are training keep their job, and so does a ring that is incomplete.
    ending = "end" if story in (xgboost, bootstrap) else dice.choice(["end", "finish", "expire"])
    # Without a hold, a job on a busy host could expire before its story has connected.
    job = api.create(name, ranks=dice.randint(3, 8), hold={"id": "launcher", "ttl_seconds": 3600})
    with contextlib.ExitStack() as closing:
        story(Launch(job, dice, closing))
        assert api.call("GET", f"/jobs/{name}/why")
        if number % 10 == 0:
            assert server.metrics()["muster_jobs"] > 1
        if ending == "end":
            api.call("DELETE", f"/jobs/{name}")
        elif ending == "finish":
            api.call("DELETE", f"/jobs/{name}/holds/launcher")
        else:
            api.call("PUT", f"/jobs/{name}/holds/launcher", ttl_seconds=1)
