"""Has a `TCPStore` dial another address than it was given, and never host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Tuple

import torch.distributed as dist

Address = Tuple[str, int]

_PARAMETERS = ("host_name", "port", "world_size", "is_master")


def redirect(route: Callable[[dict[str, Any]], Address | None]) -> None:
    """`route` gets each new store's arguments, which it may change. `None` leaves it as it is."""
    kind: Any = dist.TCPStore
    connect, host_of, port_of = kind.__init__, kind.host.fget, kind.port.fget
    asked_for: dict[Address, Address] = {}

    @functools.wraps(connect)
    def redirected(store: object, *arguments: object, **options: Any) -> None:  # noqa: ANN401
        given = {**dict(zip(_PARAMETERS, arguments)), **options}
        is_named = isinstance(given.get("host_name"), str) and isinstance(given.get("port"), int)
        if is_named and (address := route(given)):
            asked_for[address] = given["host_name"], given["port"]
            given.update(host_name=address[0], port=address[1], is_master=False)
            if len(arguments) > len(_PARAMETERS):
                arguments = (*map(given.pop, _PARAMETERS), *arguments[len(_PARAMETERS) :])
            else:
                arguments = ()
            options = given
        connect(store, *arguments, **options)

    def address_of(store: object) -> Address:
        """A program may pass this on to another node."""
        dialled = host_of(store), port_of(store)
        return asked_for.get(dialled, dialled)

    kind.__init__ = redirected
    kind.host = property(lambda store: address_of(store)[0])
    kind.port = property(lambda store: address_of(store)[1])
