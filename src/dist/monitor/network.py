"""Sockets for the store and the roll call. Neither has authentication, so neither unpickles."""

import fcntl
import json
import os
import select
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..identity import DistError, is_loopback

Message = dict[str, Any]

_SIOCGIFADDR = 0x8915
_LONGEST_MESSAGE = 1 << 20

# A loader worker that kept its parent's connection open would hide the parent's death.
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_private() -> None:
    for sock in _private:
        sock.close()


os.register_at_fork(after_in_child=_close_private)


def private(sock: socket.socket) -> socket.socket:
    """Keeps a socket from forked children."""
    _private.add(sock)
    return sock


def listen(address: str, port: int = 0) -> socket.socket:
    """Listens on loopback if that is where peers look, and else on every address."""
    host = address if is_loopback(address) else ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)
    except OSError as error:
        cause = f"Rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}"
        remedy = "Set MASTER_PORT to a free one. Under dist=slurm, each start picks another."
        raise DistError(f"{cause}. {remedy}") from None


def connect(address: str, port: int | Callable[[], int]) -> socket.socket:
    """Tries until it works; the roll call keeps the time. torch's own retries back off slowly.

    A `port` that is a function is asked anew for each try.
    """
    pause = 0.005
    while True:
        where = address, port() if callable(port) else port
        try:
            sock = socket.create_connection(where, timeout=5)
        except OSError as error:
            if error.errno == socket.EAI_NONAME:
                raise DistError(f"{address} is no known host. Check MASTER_ADDR.") from None
        else:
            if sock.getsockname() != sock.getpeername():  # On loopback TCP can reach itself.
                return sock
            sock.close()
        time.sleep(pause)
        pause = min(pause * 1.2, 0.5)


def local_address(sock: socket.socket) -> str:
    """This end's address; an IPv4 one without its IPv6 prefix."""
    return sock.getsockname()[0].removeprefix("::ffff:")


def interface_of(address: str) -> str | None:
    """The name of the network interface with this address, where it can be told."""
    names = [name for _, name in socket.if_nameindex()]
    if is_loopback(address):
        return next((name for name in names if name in ("lo", "lo0")), None)
    with socket.socket() as probe:
        for name in names if sys.platform == "linux" else []:
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


class Link:
    """One JSON object a line, both ways."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = private(sock)
        sock.settimeout(1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = b""
        self.sending = threading.Lock()

    def send(self, **message: Any) -> None:
        """Sends one message, from any thread."""
        with self.sending, suppress(OSError):  # `receive` reports a broken link.
            self.sock.sendall(json.dumps(message).encode() + b"\n")

    def readable(self, seconds: float) -> bool:
        """Waits up to `seconds` for something to receive."""
        poll = select.poll()  # select() fails past 1,024 open files
        with suppress(ValueError):  # closed
            poll.register(self.sock, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def receive(self) -> list[Message] | None:
        """What has arrived on a readable socket; None once it is closed or talks nonsense."""
        try:
            data = self.sock.recv(1 << 16)
            *lines, self.unread = (self.unread + data).split(b"\n")
            messages = [dict(json.loads(line)) for line in lines]
        except (OSError, ValueError, TypeError):
            return None
        return messages if data and len(self.unread) < _LONGEST_MESSAGE else None

    def close(self) -> None:
        """Closes the link once the other end has had all that was sent."""
        # Closing with an answer unread would reset the connection, and lose what was last sent.
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)
        while self.receive() is not None:
            pass
        self.sock.close()


class Clock:
    """Leaves out time in which its thread did not run: a suspended job has not been waiting."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last = time.monotonic()

    def tick(self) -> float:
        """Advances `now` by at most two seconds, and returns it."""
        real = time.monotonic()
        self.now += min(real - self._last, 2.0)
        self._last = real
        return self.now
