"""Every method of the current PyTorch's TCPStore, against musterd, directly and through a relay."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed import DistError, DistStoreError, PrefixStore, QueueEmptyError, TCPStore

from harness.cluster import Cluster
from harness.musterd import DRIVERS, PLACEMENTS, Musterd
from harness.processes import NO_DNS, PATIENCE_SECONDS

PATIENT = timedelta(seconds=PATIENCE_SECONDS)
# Only for waits that nothing will ever release.
BRIEF = timedelta(milliseconds=20)


def connect(server, **options):
    return TCPStore(*server.address, is_master=False, timeout=PATIENT, **options)


@pytest.fixture(autouse=True)
def no_dns():
    with mock.patch.dict(os.environ, NO_DNS):
        yield


@pytest.fixture(params=[*(f"{io}-{at}" for io in DRIVERS for at in PLACEMENTS), "uring-relayed"])
def musterd(request):
    io, route = request.param.split("-")
    with Musterd(*PLACEMENTS.get(route, ()), io=io) as server, Cluster(server) as cluster:
        if route == "relayed":
            server.address = cluster.relay("node-a", "--relay-only").address
        yield server


@pytest.fixture
def store(musterd):
    return connect(musterd)


@pytest.fixture
def park(musterd, store):
    """Starts a blocking call on a new connection, and returns its future once it has parked."""
    pool = ThreadPoolExecutor(max_workers=8)

    def start(call):
        waiters = musterd.metrics()["muster_waiters"]
        future = pool.submit(call, store.clone())
        musterd.await_metric("muster_waiters", waiters + 1)
        return future

    yield start
    # After a failure, calls that are still parked end with the server.
    pool.shutdown(wait=False)


def test_this_file_uses_every_method():
    used = set(re.findall(r"store\.(\w+)", Path(__file__).read_text()))
    assert {name for name in dir(TCPStore) if not name.startswith("_")} <= used


def test_the_client_describes_its_server(musterd, store):
    assert (store.host, store.port) == musterd.address
    assert store.timeout == PATIENT
    assert store.has_extended_api()
    assert store.libuvBackend


def test_values_are_any_bytes(store):
    for value in (b"text", b"", bytes(range(256))):
        store.set("key", value)
        assert store.get("key") == value


def test_keys_and_values_may_pass_the_stock_limits(store):
    key, value = "k" * 9000, bytes(range(256)) * (9 << 12)
    store.set(key, value)
    assert store.get(key) == value


def test_add_keeps_decimal_text(store):
    assert store.add("count", 0) == 0
    assert store.add("count", -7) == -7
    assert store.get("count") == b"-7"
    store.set("count", "41")
    assert store.add("count", 1) == 42


def test_add_on_a_non_number_costs_only_that_connection(store):
    store.set("name", "text")
    with pytest.raises(DistError):
        store.clone().add("name", 1)
    assert store.get("name") == b"text"


def test_append_creates_then_extends(store):
    store.append("log", "one")
    store.append("log", "two")
    assert store.get("log") == b"onetwo"


def test_compare_set(store):
    assert store.compare_set("state", "guess", "first") == b"guess"
    assert not store.check(["state"])
    assert store.compare_set("state", "", "first") == b"first"
    assert store.compare_set("state", "guess", "second") == b"first"
    assert store.compare_set("state", "first", "second") == b"second"
    assert store.get("state") == b"second"


def test_multi_set_and_multi_get(store):
    keys = [f"rank/{rank}" for rank in range(2000)]
    values = [key.encode() for key in keys]
    store.multi_set(keys, values)
    assert store.multi_get(keys[::-1]) == values[::-1]


def test_keys_are_checked_counted_listed_and_deleted(store):
    store.multi_set(["a", "b//c"], ["1", "2"])
    assert store.check(["a", "b//c"])
    assert not store.check(["a", "b/c"])
    assert store.num_keys() == 2
    assert sorted(store.list_keys()) == ["a", "b//c"]
    assert store.delete_key("a")
    assert not store.delete_key("a")
    assert store.list_keys() == ["b//c"]


def test_a_clone_and_a_prefix_share_the_keys(store):
    prefixed = PrefixStore("group", store.clone())
    prefixed.set("key", "value")
    assert store.get("group/key") == b"value"


def test_clients_with_a_world_size_count_themselves(musterd):
    stores = [connect(musterd, world_size=3) for _ in range(3)]
    assert stores[0].num_keys() == 1
    assert stores[0].list_keys() == []
    assert musterd.requests_served("add") == 3


def test_get_blocks_until_the_key_is_set(store, park):
    readers = [park(lambda peer: peer.get("late")) for _ in range(3)]
    store.set("late", "here")
    assert [reader.result() for reader in readers] == [b"here"] * 3


def test_a_wait_ends_at_its_last_key(store, park):
    def wait_then_check(peer):
        peer.wait(["a", "b"])
        return peer.check(["a", "b"])

    waiter = park(wait_then_check)
    store.add("a", 1)
    assert not waiter.done()
    store.add("b", 1)
    assert waiter.result()


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda store: store.get("never"), id="get"),
        pytest.param(lambda store: store.multi_get(["never"]), id="multi_get"),
        pytest.param(lambda store: store.wait(["never"]), id="wait"),
        pytest.param(lambda store: store.queue_pop("never"), id="queue_pop"),
        pytest.param(lambda store: store.barrier("never", 2), id="barrier"),
    ],
)
def test_a_time_out_leaves_the_connection_usable(musterd, store, call):
    store.set_timeout(BRIEF)
    with pytest.raises(DistStoreError, match=r"timeout|timed out"):
        call(store)
    store.set_timeout(PATIENT)
    # Would release a wait that had outlived its cancel, and put the replies out of step.
    store.set("never", "now")
    assert store.get("never") == b"now"
    assert musterd.metrics()["muster_waiters"] == 0


def test_queues_are_first_in_first_out_and_apart_from_values(store):
    store.queue_push("work", "first")
    store.queue_push("work", "second")
    assert store.queue_len("work") == 2
    assert store.check(["work"])
    assert store.num_keys() == 0
    assert store.queue_pop("work") == b"first"
    assert store.queue_pop("work", block=False) == b"second"
    with pytest.raises(QueueEmptyError):
        store.queue_pop("work", block=False)


def test_a_push_serves_the_oldest_consumer_alone(store, park):
    consumers = [park(lambda peer: peer.queue_pop("work")) for _ in range(3)]
    for index, consumer in enumerate(consumers):
        store.queue_push("work", f"item {index}")
        assert consumer.result() == b"item %d" % index


def test_a_barrier_opens_at_its_last_arrival(store, park):
    def arrive(peer):
        peer.barrier("start", 3)
        return peer.get("start")

    early = [park(arrive) for _ in range(2)]
    assert arrive(store) == b"3"
    assert [rank.result() for rank in early] == [b"3", b"3"]


def test_a_retried_barrier_counts_its_rank_once(store):
    for _ in range(2):
        with pytest.raises(DistStoreError):
            store.barrier("start", 2, BRIEF)
    assert store.get("start") == b"0"


def test_ipv6(io):
    with Musterd(io=io, listen="[::1]:0") as server:
        assert server.address.host == "::1"
        store = connect(server)
        store.set("key", "value")
        assert store.clone().get("key") == b"value"
