"""Another job may find the roll call's port. What it says there does not end this one."""

import json
import socket

from muster.dist.monitor.hub import Hub
from support import wait_until


def test_a_hello_without_the_secret_is_dropped():
    hub = Hub(socket.create_server(("127.0.0.1", 0)), world_size=2, timeout=60)
    hub.start()
    hello = {"rank": 0, "world_size": 4, "host": "localhost", "pid": 1}
    with socket.create_connection(hub.listener.getsockname(), timeout=30) as stranger:
        stranger.sendall(json.dumps({"hello": hello}).encode() + b"\n")
        assert stranger.recv(100) == b""
    assert not hub.members and not hub.verdict
    with socket.create_connection(hub.listener.getsockname(), timeout=30) as member:
        message = {"hello": hello | {"world_size": 2}, "secret": hub.secret}
        member.sendall(json.dumps(message).encode() + b"\n")
        wait_until(lambda: hub.members)
        hub.closing = True
        hub.join()
