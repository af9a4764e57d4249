"""A host that loses power sends no FIN."""

import sys

from harness.processes import PROGRAMS, TESTS, run
from harness.stock import UNSHARE


def test_a_vanished_host_is_found_out_and_costs_nobody_else_anything(io):
    # The program makes the assertions, since it alone can reach the server.
    output = run(
        *UNSHARE, sys.executable, PROGRAMS / "vanishing_host.py", io, PYTHONPATH=str(TESTS)
    )
    assert output == "192.0.2.2 unreachable 3\n"
