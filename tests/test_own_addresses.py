"""A port on the wildcard address is the server's own at every address of its host."""

import sys

from harness.processes import PROGRAMS, TESTS, run
from harness.stock import UNSHARE


def test_the_server_dials_its_own_port_at_none_of_its_addresses():
    output = run(*UNSHARE, sys.executable, PROGRAMS / "own_addresses.py", PYTHONPATH=str(TESTS))
    assert output == "10.7.0.1 10.7.0.2\n"
