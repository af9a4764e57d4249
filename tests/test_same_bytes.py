"""musterd and PyTorch's own server give the same replies to random requests."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest

from harness.cluster import Cluster
from harness.musterd import DRIVERS, PLACEMENTS, Musterd
from harness.pytorch_wire import Connection, Op, request
from harness.random_script import random_script
from harness.replay import Send, assert_same_replies

STEPS = 3000


def test_a_random_script_gets_the_same_bytes(seed, stock, musterd, placement):
    print(f"to repeat: tests/run -k same_bytes --seeds {seed}:{seed + 1}")
    assert_same_replies(random_script(seed, STEPS), stock, musterd)

    metrics = musterd.metrics()
    served = [metrics[f'muster_reactor_requests_total{{reactor="{index}"}}'] for index in (0, 1)]
    assert all(served) == (placement == PLACEMENTS["spread"])


def test_a_random_script_gets_the_same_bytes_through_two_relays(seed, stock):
    io = DRIVERS[seed % len(DRIVERS)]
    with Musterd(*PLACEMENTS["spread"], io=io) as server, Cluster(server) as cluster:
        relays = [cluster.relay(host, "--relay-only") for host in ("node-a", "node-b")]
        witnesses = [relay.rank() for relay in relays]
        turns = itertools.cycle(relays)

        def await_both_links():
            # A relay closes a connection without waiting for the server to hear of that.
            for witness in witnesses:
                witness.call(request(Op.GETNUMKEYS))

        subject = SimpleNamespace(connect=lambda: next(turns).connect())
        script = random_script(seed, STEPS)
        assert_same_replies(script, stock, subject, after_close=await_both_links)


def test_an_item_passes_over_a_waiter_that_still_lacks_another_key(stock):
    with Musterd(io="epoll") as ours:
        for server in (stock, ours):
            lacking, consumer, producer = ranks = [Connection(server.connect()) for _ in range(3)]
            for rank, keys in ((lacking, [b"/queue", b"/other"]), (consumer, [b"/queue"])):
                rank.socket.sendall(request(Op.WAIT, keys).encode())
                rank.call(request(Op.GETNUMKEYS))
            producer.call(request(Op.QUEUE_PUSH, b"/queue", b"item"))
            assert consumer.read(1) == b"\0"
            producer.call(request(Op.SET, b"/other", b""))
            assert lacking.read(1) == b"\0"
            for rank in ranks:
                rank.close()


def test_a_script_has_every_request_and_splits_and_releases():
    sends = [step for step in random_script(0, STEPS) if isinstance(step, Send)]
    # Every connection opens with VALIDATE.
    assert {Op.VALIDATE} | {each.op for step in sends for each in step.requests} == set(Op)
    assert {step.requests[-1].op for step in sends if step.parks} == {Op.WAIT, Op.BARRIER}
    assert any(len(step.releases) > 1 for step in sends)
    assert any(step.cuts for step in sends)


def test_a_planted_difference_is_caught(stock):
    with Musterd(io="epoll") as server, contextlib.closing(Connection(server.connect())) as planter:
        planter.call(request(Op.ADD, b"/planted", 1))
        with pytest.raises(AssertionError, match="replies differ at step"):
            assert_same_replies(random_script(0, STEPS), stock, server)
