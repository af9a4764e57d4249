"""A real Slurm whose TaskProlog puts unchanged scripts on Muster: see docs/operating/slurm.md."""

import json
import shlex
import shutil

import pytest

from harness import environments
from harness.certificates import Authority
from harness.processes import PROGRAMS
from harness.slurm import CLIENT_SETTINGS, HOSTS, INSTALLED, PROLOG, SERVER, TOKEN_FILE, Slurm

BOTH = ["n1", "n2"]
ADDRESS = [
    'export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)',
    "export MASTER_PORT=$((29600 + SLURM_JOB_ID))",
]
RANKS = "sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec python slurm_user.py plain'"
RANKS_IN_PYTHON = "python slurm_user.py reads_slurm"
C10D = (
    "torchrun --nnodes 2 --rdzv-id 101 --rdzv-backend c10d"
    " --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT slurm_user.py plain"
)
STATIC = (
    "sh -c 'exec torchrun --nnodes 2 --node-rank $SLURM_NODEID"
    " --master-addr $MASTER_ADDR --master-port $MASTER_PORT slurm_user.py plain'"
)
STANDALONE = "torchrun --standalone --nproc-per-node 2"
# Each with the hosts of its ranks.
LINES = {
    "ranks": (f"srun {RANKS}", BOTH),
    "ranks_in_python": (f"srun {RANKS_IN_PYTHON}", BOTH),
    "c10d": (f"srun {C10D}", BOTH),
    "static": (f"srun {STATIC}", BOTH),
    "standalone": (f"{STANDALONE} slurm_user.py plain", ["n1", "n1"]),
    "spawn": ("python slurm_user.py spawns", ["n1", "n1"]),
    "fork": ("python slurm_user.py forks", ["n1", "n1"]),
    "own_stores": ("srun python slurm_user.py own_stores", BOTH),
    "checkpoint": ("srun python slurm_user.py checkpoints", BOTH),
    "restart": (f"{STANDALONE} --max-restarts 1 slurm_user.py restarts", ["n1", "n1"]),
}
IMPATIENT_ON_N2 = """sh -c '[ $SLURM_NODEID = 0 ] || unset MUSTER_RETRY_FOR; exec "$@"' sh"""
AS_STOCK = "muster: this job runs without Muster: "

slow = pytest.mark.slow
with_tenants = pytest.mark.parametrize("slurm", ["tenants"], indirect=True)
each_way_to_meet = pytest.mark.parametrize(
    "command", [RANKS, C10D, STATIC], ids=["ranks", "c10d", "static"]
)


@pytest.fixture
def slurm(request, tmp_path):
    kind = getattr(request, "param", None)
    with Slurm(tmp_path, tenants=kind == "tenants", prolog=kind != "stock") as cluster:
        for program in PROGRAMS.glob("slurm_*"):
            shutil.copy(program, cluster.home)
        yield cluster


def submit(slurm, *lines, options=(), is_patient=True, **variables):
    """By default it outwaits a busy test host, which would otherwise pass for a silent server."""
    variables |= {"MUSTER_RETRY_FOR": "60s"} if is_patient else {}
    script = slurm.script("job.sh", *ADDRESS, *lines)
    return slurm.sbatch("--nodes=2", "--ntasks-per-node=1", *options, script, **variables)


def late(task):
    return f"./slurm_late.sh {task} go"


def release(slurm):
    (slurm.home / "go").touch()


def assert_met(slurm, job, hosts=BOTH, name="main"):
    """The job succeeds, and these ranks have had a group and keys to themselves."""
    slurm.await_state("COMPLETED", job)
    expected = {"group": [[str(job), name, host] for host in hosts], "visits": len(hosts)}
    for rank in range(len(hosts)):
        assert json.loads((slurm.home / f"report-{job}-{name}-{rank}.json").read_text()) == expected


def notices(slurm, job):
    """Less the one for a rank that is slow to start."""
    lines = slurm.output(job).splitlines()
    return [line for line in lines if line.startswith("muster:") and " is stuck. " not in line]


