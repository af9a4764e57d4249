"""The TCPStore protocol on a bare socket, sharing no code with the server."""

import enum
import reprlib
import socket
import struct
from typing import NamedTuple


class Op(enum.IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    GETNUMKEYS = 7
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18


class Request(NamedTuple):
    op: Op
    fields: tuple

    def encode(self):
        if self.op in (Op.VALIDATE, Op.PING):
            return struct.pack("<BI", self.op, *self.fields)
        return bytes([self.op]) + encode_field(self.fields)

    def __repr__(self):
        return f"{self.op.name} {reprlib.repr(self.fields)}"


def request(op, *fields):
    return Request(op, fields)


def encode_field(field):
    match field:
        case int():
            return struct.pack("<q", field)
        case bytes():
            return encode_field(len(field)) + field
        case list():
            return encode_field(len(field)) + encode_field(tuple(field))
        case tuple():
            return b"".join(map(encode_field, field))
    raise TypeError(field)


VALIDATE = request(Op.VALIDATE, 0x3C85F7CE)
PING = request(Op.PING, 0x600DF00D)
CANCEL_WAIT = request(Op.CANCEL_WAIT)


class Connection:
    """A validated connection. Replies come back as the bytes that were on the wire."""

    def __init__(self, connected):
        self.socket = connected
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = connected.makefile("rb")
        self.socket.sendall(VALIDATE.encode())
        assert self.call(PING) == PING.encode()[1:]

    def close(self):
        self._input.close()
        self.socket.close()

    def call(self, request):
        self.socket.sendall(request.encode())
        return self.read_reply(request)

    def read_reply(self, request):
        match request.op:
            case Op.VALIDATE | Op.SET | Op.APPEND | Op.MULTI_SET | Op.QUEUE_PUSH:
                return b""
            case Op.CHECK | Op.WAIT | Op.CANCEL_WAIT | Op.BARRIER:
                return self.read(1)
            case Op.PING:
                return self.read(4)
            case Op.ADD | Op.GETNUMKEYS | Op.DELETE_KEY | Op.QUEUE_LEN:
                return self.read(8)
            case Op.GET | Op.COMPARE_SET:
                return self._read_blob()
            case Op.MULTI_GET:
                return b"".join(self._read_blob() for _ in request.fields[0])
            case Op.QUEUE_POP:
                raw, length = self._read_count()
                return raw + self._read_blob() if length else raw
            case Op.LIST_KEYS:
                # Sorted, since the protocol leaves the order open.
                raw, count = self._read_count()
                return raw + b"".join(sorted(self._read_blob() for _ in range(count)))

    def read(self, size):
        received = self._input.read(size)
        if len(received) < size:
            raise ConnectionError(f"closed after {received!r}, of {size} bytes")
        return received

    def read_until_closed(self):
        try:
            return self._input.read()
        except ConnectionResetError:
            return b""

    def _read_count(self):
        raw = self.read(8)
        count = int.from_bytes(raw, "little")
        if count > 1 << 30:
            raise ConnectionError(f"the stream is out of step: {raw!r} is no length")
        return raw, count

    def _read_blob(self):
        raw, size = self._read_count()
        return raw + self.read(size)
