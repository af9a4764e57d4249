"""A rank that needs no PyTorch. It parks a wait, prints its process id, and awaits its input."""

import os
import socket
import sys

from harness.pytorch_wire import PING, Connection, Op, request

host, port = os.environ["MUSTER_RELAY"].split(":")
store = Connection(socket.create_connection((host, int(port))))
store.call(
    request(Op.SET, b"address/" + os.environ["RANK"].encode(), os.environb.get(b"VALUE", b""))
)
store.socket.sendall(request(Op.WAIT, [os.environb.get(b"AWAITED", b"go")]).encode())
store.call(PING)
print(os.getpid(), flush=True)
sys.stdin.read()
