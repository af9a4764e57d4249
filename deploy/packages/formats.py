"""The release's file formats.

Each function finds every package's files in `trees`, under the package's name. It has the empty
folder `work` to itself, and writes what it makes to `output`.
"""

from __future__ import annotations

import hashlib
import platform
import re
import shutil
from pathlib import Path

from binaries import Build
from contents import NODE, PACKAGES, Package
from tools import HERE, REPOSITORY, fetch, run

MACHINE = platform.machine()
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

# rpm gives a script the number of versions that will be installed. Ours take dpkg's words.
RPM_SCRIPTS = {
    "post": ("postinst", 'if [ "$1" = 1 ]; then set -- configure; else set -- configure again; fi'),
    "preun": ("prerm", 'if [ "$1" = 0 ]; then set -- remove; else set -- upgrade; fi'),
    "postun": ("postrm", 'if [ "$1" = 0 ]; then set -- remove; else set -- upgrade; fi'),
}

RPM_MACROS = (
    # What RHEL 8's rpm can read, whichever rpm builds it.
    "_rpmformat 4",
    "_binary_payload w3.gzdio",
    "_binary_filedigest_algorithm 8",
    # The files go in as they are.
    "__os_install_post %{nil}",
    "debug_package %{nil}",
    "_build_id_links none",
    "_buildhost localhost",
    "_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm",
)


def deb(build: Build, trees: Path, work: Path, output: Path) -> None:
    version, architecture = package_version(build), DEBIAN_ARCHITECTURES[MACHINE]
    for package in PACKAGES:
        root = shutil.copytree(trees / package.name, work / package.name)
        if package.is_server:
            # Earlier packages had the unit there. Where /lib is a link to /usr/lib, dpkg would
            # install it under the new name and then delete it under the old.
            (root / "lib").mkdir()
            (root / "usr/lib/systemd").rename(root / "lib/systemd")
        files = files_in(root)
        depends = [f"libc6 (>= 2.{build.glibc})"]
        depends += ["libgcc-s1"] if build.needs_libgcc else []
        depends += [f"{NODE.name} (= {version})", "passwd"] if package.is_server else []
        description = package.description.replace("\n", "\n ")
        control = {
            "control": [
                f"Package: {package.name}",
                f"Version: {version}",
                f"Architecture: {architecture}",
                "Maintainer: The Muster authors",
                f"Installed-Size: {sum((root / it).stat().st_size for it in files) // 1024}",
                f"Depends: {', '.join(depends)}",
                "Recommends: ca-certificates",
                "Section: net",
                "Priority: optional",
                f"Description: {package.summary}\n {description}",
            ],
            "md5sums": [f"{md5(root / it)}  {it}" for it in files],
            "conffiles": [f"/{it}" for it in files if is_setting(it)],
        }
        (root / "DEBIAN").mkdir()
        for name, lines in control.items():
            (root / "DEBIAN" / name).write_text("".join(f"{line}\n" for line in lines))
        if package.is_server:
            for script in ("postinst", "prerm", "postrm"):
                run("install", "--mode=755", HERE / script, root / "DEBIAN")
        file = output / f"{package.name}_{version}_{architecture}.deb"
        run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z3", "--build", root, file)


def rpm(build: Build, trees: Path, work: Path, output: Path) -> None:
    for package in PACKAGES:
        spec = work / f"{package.name}.spec"
        spec.write_text(rpm_spec(package, build, trees / package.name))
        macros = (*RPM_MACROS, f"_topdir {work}", f"_tmppath {work}", f"_rpmdir {output}")
        options = ("--quiet", "--nodeps", f"--dbpath={work / 'database'}")
        run("rpmbuild", "-bb", *options, *(f"--define={it}" for it in macros), spec)


def rpm_spec(package: Package, build: Build, root: Path) -> str:
    version = package_version(build)
    requires = [f"glibc >= 2.{build.glibc}"]
    requires += ["libgcc"] if build.needs_libgcc else []
    requires += [f"{NODE.name} = {version}"] if package.is_server else []
    lines = [
        f"Name: {package.name}",
        f"Version: {version}",
        "Release: 1",
        f"Summary: {package.summary}",
        "License: MIT OR Apache-2.0",
        "AutoReqProv: no",
        f"Requires: {', '.join(requires)}",
        "Requires(post): coreutils, shadow-utils" if package.is_server else "",
        "Recommends: ca-certificates",
        f"%description\n{package.description}",
        f"%install\nmkdir -p '%{{buildroot}}'\ncp -a '{root}/.' '%{{buildroot}}'",
    ]
    if package.is_server:
        for section, (script, prelude) in RPM_SCRIPTS.items():
            lines += [f"%{section}", prelude, (HERE / script).read_text().replace("%", "%%")]
    lines += ["%files", "%defattr(-,root,root,-)"]
    for path in sorted(root.rglob("*")):
        name = str(path.relative_to(root))
        if path.is_file():
            lines.append(f'{"%config(noreplace) " * is_setting(name)}"/{name}"')
        # Not /etc/muster: at each upgrade, rpm would undo the group and mode that postinst gave it.
        elif re.match(r"usr/(share|share/doc|libexec)/muster", name):
            lines.append(f'%dir "/{name}"')
    return "\n".join(lines) + "\n"


def archive(build: Build, trees: Path, work: Path, output: Path) -> None:
    name = f"muster-{build.version}-linux-{MACHINE}"
    for package in PACKAGES:
        shutil.copytree(trees / package.name, work / name, dirs_exist_ok=True)
    run("install", "--mode=755", HERE / "postinst", work / name)
    options = ("--sort=name", "--owner=root:0", "--group=root:0", "--use-compress-program=gzip -3")
    run("tar", "--create", *options, "--file", output / f"{name}.tar.gz", name, cwd=work)


def wheel(build: Build, trees: Path, work: Path, output: Path) -> None:
    """What `maturin build` would make, without compiling `muster` a second time."""
    tools = fetch("maturin==1.16.0", "wheel==0.48.0")
    source = REPOSITORY / "client/python"
    run(tools / "maturin", "pep517", "write-dist-info", "--metadata-directory", work, cwd=source)
    [metadata] = work.iterdir()
    tag = f"Tag: py3-none-manylinux_2_{build.glibc}_{MACHINE}"
    (metadata / "WHEEL").write_text(re.sub("Tag: .*", tag, (metadata / "WHEEL").read_text()))
    bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source / "src/muster_rendezvous", work / "muster_rendezvous", ignore=bytecode)
    command = metadata.with_suffix(".data") / "scripts/muster"
    run("install", "-D", trees / NODE.name / "usr/bin/muster", command)
    run(tools / "wheel", "pack", "--dest-dir", output, work)


def package_version(build: Build) -> str:
    # To dpkg and rpm, 1.0.0~rc.1 comes before 1.0.0.
    return build.version.replace("-", "~")


def files_in(root: Path) -> list[str]:
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def is_setting(file: str) -> bool:
    return file.startswith("etc/")


def md5(file: Path) -> str:
    return hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest()
