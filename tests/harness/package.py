"""The Python package as users get it: built into a wheel, and installed."""

import shutil
import sys
import zipfile

from harness.processes import TESTS, run

SOURCE = TESTS.parent / "client" / "python"


def install(directory):
    """Returns a directory under `directory` that, on PYTHONPATH, makes the package installed."""
    # A build leaves files beside its source.
    source = shutil.copytree(SOURCE, directory / "source")
    options = ["--quiet", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", directory, source)
    [wheel] = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"
