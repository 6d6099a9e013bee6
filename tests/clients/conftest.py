import contextlib
import socket
import threading

import pytest


class Relay:
    """Stands between a client and a server, so that a test can break the connection while both run on."""

    def __init__(self, server):
        host, port = server.split(":")
        self._server = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._is_open = True
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def broken(self):
        self._is_open = False
        _hang_up(*self._sockets)
        yield
        self._is_open = True

    def close(self):
        for each in (self._listener, *self._sockets):
            _hang_up(each)
            each.close()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            self._sockets.append(near)
            far = socket.socket()
            self._sockets.append(far)
            if self._is_open and far.connect_ex(self._server) == 0:
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=_copy, args=ends, daemon=True).start()
            else:
                _hang_up(near)


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay_to():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(Relay(str(server))))
