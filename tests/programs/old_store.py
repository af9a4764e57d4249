"""Every call that an old TCPStore has, on the job in the environment. Prints the results."""

import json
import os
from datetime import timedelta

from torch.distributed import TCPStore


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except RuntimeError:
        return "failed"


address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store = TCPStore(*address, is_master=False, timeout=timedelta(seconds=60))
store.set("a", "1")
# These clients crash on a one-byte result of compare_set, whatever the server.
results = {"add": store.add("a", 2), "swap": store.compare_set("a", "3", "new").decode()}

# A release that came after the time-out would be read as part of the next reply.
results["wait"] = attempt(store.wait, ["late"], timedelta(milliseconds=50))
store.set("late", "here")
# In 1.13 a wait's time-out stays on the socket until the next wait.
store.wait(["late"], timedelta(seconds=60))
results["after"] = store.add("n", 7)

if hasattr(store, "append"):
    # So long a key is sent before its value.
    store.append("k" * 2000, "y")
    store.multi_set(["b"], ["z"])
    results["multi"] = [value.decode() for value in store.multi_get(["k" * 2000, "b"])]
results["delete"] = attempt(store.delete_key, "a")
print(json.dumps(results))