def leased(slurm, job):
    """The server's jobs for a Slurm job, once they have all ended."""
    slurm.eventually(lambda: not slurm.muster_jobs("running"), "the server's jobs to end")
    return [it for it in slurm.muster_jobs("ended") if it["scheduler_id"] == str(job)]


def why(slurm, name):
    return json.loads(slurm.run("muster", "why", "--json", name))


def served(slurm, job):
    """For each of the server's jobs, the ranks that joined it themselves and ended well."""
    ranks = []
    for it in leased(slurm, job):
        assert it["keys"]
        assert it["end_reason"] == "finished"
        exits = why(slurm, f"{it['name']}@{it['launch_id']}")["exits"]
        ranks.append(
            sorted(it["rank"] for it in exits if it["rank"] is not None and it["status"] == 0)
        )
    return ranks


def await_keys(slurm):
    slurm.eventually(lambda: any(it["keys"] for it in slurm.muster_jobs("running")), "a first key")


def await_headline(slurm, job, words):
    slurm.eventually(lambda: words in str(why(slurm, job)["headline"]), f"`why` to say {words!r}")


def add_to_a_sites_prolog(slurm, line):
    ours = f"{PROLOG}-shipped"
    slurm.path(PROLOG).rename(slurm.path(ours))
    slurm.path(PROLOG).write_text(f"#!/bin/sh\n{line} {ours}\necho export SITE=kept\n")
    slurm.path(PROLOG).chmod(0o755)


def leave_out_the_prolog(slurm, host):
    """Its tasks do not inherit the batch script's shim either."""
    add_to_a_sites_prolog(slurm, f'[ "$SLURMD_NODENAME" = {host} ] ||')
    return "unset PYTHONPATH MUSTER_PROLOG"


@pytest.mark.parametrize(
    "kind", [it if it == "c10d" else pytest.param(it, marks=slow) for it in LINES]
)
def test_an_unchanged_script_meets_in_one_job(slurm, kind):
    line, hosts = LINES[kind]
    job = submit(slurm, line)
    assert_met(slurm, job, hosts)
    assert served(slurm, job) == [[0, 1]]
    assert not notices(slurm, job)


@pytest.mark.control
@pytest.mark.parametrize("slurm", ["stock"], indirect=True)
@pytest.mark.parametrize("kind", LINES)
def test_the_control_with_no_prolog(slurm, kind):
    line, hosts = LINES[kind]
    job = submit(slurm, line)
    assert_met(slurm, job, hosts)
    assert not leased(slurm, job)


@slow
def test_lightnings_slurm_mode(slurm):
    python = environments.python("trainers")
    job = submit(
        slurm, "unset MASTER_ADDR MASTER_PORT", f"srun {python} slurm_user.py with_lightning"
    )
    assert_met(slurm, job)
    assert served(slurm, job) == [[0, 1]]


@slow
@pytest.mark.parametrize("python", ["torch-1.13", "torch-2.3"], indirect=True)
@each_way_to_meet
def test_an_older_pytorch(slurm, python, command):
    # Their torchrun spells its flags with underscores.
    for flag in ("rdzv-", "node-", "master-"):
        command = command.replace(flag, flag.replace("-", "_"))
    job = submit(slurm, f"PATH={python.parent}:$PATH", f"srun {command}")
    assert_met(slurm, job)
    assert served(slurm, job) == [[0, 1]]


@with_tenants
def test_why_names_the_rank_that_is_missing(slurm):
    job = submit(slurm, f"srun {late(1)} {RANKS_IN_PYTHON}")
    await_keys(slurm)
    await_headline(slurm, job, "No node has reported rank 1; rank 0 on n1 has waited")
    release(slurm)
    assert_met(slurm, job)
    assert served(slurm, job) == [[0, 1]]


