"""PyTorch's own TCPStore server, for bench. It reports on stderr in musterd's words."""

import json
import signal
import socket
import sys

from torch.distributed import TCPStore

# Left to itself the server binds every interface. The kernel cuts the backlog to somaxconn.
listener = socket.create_server(("127.0.0.1", 0), backlog=2**31 - 1)
host, port = listener.getsockname()
store = TCPStore(
    host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
)
for line in ({"message": "listening", "address": f"{host}:{port}"}, {"message": "ready"}):
    print(json.dumps({"level": "INFO", **line}), file=sys.stderr, flush=True)
signal.pause()
