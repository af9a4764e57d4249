"""Hosts on one network, each with its own address, name, /etc/hosts and /run. None has a way out.

They share a user, a home, a working directory and a process namespace, as a cluster's nodes share
a file system. So whatever was started on them ends when they do, relays and orphans included.
"""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from harness.musterd import Address, samples
from harness.processes import DIE_WITH_PARENT, NO_DNS, PATIENCE_SECONDS, binary
from harness.pytorch_wire import Connection, Op, request
from harness.torchrun import eventually

NAMES = ["store", "node0", "node1", "node2", "stranger", "store0", "store1", "store2", "etcd"]

# As process 1, the shell reaps orphans.
SWITCH = """
ip link add switch type bridge mcast_snooping 0
ip link set switch up
echo up
while :; do sleep 1d & wait; done
"""

HOST = """
name=$1 address=$2 table=$3
shift 3
echo $$ > "$HOME/$name.pid"
mount --bind "$table" /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir "$TMPDIR"
ip link add eth0 type veth peer "$name" netns 1
nsenter --target 1 --net ip link set "$name" master switch up
ip address add dev eth0 $address
ip link set eth0 up
ip link set lo up
exec "$@"
"""

# Names the host, then hands out sockets that belong to its network.
KEEPER = """
import socket, sys
socket.sethostname(sys.argv[1])
test = socket.socket(fileno=int(sys.argv[2]))
while family := test.recv(1):
    with socket.socket(family[0]) as fresh:
        socket.send_fds(test, [family], [fresh.fileno()])
"""

# Options are dropped, and the command gets only what a login would give it.
SSH = """#!/bin/sh
while case $1 in -[oplF]) shift 2 ;; -*) shift ;; *) false ;; esac; do :; done
keeper=$(cat "$HOME/$1.pid") || exit 255
shift
exec nsenter --target "$keeper" --net --uts --mount setsid --wait \\
    env --ignore-environment --chdir "$HOME" HOME="$HOME" TMPDIR="$TMPDIR" LANG=C.UTF-8 \\
    PATH="$PATH" RES_OPTIONS="$RES_OPTIONS" sh -c "$*"
"""

# Stands in for pdsh, whose own build cannot be moved: `pdsh -S -f N -w HOST,... COMMAND`.
PDSH = """#!/bin/bash
IFS=, read -ra hosts <<< "$5"
command=${*:6}
for n in "${!hosts[@]}"; do ssh "${hosts[n]}" "${command//%n/$n}" & started+=($!); done
for pid in "${started[@]}"; do wait "$pid" || exit; done
"""