@slow
def test_why_names_the_node_that_a_static_torchrun_lacks(slurm):
    job = submit(slurm, f"srun {late(1)} {STATIC}")
    await_keys(slurm)
    await_headline(slurm, job, "node rank 1 is missing")
    release(slurm)
    assert_met(slurm, job)


@slow
def test_two_jobs_at_once_stay_apart(slurm):
    jobs = [submit(slurm, f"srun {late(task)} {RANKS}", MUSTER_JOB="train") for task in (1, 0)]
    await_keys(slurm)
    release(slurm)
    for job in jobs:
        assert_met(slurm, job)
    assert [served(slurm, job) for job in jobs] == [[[0, 1]]] * 2


@slow
def test_steps_and_programs_at_one_address_each_have_their_own_keys(slurm):
    programs = f"{RANKS_IN_PYTHON} b && python slurm_user.py early_for_the_second c"
    job = submit(slurm, f"srun {RANKS_IN_PYTHON} a", f"srun sh -c '{programs}'")
    for name in ("a", "b", "c-first", "c"):
        assert_met(slurm, job, name=name)
    assert served(slurm, job) == [[0, 1]] * 4


@slow
def test_rank_0_stays_until_every_rank_has_come(slurm):
    job = submit(slurm, f"srun {late(1)} python slurm_user.py lazy")
    slurm.eventually((slurm.home / "main-0").exists, "rank 0 to finish its work")
    release(slurm)
    slurm.await_state("COMPLETED", job)
    assert served(slurm, job) == [[0, 1]]


@slow
def test_a_rank_gives_up_on_a_rank_0_that_never_comes(slurm):
    line = f"! srun {late(0)} {RANKS}"
    job = submit(slurm, line, TIMEOUT_SECONDS="2")
    slurm.await_state("COMPLETED", job)
    assert "DistNetworkError: timed out after 2 s waiting for n1:" in slurm.output(job)
    assert not leased(slurm, job)


@slow
@pytest.mark.parametrize(
    ("line", "jobs"),
    [
        pytest.param("srun muster run -- python slurm_user.py plain", 1, id="in_each_task"),
        pytest.param(f"muster run -- srun {RANKS}", 1, id="around_srun"),
        # As with no prolog: the agents' job, and their round's.
        pytest.param("srun muster run -- torchrun slurm_user.py plain", 2, id="torchrun"),
    ],
)
def test_a_script_that_says_muster_run_gets_no_further_job(slurm, line, jobs):
    job = submit(slurm, "unset MASTER_ADDR MASTER_PORT", line)
    assert_met(slurm, job)
    assert [it["clients_seen"] > 0 for it in leased(slurm, job)] == [True] * jobs


@slow
def test_a_script_that_names_the_back_end_gets_no_further_job(slurm, python_package):
    line = "srun torchrun --nnodes 2 --rdzv-id 101 --rdzv-backend muster slurm_user.py plain"
    job = submit(slurm, line, PYTHONPATH=python_package)
    assert_met(slurm, job)
    assert len(leased(slurm, job)) == 2


@slow
def test_a_user_can_opt_out_after_the_prolog_has_run(slurm):
    before = slurm.connections_accepted()
    job = submit(slurm, "export MUSTER_AUTO=0", f"srun {RANKS}")
    assert_met(slurm, job)
    assert not notices(slurm, job)
    assert slurm.connections_accepted() == before


@with_tenants
def test_a_node_with_no_prolog_takes_part_in_each_init(slurm):
    unset = leave_out_the_prolog(slurm, "n2")
    job = submit(slurm, 'test "$SITE" = kept', unset, "srun python slurm_user.py twice")
    for name in ("main-first", "main"):
        assert_met(slurm, job, name=name)
    assert served(slurm, job) == [[0], [0]]


@slow
@with_tenants
@each_way_to_meet
@pytest.mark.parametrize(("host", "ranks"), [("n1", []), ("n2", [[0]])])
def test_only_one_node_has_the_prolog(slurm, command, host, ranks):
    job = submit(slurm, leave_out_the_prolog(slurm, host), f"srun {command}")
    assert_met(slurm, job)
    assert served(slurm, job) == ranks
    assert not notices(slurm, job)


