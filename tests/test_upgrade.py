"""Real PyTorch clients across `muster upgrade`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from torch.distributed import TCPStore

import upgrade_pause
from harness.processes import PATIENCE_SECONDS, binary
from harness.upgrading import Upgradable


def test_a_gloo_job_and_parked_ranks_run_across_two_upgrades(io):
    with Upgradable("--reactors", "2", io=io) as server:
        results = upgrade_pause.measure(server, ranks=512, keys=2000, upgrades=2)
    (_, first), (_, second) = results
    assert first["to"] == second["from"] != second["to"]
    assert all(pause > 0 and report["connections"] > 512 for pause, report in results)


def test_tcpstore_clients_notice_neither_a_failed_upgrade_nor_a_good_one(io, tmp_path):
    program = tmp_path / "musterd"
    program.symlink_to(binary("musterd"))
    timeout = timedelta(seconds=PATIENCE_SECONDS)
    with ThreadPoolExecutor() as pool, Upgradable(io=io, program=program) as server:
        writer, reader, consumer = (TCPStore(*server.address, timeout=timeout) for _ in range(3))
        writer.set("kept", "value")
        writer.queue_push("full", "item")
        assert writer.add("count", 1) == 1
        got, popped = pool.submit(reader.get, "late"), pool.submit(consumer.queue_pop, "empty")
        server.await_metric("muster_waiters", 2)

        program.unlink()
        failed = server.try_upgrade()
        assert failed.returncode == 1
        assert f"{program} cannot be started" in failed.stderr
        program.symlink_to(binary("musterd"))
        assert "connections kept: 3," in server.try_upgrade().stdout

        assert (got.done(), popped.done()) == (False, False)
        writer.set("late", "news")
        writer.queue_push("empty", "first")
        assert (got.result(), popped.result()) == (b"news", b"first")
        assert (reader.get("kept"), reader.queue_pop("full")) == (b"value", b"item")
        assert writer.add("count", 1) == 2
