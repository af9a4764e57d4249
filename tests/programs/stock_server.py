"""Hosts PyTorch's own TCPStore server for harness/stock.py.

Standard input is a Unix socket that carries commands; the process ends when it closes.
"""

import fcntl
import socket
import struct
import sys

from torch.distributed import TCPStore

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def bring_up_loopback():
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def start_store():
    # Left to itself the server binds every interface, which matters where there is no namespace.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def main():
    if "--isolated" in sys.argv:
        bring_up_loopback()
    control = socket.socket(fileno=0)
    while command := control.recv(64):
        if command == b"restart":
            store = start_store()
            control.send(str(store.port).encode())
        else:
            # A socket stays in the namespace that made it, whichever process holds it.
            with socket.create_connection((store.host, store.port)) as connection:
                socket.send_fds(control, [b"connected"], [connection.fileno()])


if __name__ == "__main__":
    main()
