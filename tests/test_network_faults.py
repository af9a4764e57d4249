"""Faults that take a network namespace. Only a program inside it can reach the server."""

import sys

from harness.processes import PROGRAMS, TESTS, run
from harness.stock import UNSHARE


def run_isolated(program, io):
    return run(*UNSHARE, sys.executable, PROGRAMS / program, io, PYTHONPATH=str(TESTS))


def test_a_vanished_host_is_found_out_and_costs_nobody_else_anything(io):
    assert run_isolated("vanishing_host.py", io) == "192.0.2.2 unreachable 3\n"


def test_ranks_that_overflow_the_backlog_are_all_served_in_the_end(io):
    assert run_isolated("full_backlog.py", io).split() == [str(count) for count in range(1, 25)]
