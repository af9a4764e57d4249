"""The installed Python package: its store helper, its names, its settings and its errors."""

import concurrent.futures
import contextlib
import gc
import http.server
import importlib
import json
import os
import re
import socket
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousParameters,
)

from harness.job_api import JobApi, list_keys
from harness.musterd import Musterd
from harness.processes import NO_DNS, PATIENCE_SECONDS, binary, run
from harness.torchrun import eventually

TOKEN = "vision-token"
BRIEFLY = timedelta(seconds=0.5)


@pytest.fixture
def muster(python_package, monkeypatch):
    """The package, in an environment that says nothing about Muster or ranks."""
    for name in list(os.environ):
        if name.startswith(("MUSTER_", "SLURM_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    for name, text in NO_DNS.items():
        monkeypatch.setenv(name, text)
    monkeypatch.syspath_prepend(python_package)
    return importlib.import_module("muster_rendezvous")


@pytest.fixture
def api(muster, monkeypatch, tmp_path):
    """A server with tenants, and an environment that leads the package to it."""
    config = tmp_path / "muster.toml"
    config.write_text(
        f'operator_token = "operator"\n[tenants.vision]\ntoken = "{TOKEN}"\njobs_max = 3\n'
    )
    with Musterd("--config", str(config), io="epoll") as server:
        api = JobApi(server, TOKEN)
        monkeypatch.setenv("MUSTER_SERVER", api.endpoint)
        monkeypatch.setenv("MUSTER_TOKEN", TOKEN)
        yield api
        gc.collect()


@pytest.fixture
def names(muster):
    return importlib.import_module("muster_rendezvous._names")


def handler(endpoint, run_id, nodes=(1, 1), **config):
    create = importlib.import_module("muster_rendezvous._entry_point").handler_factory()
    return create(RendezvousParameters("muster", endpoint, run_id, *nodes, "127.0.0.1", **config))


@contextlib.contextmanager
def scripted_server(*replies):
    """Answers each request with the next status and body. Yields its address."""
    script = iter(replies)

    class Scripted(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = next(script)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def closed_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_the_wheel_is_typed_and_imports_with_the_standard_library_alone(python_package):
    program = "import muster_rendezvous._entry_point as e; e.handler_factory(); print(e.__file__)"
    output = run(sys.executable, "-S", "-c", program, PYTHONPATH=python_package)
    assert Path(output.strip()).with_name("py.typed").exists()


def test_a_gloo_job_runs_on_the_helpers_store(api, python_package):
    program = """
import json, os, torch, torch.distributed as dist, muster_rendezvous
store = muster_rendezvous.store("own")
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
total = torch.tensor([10 ** dist.get_rank()])
dist.all_reduce(total)
print(json.dumps([total.item(), store.port, sum("/cpu/" in key for key in store.list_keys())]))
dist.destroy_process_group()
"""
    job = api.create("own")
    variables = {"MUSTER_SERVER": api.endpoint, "MUSTER_TOKEN": TOKEN, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"PYTHONPATH": python_package, "WORLD_SIZE": "2"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ranks = [pool.submit(run, sys.executable, "-c", program, RANK=r, **variables) for r in "01"]
    assert [json.loads(rank.result()) for rank in ranks] == [[11, job["port"], 2]] * 2
    assert not any(job["holds"] for job in api.leased().values())
    eventually(lambda: not api.leased(), "the job to end")


def test_a_store_holds_its_job_until_it_is_collected(muster, api):
    store = muster.store("mine", rank=0, ranks=4)
    store.add("greeting", 1)
    job = api.leased()["mine"]
    assert (job["holds"], job["ranks"]) == (1, 4)
    assert b"greeting" in list_keys(job)
    assert muster.store("mine", rank=0).get("greeting") == b"1"
    del store
    assert not any(job["holds"] for job in api.leased().values())
    eventually(lambda: not api.leased(), "the job to end")


def test_a_hold_is_renewed(muster, api, monkeypatch):
    monkeypatch.setattr("muster_rendezvous._lease.HOLD_TTL_SECONDS", 1)
    store = muster.store("mine")
    api.create("witness", hold={"id": "never-renewed", "ttl_seconds": 2})
    eventually(lambda: not api.leased().get("witness", {}).get("holds"), "a later hold to lapse")
    eventually(lambda: api.leased()["mine"]["holds"], "the store's hold")
    assert store.num_keys() == 0


def test_a_relaunched_rank_gets_a_new_attempt(muster, api, monkeypatch):
    dead = api.create("mine", hold={"id": "killed", "rank": 0})
    monkeypatch.setenv("RANK", "0")
    store = muster.store("mine")
    assert api.leased()["mine"]["id"] != dead["id"]
    assert store.port == api.leased()["mine"]["port"]


def test_a_rank_that_is_forked_again_does_not_read_its_predecessors_keys(api, python_package):
    program = """
import os, torch.distributed, muster_rendezvous
for _ in range(2):
    if not os.fork():
        store = muster_rendezvous.store("mine", rank=0)
        print(store.add("launches", 1), flush=True)
        os._exit(0)
    os.wait()
"""
    variables = {"MUSTER_SERVER": api.endpoint, "MUSTER_TOKEN": TOKEN, "PYTHONPATH": python_package}
    assert run(sys.executable, "-c", program, **variables).split() == ["1", "1"]


def test_a_name_in_the_environment_is_not_taken_for_a_launcher(muster, api, monkeypatch):
    dead = api.create("t7", hold={"id": "killed", "rank": 0})
    monkeypatch.setenv("MUSTER_JOB", "t7")
    monkeypatch.setenv("RANK", "0")
    store = muster.store()
    assert store.port == api.leased()["t7"]["port"] != dead["port"]
    assert api.leased()["t7"]["holds"] == 1


def test_a_new_rank_does_not_join_a_killed_launch(muster, api):
    dead = api.create("mine", hold={"id": "killed", "rank": 0, "waited_ms": 0})
    TCPStore(dead["host"], dead["port"]).set("address", "stale")
    with pytest.raises(muster.MusterError, match="sign of life"):
        muster.store("mine", rank=1, timeout=BRIEFLY)
    stores = [muster.store("mine", rank=rank) for rank in (0, 1)]
    assert stores[0].port == stores[1].port != dead["port"]


def test_a_store_states_its_jobs_limits(muster, api):
    store = muster.store("mine", networks=["127.0.0.0/8"], tls=False, relay_only=False)
    assert api.leased()["mine"]["networks"] == ["127.0.0.0/8"]
    assert muster.store("mine", networks="127.0.0.0/8").port == store.port
    with pytest.raises(muster.MusterError, match="exists with relay_only = false"):
        muster.store("mine", relay_only=True)
    with pytest.raises(muster.MusterError, match="client_ca"):
        muster.store("other", tls=True)


def test_each_torchrun_launch_states_its_limits(muster, api):
    networks = ["10.0.0.0/8", "127.0.0.0/8"]
    for _ in range(2):
        agent = handler(api.endpoint, "train", networks="+".join(networks), last_call_timeout=1)
        agent.next_rendezvous()
        assert [job["networks"] for job in api.leased().values()] == [networks] * 2
        assert muster.store().port == api.leased()[os.environ["MUSTER_JOB"]]["port"]
        assert [job["holds"] for job in api.leased().values()] == [1, 1]
        assert agent.shutdown()
        for name in api.leased():
            with contextlib.suppress(AssertionError):
                api.call("DELETE", f"/jobs/{name}")
    for config, message in [
        ({"tls": "1"}, "client_ca"),
        ({"relay_only": "maybe"}, "relay_only in --rdzv-conf"),
        ({"networks": "+"}, "networks names no network"),
    ]:
        with pytest.raises(RendezvousError, match=message):
            handler(api.endpoint, "train", **config)


def test_a_store_under_a_launcher_joins_the_launchers_attempt_alone(muster, api, monkeypatch):
    job = api.create("launched", hold={"id": "launcher", "rank": 0})
    monkeypatch.setenv("MUSTER_JOB", "launched")
    monkeypatch.setenv("MUSTER_ATTEMPT", f"launched/{job['id']}")
    monkeypatch.setenv("RANK", "0")
    assert muster.store().port == muster.store("launched").port == job["port"]
    assert api.leased()["launched"]["id"] == job["id"]
    with pytest.raises(muster.MusterError, match="exists with networks"):
        muster.store(networks=["10.0.0.0/8"])

    api.call("DELETE", "/jobs/launched")
    api.create("launched")
    with pytest.raises(muster.MusterError, match="has ended"):
        muster.store()
    with pytest.raises(RendezvousError, match="has ended"):
        handler(api.endpoint, "launched")


def test_a_token_file_and_a_tenant_are_used_and_a_proxy_is_not(
    muster, api, monkeypatch, tmp_path, closed_address
):
    (tmp_path / "token").write_text("operator\r\n", encoding="utf-8-sig")
    monkeypatch.delenv("MUSTER_TOKEN")
    monkeypatch.setenv("MUSTER_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("MUSTER_TENANT", "vision")
    monkeypatch.setenv("http_proxy", f"http://{closed_address}")
    monkeypatch.setenv("no_proxy", "")
    store = muster.store("a name/with ünïcode")
    [job] = api.leased().values()
    assert (job["tenant"], job["port"]) == ("vision", store.port)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MUSTER_TOKEN": "wrong"}, "Set MUSTER_TOKEN or MUSTER_TOKEN_FILE"),
        ({"MUSTER_TOKEN": "two\nlines"}, "MUSTER_TOKEN must hold one word"),
        ({"MUSTER_TOKEN": "", "MUSTER_TOKEN_FILE": "/missing"}, "cannot read MUSTER_TOKEN_FILE"),
        ({"MUSTER_TENANT": "default"}, "Unset MUSTER_TENANT"),
        ({"MUSTER_CA": "/missing"}, "MUSTER_CA must name"),
        ({"MUSTER_SERVER": "host:port"}, "is not an admin address"),
        ({"MUSTER_SERVER": "tcp://host:1"}, "is not an admin address"),
        ({"MUSTER_SERVER": "host:1,"}, "is not an admin address"),
        ({"MUSTER_SERVER": "https://a:1,http://b:1"}, "mixes"),
        ({"MUSTER_SERVER": "https://secret@host:1"}, r"^'\.\.\.@host:1' is not"),
        ({"RANK": "first"}, "RANK must be a whole number"),
    ],
)
def test_a_bad_setting_is_named(muster, api, monkeypatch, variables, message):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with pytest.raises(muster.MusterError, match=message):
        muster.store("mine")
    assert not api.leased()


def test_a_busy_server_is_asked_again_and_a_refusal_is_final(muster):
    def error(code):
        return json.dumps({"error": {"code": code, "message": f"the {code} message"}})

    with (
        scripted_server((503, error("unavailable")), (502, ""), (429, error("quota"))) as address,
        pytest.raises(muster.MusterError, match=r"the quota message.*muster job list"),
    ):
        muster.store("mine", server=address)


def test_the_next_address_is_tried_when_one_is_closed_or_busy(muster, api, closed_address):
    with scripted_server((503, "")) as busy:
        store = muster.store("mine", server=f"{closed_address}, {busy},{api.endpoint}")
        store.set("key", "value")
        assert list(api.leased()) == ["mine"]


@pytest.mark.parametrize("reply", [(200, "<html>"), (200, "{}"), (404, "[1]")])
def test_another_kind_of_server_is_reported(muster, reply):
    with scripted_server(reply) as address, pytest.raises(muster.MusterError, match="not the job"):
        muster.store("mine", server=address, timeout=BRIEFLY)


def test_torchrun_gets_torchs_own_errors(muster, api, closed_address):
    with pytest.raises(RendezvousConnectionError, match=f"cannot reach .*{closed_address}"):
        handler(closed_address, "train", read_timeout=1)
    with pytest.raises(RendezvousError, match="pass the same --rdzv-id"):
        handler(api.endpoint, "none", nodes=(1, 2))
    assert not api.leased()


@pytest.mark.parametrize("ghost_rank", [0, 1])
def test_a_round_starts_over_without_an_agent_that_died_while_it_was_made(api, ghost_rank):
    config = {"read_timeout": 2, "keep_alive_interval": 1, "last_call_timeout": 1}
    # Agents of one process are ranked in the order of their making.
    minimums = [2 if rank == ghost_rank else 1 for rank in (0, 1)]
    agents = [handler(api.endpoint, "train", (minimum, 2), **config) for minimum in minimums]
    ghost, survivor = agents[ghost_rank], agents[1 - ghost_rank]
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        # The ghost is counted into the round by torch's rendezvous, and does nothing more.
        patch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        counted = pool.submit(ghost._elastic.next_rendezvous)
        eventually(lambda: ghost._elastic._state_holder.state.participants, "the ghost to join")
        made = pool.submit(survivor.next_rendezvous)
        seat = counted.result(PATIENCE_SECONDS)
        assert (seat.rank, seat.world_size) == (ghost_rank, 2)
        ghost._elastic._stop_heartbeats()
        assert made.result(PATIENCE_SECONDS).world_size == 1
    assert survivor.shutdown()
    assert ghost.shutdown()


def test_ids_that_differ_get_valid_names_that_differ(names):
    valid = ["a", "a-b", "A.b_c", "x" * 128]
    invalid = ["a b", "a/b", "a//b", "-a", "é", "è", "\udcff", "a\n", "x" * 129, "x" * 130]
    mapped = [names.launch_name(text, 2) for text in valid + invalid]
    rounds = [names.round_prefix(name, "0123456789abcdef") + "4294967295" for name in mapped]
    assert mapped[: len(valid)] == valid
    assert len(set(mapped)) == len(mapped)
    assert all(re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", n, re.ASCII) for n in mapped + rounds)


def test_launches_with_no_id_never_share_a_name(names, monkeypatch):
    assert names.launch_name("none", 1) != names.launch_name("none", 1)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    for batch_script_step in ("", "4294967291", "-5"):
        monkeypatch.setenv("SLURM_STEP_ID", batch_script_step)
        assert names.slurm_name() is None
    for variables, name in [
        ({"SLURM_STEP_ID": "1"}, "slurm-77.1.0"),
        ({"SLURM_RESTART_COUNT": "2"}, "slurm-77.1.2"),
        ({"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "7"}, "slurm-70_7.1.2"),
        ({"MUSTER_JOB": "launched"}, "launched"),
    ]:
        for variable, text in variables.items():
            monkeypatch.setenv(variable, text)
        assert names.launch_name("none", 2) == name


@pytest.mark.parametrize(
    "words",
    [
        "SLURM_JOB_ID=77 SLURM_STEP_ID=1 SLURM_RESTART_COUNT=2",
        "SLURM_JOBID=77 SLURM_STEPID=1",
        "SLURM_JOB_ID=77 SLURM_STEP_ID=1 SLURM_ARRAY_JOB_ID=70 SLURM_ARRAY_TASK_ID=0",
        "SLURM_JOB_ID=77 SLURM_STEP_ID=1 WORLD_SIZE=1",
    ],
)
def test_a_slurm_task_gets_the_job_that_muster_run_would_give_it(muster, api, monkeypatch, words):
    task = dict(word.split("=") for word in f"{words} SLURM_NTASKS=4 SLURM_PROCID=3".split())
    for name, text in task.items():
        monkeypatch.setenv(name, text)
    server = {"MUSTER_SERVER": api.endpoint, "MUSTER_TOKEN": TOKEN}
    name = run(binary("muster"), "run", "printenv", "MUSTER_JOB", **server).strip()
    store = muster.store()
    assert store.port == api.leased()[name]["port"]
