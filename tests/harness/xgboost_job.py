"""Running tests/programs/xgboost_job.py, and reading what it prints."""

import functools
import json

from harness.processes import PROGRAMS, run
from harness.stock import UNSHARE

PROGRAM = PROGRAMS / "xgboost_job.py"
# Neither in order as numbers nor as text.
TASKS = ("9", "10", "2")


def reports(output):
    """The stock tracker writes to the same stream."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def trained(output):
    """Each task's rank, world size and model, from workers that all exited cleanly."""
    *workers, last = reports(output)
    assert last == {"statuses": [0] * len(TASKS)}
    return {worker.pop("task"): worker for worker in workers}


@functools.cache
def trained_with_stock_tracker(python, sort_by):
    # It needs a default route to start, so its namespace gets one that leads nowhere.
    network = 'ip link set lo up && ip route add default dev lo && exec "$@"'
    return trained(
        run(*UNSHARE, "sh", "-c", network, "sh", python, PROGRAM, "stock", sort_by, *TASKS)
    )