class Process:
    """A command on a host. A failed test shows what it wrote."""

    def __init__(self, hosts, prefix, command, variables, **options):
        self.command = [str(word) for word in command]
        self._stem = hosts.logs / str(len(hosts.processes))
        self._lines_read = 0
        variables = {name: str(value) for name, value in (hosts.variables | variables).items()}
        with open(f"{self._stem}.out", "w") as output, open(f"{self._stem}.err", "w") as errors:
            # Both `unshare` and `nsenter` fork, and then mirror their child.
            self._wrapper = subprocess.Popen(
                [*DIE_WITH_PARENT, *map(str, prefix), *self.command],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
                **options,
            )
        hosts.processes.append(self)

    def __str__(self):
        return f"`{' '.join(self.command)}` (status {self.status})\n{self.output}{self.errors}"

    @property
    def pid(self):
        children = Path(f"/proc/{self._wrapper.pid}/task/{self._wrapper.pid}/children")
        return int(eventually(children.read_text, "the command to start"))

    @property
    def status(self):
        """None while it runs."""
        return self._wrapper.poll()

    @property
    def output(self):
        return Path(f"{self._stem}.out").read_text(errors="replace")

    @property
    def errors(self):
        return Path(f"{self._stem}.err").read_text(errors="replace")

    def until(self, look, what):
        """As `eventually`, but fails as soon as this process has ended."""

        def while_running():
            status, seen = self.status, look()
            assert seen or status is None, f"it ended before {what}: {self}"
            return seen

        return eventually(while_running, what)

    def line(self):
        """The next line of its output, which may come from an orphan."""

        def unread():
            lines = self.output.split("\n")[self._lines_read : -1]
            assert lines or self.status in (None, -signal.SIGKILL), f"it has ended: {self}"
            return lines

        line = eventually(unread, f"a line from {self.command}")[0]
        self._lines_read += 1
        return line

    def ask(self):
        """Sends it an empty line, and returns its answer."""
        self._wrapper.stdin.write(b"\n")
        return self.line()

    def close_input(self):
        self._wrapper.stdin.close()

    def wait(self):
        """Closes its input, and returns its exit status."""
        self.close_input()
        return self._wrapper.wait(PATIENCE_SECONDS)

    def succeed(self):
        assert self.wait() == 0, str(self)
        return self.output

    def kill(self, number=signal.SIGKILL):
        """Ends this one process, and leaves its children."""
        os.kill(self.pid, number)
        self._wrapper.wait(PATIENCE_SECONDS)

    @contextlib.contextmanager
    def stopped(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._wrapper.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self._wrapper.send_signal(signal.SIGCONT)


class Host:
    def __init__(self, hosts, name):
        self.name = name
        self.address = hosts.addresses[name]
        self._hosts = hosts
        self._sockets, theirs = socket.socketpair()
        hosts.enter_context(self._sockets)
        address = f"{self.address}/64 nodad" if hosts.ipv6 else f"{self.address}/24"
        script = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", HOST, "sh"]
        prefix = [*hosts.enter, *script, name, address, hosts.table, sys.executable, "-ISc", KEEPER]
        with theirs:
            keeper = Process(hosts, prefix, [name, theirs.fileno()], {}, pass_fds=[theirs.fileno()])
        self._socket().close()
        self._keeper = keeper.pid

    def start(self, *command, **variables):
        enter = [*entering(self._keeper), "--uts", "env", "--chdir", self._hosts.directory]
        return Process(self._hosts, enter, command, variables)

    def run(self, *command, **variables):
        """Runs a command to success, and returns its output."""
        return self.start(*command, **variables).succeed()

    def connect(self, host, port):
        """A connection from this host, for the test's own use. It closes with the hosts."""
        connection = self._hosts.enter_context(self._socket())
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect((self._hosts.addresses.get(host, host), int(port)))
        return connection

    def dial_store(self, host, port):
        """As `connect`, with PyTorch's handshake."""
        return self._hosts.enter_context(contextlib.closing(Connection(self.connect(host, port))))

    def keys_at(self, host, port):
        """The raw reply to LIST_KEYS, in which each key can be searched for."""
        with contextlib.closing(self.dial_store(host, port)) as connection:
            return connection.call(request(Op.LIST_KEYS))

    def pids(self, *words):
        """Of the processes on this host whose command has those words side by side."""
        here = os.readlink(f"/proc/{self._keeper}/ns/uts"), self._hosts.pid_namespace
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                # `nsenter` has joined the host but not the process namespace.
                if (os.readlink(process / "ns/uts"), os.readlink(process / "ns/pid")) == here:
                    is_named = "\0".join(words).encode() in (process / "cmdline").read_bytes()
                    found += [int(process.name)] * is_named
        return [pid for pid in found if pid != self._keeper]

    def relays(self):
        return self.pids("relay", "--serve")

    def kill_everything(self, *words):
        """Kills each of `pids`. The host then starts others as before."""

        def kill_one_round():
            pids = self.pids(*words)
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return pids

        eventually(lambda: not kill_one_round(), f"the processes of {self.name} to die")

    @contextlib.contextmanager
    def cut_off(self):
        """Meanwhile its packets are lost beyond its own cable, in both directions."""
        self._hosts.run_on_switch("ip", "link", "set", self.name, "nomaster")
        yield
        self._hosts.run_on_switch("ip", "link", "set", self.name, "master", "switch")

    def reset_links(self):
        """Of a server's host: resets every connection to a leased job, at both ends."""
        ports = "sport >= :20000 and sport <= :27999"
        assert self.run("ss", "--kill", "--no-header", "--tcp", "state", "established", ports)

    def _socket(self):
        self._sockets.send(bytes([socket.AF_INET6 if self._hosts.ipv6 else socket.AF_INET]))
        _, descriptors, _, _ = socket.recv_fds(self._sockets, 1, 1)
        assert descriptors, f"cannot make the host {self.name}"
        return socket.socket(fileno=descriptors[0])


class Hosts(contextlib.ExitStack):
    """A context manager. `hosts["node0"]` is one of `NAMES`, made when it is first asked for.

    Commands get `variables` and nothing of the test's environment. On their PATH are `muster`, the
    programs beside `python`, and an `ssh` and a `pdsh` that lead to the other hosts.
    """

    def __init__(self, directory, ipv6=False, python=sys.executable):
        super().__init__()
        self.ipv6 = ipv6
        self.directory, self.home, self.logs = (directory / n for n in ("work", "home", "logs"))
        self.table = directory / "hosts"
        network = "fd00::" if ipv6 else "10.0.0."
        self.addresses = {name: f"{network}{10 + n}" for n, name in enumerate(NAMES)}
        path = [self.home / "bin", Path(python).parent, binary("muster").parent, os.environ["PATH"]]
        self.variables = NO_DNS | {
            "HOME": self.home,
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": 1,
            "PATH": os.pathsep.join(map(str, path)),
            "TMPDIR": "/run/tmp",
        }
        self.processes = []
        self._hosts = {}

    def __enter__(self):
        for directory in (self.directory, self.home / "bin", self.logs):
            directory.mkdir(parents=True)
        table = {"localhost": "127.0.0.1", "ip6-localhost localhost": "::1"} | self.addresses
        self.table.write_text("".join(f"{address} {name}\n" for name, address in table.items()))
        for name, script in (("ssh", SSH), ("pdsh", PDSH)):
            (self.home / "bin" / name).write_text(script)
            (self.home / "bin" / name).chmod(0o755)

        unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        self._switch = Process(self, [*unshare, "sh", "-ec", SWITCH], ["switch"], {})
        self._switch.line()
        self.callback(self._end)
        self.enter = entering(self._switch.pid)
        self.pid_namespace = os.readlink(f"/proc/{self._switch.pid}/ns/pid")
        return self

    def __getitem__(self, name):
        if name not in self._hosts:
            self._hosts[name] = Host(self, name)
        return self._hosts[name]

    def run_on_switch(self, *command):
        Process(self, self.enter, command, {}).succeed()

    def _end(self):
        for process in self.processes[1:]:
            if process.output or process.errors:
                print(f"---- {process}", file=sys.stderr)
        self._switch.kill()
        for process in self.processes:
            process.wait()


class Server:
    """The real musterd on the host `store`, which later commands find through MUSTER_SERVER.

    Each tenant's token is its name, and the operator's is "operator".
    """

    ADMIN = Address("store", 29501)
    STANDING = Address("store", 29500)

    def __init__(self, hosts, *flags, tenants=(), more_settings="", tls=None):
        """`tls` is a client's context, if the settings ask for TLS at the admin address."""
        self._host, self._tls = hosts["store"], tls
        self._headers = {"Authorization": "Bearer operator"} if tenants else {}
        tokens = "".join(f'tenants.{name}.token = "{name}"\n' for name in tenants)
        access = (
            f'operator_token = "operator"\n{tokens}' if tenants else "allow_open_admin = true\n"
        )
        self.settings = settings = hosts.logs / "musterd.toml"
        settings.write_text(access + more_settings)
        anywhere = "[::]" if hosts.ipv6 else "0.0.0.0"
        self._command = [
            *(binary("musterd"), "--config", settings, "--log-format=json", *flags),
            *("--listen", f"{anywhere}:{self.STANDING.port}"),
            *("--admin", f"{anywhere}:{self.ADMIN.port}"),
        ]
        self.start()
        hosts.variables["MUSTER_SERVER"] = "{}:{}".format(*self.ADMIN)

    def start(self):
        """Again, once `process` has ended."""
        self.process = self._host.start(*self._command)
        self.process.until(lambda: '"message":"ready"' in self.process.errors, "musterd is ready")

    def restart(self, number=signal.SIGKILL):
        self.process.kill(number)
        self.start()

    def _fetch(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(*self.ADMIN)) as admin:
            admin.sock = self._host.connect(*self.ADMIN)
            if self._tls:
                admin.sock = self._tls.wrap_socket(admin.sock, server_hostname=self.ADMIN.host)
            admin.request(method, path, body, self._headers)
            response = admin.getresponse()
            text = response.read().decode()
        assert response.status in (200, 201), text
        return text

    def call(self, method, path, **body):
        """The job API, as the operator."""
        return json.loads(self._fetch(method, f"/v1{path}", json.dumps(body) if body else None))

    def requests_served(self, operation):
        series = f'muster_request_duration_seconds_count{{operation="{operation}"}}'
        return self.metric(series)

    def metric(self, series):
        return samples(self._fetch("GET", "/metrics"))[series]

    def logged(self, message):
        records = map(json.loads, self.process.errors.splitlines())
        return [record for record in records if record.get("message") == message]

    def whereabouts(self, name):
        """What relays have reported, as {(host, state): ranks}."""
        found = self.call("GET", f"/jobs/{name}/why")["relayed_ranks"]
        return {(entry["host"], entry["state"]): entry["ranks"] for entry in found}

    def keys_of(self, job):
        return self._host.keys_at("store", job["port"])

    def leased(self):
        """The live leased jobs, by name."""
        return {job["name"]: job for job in self.jobs()}

    def jobs(self):
        """The live leased jobs. Several may have one name."""
        return [job for job in self.call("GET", "/jobs")["jobs"] if job["kind"] == "leased"]

    def job(self):
        """The only one."""
        [job] = self.jobs()
        return job


def entering(pid):
    kinds = ["--user", "--pid", "--net", "--mount"]
    return ["nsenter", f"--target={pid}", "--preserve-credentials", *kinds]
