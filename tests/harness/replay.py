"""Plays a script of requests over several connections and records what comes back.

Nothing orders two connections but a reply, so each step ends with one before the next begins.
"""

import contextlib
import itertools
import socket
from dataclasses import dataclass

from harness.pytorch_wire import PING, Connection, Request


@dataclass(frozen=True)
class Send:
    """Pipelined requests on one connection."""

    connection: int
    requests: list[Request]
    # The last request is a WAIT or BARRIER that gets no reply in this step.
    parks: bool = False
    # Other connections whose wait this step completes.
    releases: tuple[int, ...] = ()
    # Offsets at which the bytes are split into separate segments.
    cuts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Close:
    """The end of a connection: the server refuses `offence`, or without one the client hangs up."""

    connection: int
    offence: Request | None = None


def replay(script, server, after_close=lambda: None):
    """Yields the replies to each step. A connection opens when a step first names it."""
    with contextlib.ExitStack() as cleanup:

        def connect():
            return cleanup.enter_context(contextlib.closing(Connection(server.connect())))

        bystander = connect()
        connections = {}
        for step in script:
            if step.connection not in connections:
                connections[step.connection] = connect()
            if isinstance(step, Send):
                yield send(step, connections, bystander)
            else:
                yield close(step, connections.pop(step.connection))
                after_close()


def send(step, connections, bystander):
    connection = connections[step.connection]
    encoded = b"".join(request.encode() for request in step.requests)
    for start, end in itertools.pairwise([0, *step.cuts, len(encoded)]):
        if start:
            # Gives the server a turn, so that the pieces do not merge in its socket buffer.
            bystander.call(PING)
        connection.socket.sendall(encoded[start:end])
    connection.socket.sendall(PING.encode())
    answered = step.requests[:-1] if step.parks else step.requests
    replies = [connection.read_reply(request) for request in [*answered, PING]]
    return replies + [connections[released].read(1) for released in step.releases]


def close(step, connection):
    if step.offence:
        connection.socket.sendall(step.offence.encode())
    else:
        connection.socket.shutdown(socket.SHUT_WR)
    return [connection.read_until_closed()]


def assert_same_replies(script, reference, subject, **options):
    expected = list(replay(script, reference))
    with contextlib.closing(replay(script, subject, **options)) as actual:
        for index, wanted in enumerate(expected):
            try:
                got = next(actual)
            except OSError as error:
                got = error
            if got != wanted:
                history = "\n".join(map(repr, script[max(0, index - 10) : index + 1]))
                raise AssertionError(
                    f"replies differ at step {index}, the last of these:\n{history}\n"
                    f"expected {repr(wanted)[:2000]}\n     got {repr(got)[:2000]}"
                )