@slow
@with_tenants
@each_way_to_meet
def test_a_node_that_cannot_reach_the_server_goes_through_rank_0(slurm, command):
    slurm.drop_packets_to("n2")
    job = submit(slurm, f"srun {IMPATIENT_ON_N2} {command}")
    assert_met(slurm, job)
    assert served(slurm, job) == [[0]]
    [notice] = notices(slurm, job)
    assert notice.startswith("muster: the ranks on n2 reach Muster through n1: ")


def test_a_job_stays_stock_if_the_server_comes_up_during_its_start(slurm):
    slurm.kill_server()
    job = submit(slurm, f"srun {late(1)} {RANKS}", is_patient=False)
    slurm.eventually(lambda: notices(slurm, job), "rank 0 to decide")
    slurm.start_server()
    release(slurm)
    assert_met(slurm, job)
    [notice] = notices(slurm, job)
    assert notice.startswith(AS_STOCK)
    assert not leased(slurm, job)


@slow
@with_tenants
def test_a_job_stays_on_muster_if_the_server_restarts_during_its_start(slurm):
    job = submit(slurm, f"srun {late(1)} {IMPATIENT_ON_N2} {RANKS}")
    await_keys(slurm)
    slurm.kill_server()
    release(slurm)
    slurm.eventually(lambda: "through n1" in slurm.output(job), "rank 1 to give up on the server")
    slurm.start_server()
    assert_met(slurm, job)
    assert served(slurm, job) == [[0]]


@slow
@each_way_to_meet
def test_a_job_runs_as_stock_while_the_server_is_down(slurm, command):
    slurm.kill_server()
    job = submit(slurm, f"srun {command}", is_patient=False)
    assert_met(slurm, job)
    [notice] = notices(slurm, job)
    assert notice.startswith(AS_STOCK)


@slow
def test_a_task_that_has_the_shim_but_not_the_command_runs_as_stock(slurm):
    job = submit(slurm, f"srun env MUSTER_PROLOG=/outside/muster {RANKS}")
    assert_met(slurm, job)
    assert notices(slurm, job) == [f"{AS_STOCK}/outside/muster is not to be found here"]


def set_client(slurm, *lines):
    slurm.path(CLIENT_SETTINGS).write_text("\n".join(lines))


def use_a_wrong_token(slurm):
    slurm.path("/etc/muster/wrong").write_text("not-a-token")
    set_client(slurm, f'server = "{SERVER}"', 'token_file = "wrong"')


def restart_with(slurm, line):
    slurm.kill_server()
    with slurm.path("/etc/muster/musterd.toml").open("a") as settings:
        settings.write(line)
    slurm.start_server()


def require_certificates(slurm):
    authority = Authority(slurm.home, "site")
    server = authority.issue("server", f"subjectAltName=IP:{HOSTS['store']}")
    settings = slurm.path("/etc/muster/musterd.toml")
    tls = f'tls_cert = "{server.certificate}"\ntls_key = "{server.key}"\n'
    settings.write_text(tls + settings.read_text())
    restart_with(slurm, f'client_ca = "{authority.certificate}"')
    lines = [f'server = "http://{SERVER}"', f'token_file = "{TOKEN_FILE}"']
    set_client(slurm, *lines, f'ca = "{authority.certificate}"')


def drain(slurm):
    slurm.run("muster", "drain")


