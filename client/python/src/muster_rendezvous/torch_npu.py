"""`torch_npu_run`, with node 0 as a client of the job's store like every other node.

Start it as `python -m muster_rendezvous.torch_npu`, with `torch_npu_run`'s own arguments.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any, Callable

__all__: list[str] = []

# Where `is_server` is, by the number of positional arguments: in 6.0, and from 7.0.
_IS_SERVER_AT = {5: 3, 8: 5}


def _never_hosting(store: Callable[..., object]) -> Callable[..., object]:
    def connect(*arguments: object, **options: object) -> object:
        at = _IS_SERVER_AT.get(len(arguments))
        if at is None or not isinstance(arguments[at], bool):
            sys.exit(
                "muster_rendezvous.torch_npu: this torch_npu makes its ParallelStore in a way that "
                "is not known here. Start the ranks without its launcher"
            )
        return store(*arguments[:at], False, *arguments[at + 1 :], **options)

    return connect


def _main() -> None:
    try:
        rendezvous: Any = importlib.import_module("torch_npu.distributed.rendezvous")
        launcher = importlib.import_module("torch_npu.distributed.run")
    except ImportError as error:
        sys.exit(f"muster_rendezvous.torch_npu: cannot import torch_npu's launcher: {error}")
    rendezvous.ParallelStore = _never_hosting(rendezvous.ParallelStore)
    # Tiered ranks find their agent's proxy by this, and the agent would keep an inherited value.
    os.environ["PROXY_AGENT_PID_USE_LOCAL_SOCKET_PATH"] = str(os.getpid())
    launcher._main()


if __name__ == "__main__":
    _main()
