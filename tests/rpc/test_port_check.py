"""A check that a port is free leaves it free."""

import os
import socket

from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.listening import Listen
from tests.support.ports import free_port


def test_a_child_that_is_being_started_does_not_keep_a_checked_port(monkeypatch):
    copies, close = [], socket.socket.close

    def close_after_a_fork(probe):
        copies.append(os.dup(probe.fileno()))
        close(probe)

    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "close", close_after_a_fork)
        port = free_port()
        assert not Listen(TcpAddress("127.0.0.1", port), False).needs_tls()
    try:
        with socket.create_server(("127.0.0.1", port)):
            assert len(copies) >= 2
    finally:
        for copy in copies:
            os.close(copy)