@slow
@pytest.mark.parametrize(
    ("slurm", "fault", "cause"),
    [
        ("open", lambda it: it.drop_packets_to("n1"), "has not answered"),
        ("open", drain, "drain"),
        ("open", lambda it: set_client(it, "server = ["), "client.toml"),
        ("open", set_client, "names a server"),
        ("tenants", lambda it: set_client(it, f'server = "{SERVER}"'), "token"),
        ("tenants", use_a_wrong_token, "token"),
        ("tenants", lambda it: restart_with(it, "jobs_max = 0"), "jobs_max"),
        ("tenants", require_certificates, "no plain client"),
    ],
    ids=[
        "silent",
        "draining",
        "bad_settings",
        "no_settings",
        "no_token",
        "wrong_token",
        "quota",
        "tls",
    ],
    indirect=["slurm"],
)
def test_any_failure_to_lease_means_stock(slurm, fault, cause):
    fault(slurm)
    job = submit(slurm, f"srun {RANKS}", is_patient=False)
    assert_met(slurm, job)
    [notice] = notices(slurm, job)
    assert notice.startswith(AS_STOCK)
    assert cause in notice


@slow
def test_torchruns_workers_outlast_a_server_that_does_not_come_back(slurm):
    job = submit(slurm, f"srun {C10D.replace('plain', 'trains')}", MUSTER_RESUME_FOR="1s")
    slurm.eventually(lambda: len(list(slurm.home.glob("report-*"))) == 2, "the ranks to meet")
    slurm.kill_server()
    slurm.eventually(lambda: "lost its link" in slurm.output(job), "the relays to give up")
    release(slurm)
    assert_met(slurm, job)


def test_other_jobs_print_the_same_and_never_reach_the_server(slurm):
    (slurm.home / "own").mkdir()
    (slurm.home / "own/sitecustomize.py").write_text("print('their sitecustomize')\n")
    (slurm.home / "own/theirs.py").write_text("print('their module')\n")
    # Slurm would cut a line of the prolog's that held it.
    long_path = f"{'/nowhere:' * 500}own"
    python_2 = environments.python("python-2.7")
    modules = "import sys; print(sorted({*sys.modules} - {'sitecustomize'}))"
    lines = [
        # Otherwise it sometimes says that it waits for the step before.
        'srun() { command srun --quiet "$@"; }',
        "srun echo a shell command",
        f"srun python -c {shlex.quote(modules)}",
        "PYTHONPATH=own srun python -c 'import theirs'",
        f"PYTHONPATH={long_path} srun python -c 'import theirs'",
        f"PYTHONPATH=own srun {python_2} -c 'import theirs'",
        "srun sh -c 'exit 3' 2>/dev/null || echo status $?",
        "python -c 'import torch; print(torch.ones(2).sum())'",
        'printenv MUSTER_PROLOG >"prolog-$SLURM_JOB_ID" || true',
    ]
    before = slurm.connections_accepted()
    ours = submit(slurm, *lines, options=["--nodes=1"])
    slurm.await_state("COMPLETED", ours)
    assert slurm.connections_accepted() == before
    slurm.path(PROLOG).write_text("#!/bin/sh\n")
    stock = submit(slurm, *lines, options=["--nodes=1"])
    slurm.await_state("COMPLETED", stock)
    assert slurm.output(ours) == slurm.output(stock)
    assert slurm.output(ours).count("their module") == 3
    assert [bool((slurm.home / f"prolog-{it}").read_text()) for it in (ours, stock)] == [
        True,
        False,
    ]


def test_the_prolog_fails_no_task(slurm):
    def has_shim(**variables):
        seen = slurm.run("srun", "/bin/sh", "-c", 'exec 2>&1; echo "$PYTHONPATH"', **variables)
        return {"": False, "python-": True}[seen.rstrip("\n").rpartition("/")[2][:7]]

    assert has_shim()
    assert not has_shim(HOME="/proc/nowhere")
    assert has_shim(HOME="/proc/nowhere", XDG_CACHE_HOME=str(slurm.home))
    assert not has_shim(MUSTER_AUTO="0")
    assert not has_shim(OMPI_COMM_WORLD_RANK="not a number")
    set_client(slurm, "server = [")
    assert has_shim()
    slurm.path(INSTALLED).unlink()
    assert not has_shim()
    # As when a home folder does not answer.
    slurm.path(INSTALLED).write_text("#!/bin/sh\nexec sleep 1000\n")
    slurm.path(INSTALLED).chmod(0o755)
    assert not has_shim()
