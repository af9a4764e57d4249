"""`deploy/release`, and the real dpkg and rpm installing what it makes into a throw-away root."""

import os
import subprocess

from harness import environments
from harness.sandbox import DEPLOY


def release(output, *flags):
    # Not `run`, which turns name resolution off and has no patience for a compiler.
    path = f"{os.environ['PATH']}:{environments.install('rpm') / 'bin'}"
    command = [DEPLOY / "release", "--output", output, *flags]
    subprocess.run(command, env=os.environ | {"PATH": path}, cwd=output, check=True)
    return output


class Installer:
    """`host` is a `Sandbox` or a `Host`. From now on its /etc, /run and /var/lib are the root's,
    and the packages' scripts find a systemctl that only takes notes."""

    def __init__(self, host, root, folder):
        self.host, self.root, self._folder = host, root, folder
        files = {
            # The host has only one user and one group.
            "etc/passwd": "muster:x:0:0::/nonexistent:/bin/false\n",
            "etc/group": "muster:x:0:\n",
            "etc/hosts": "127.0.0.1 localhost\n",
            "run/systemd/system/.keep": "",
            "var/lib/dpkg/status": "",
            "stubs/systemctl": '#!/bin/sh\necho "$*" >> /run/systemctl.log\n',
        }
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        (root / "stubs/systemctl").chmod(0o755)
        for directory in ("etc", "run", "var/lib"):
            host.run("mount", "--no-mtab", "--bind", root / directory, f"/{directory}")
        self._path = f"{root / 'stubs'}:{os.environ['PATH']}"

    def systemctl_calls(self):
        return set((self.root / "run/systemctl.log").read_text().splitlines())


class Dpkg(Installer):
    def install(self):
        return self.call("--install", *self._folder.glob("*.deb"))

    def remove_server(self):
        self.call("--remove", "muster-server")

    def call(self, *arguments):
        options = [f"--root={self.root}", "--log=/dev/null"]
        force = "--force-script-chrootless,depends,bad-path"
        return self.host.run("dpkg", *options, force, *arguments, PATH=self._path)


class Rpm(Installer):
    def __init__(self, host, root, folder):
        super().__init__(host, root, folder)
        # rpm runs the scripts inside the root, so they need a shell and its tools there.
        for directory in ("bin", "lib", "lib64", "dev"):
            (root / directory).mkdir()
            host.run("mount", "--no-mtab", "--rbind", f"/{directory}/", root / directory)

    def install(self):
        # Over the same version, it runs the scripts as an upgrade does.
        return self.call("--reinstall", "--nodeps", *self._folder.glob("*.rpm"))

    def remove_server(self):
        self.call("--erase", "muster-server")

    def call(self, *arguments):
        macros = ["--define=_install_script_path /stubs:/bin", "--define=_tmppath /run"]
        options = [f"--root={self.root}", "--dbpath=/var/lib/rpm", "--noplugins", *macros]
        return self.host.run(environments.install("rpm") / "bin/rpm", *options, *arguments)


class Archive(Installer):
    """The steps of docs/operating/install.md."""

    def install(self):
        [archive] = self._folder.glob("*.tar.gz")
        self.host.run("tar", "-xf", archive, "-C", self.root)
        unpacked = self.root / archive.name.removesuffix(".tar.gz")
        self.host.run("cp", "-r", "--remove-destination", unpacked / "usr", self.root)
        self.host.run("cp", "-r", unpacked / "etc", self.root)
        return self.host.run(unpacked / "postinst", "configure", PATH=self._path)
