"""Listens on loopback, and carries each connection to a port of a job or a container in a call of its own."""

import contextlib
import errno
import selectors
import socket
import struct
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

from gpufleet._connection import Connection
from gpufleet.inventory.v1 import forward_service_pb2 as api
from gpufleet_rpc import bulk
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError, InvalidArgumentError
from gpufleet_rpc.streams import CHUNK_BYTES

# Further ones wait to be accepted. A token may hold 1,000 calls open, and a process often 1,024 files.
MAX_CONNECTIONS = 200
_ATTEMPTS = 20
_PAUSE_SECONDS = 0.1


class Forwarding:
    """Local ports that lead to a target's, until it is closed or its `with` block ends."""

    def __init__(
        self,
        connection: Connection,
        target: str,
        node: int,
        ports: Sequence[tuple[int, int]],
        on_warning: Callable[[str], None],
    ) -> None:
        if not all(0 <= local < 2**16 and 0 < remote < 2**16 for local, remote in ports):
            raise InvalidArgumentError("A port is a number from 1 to 65535, and a local one may be 0.")
        self._connection, self._target, self._node, self._on_warning = connection, target, node, on_warning
        self._carried: set[_Carried] = set()
        self._changed, self._is_closed = threading.Condition(), False
        # The pairs as they were given, with the port that was picked in place of a 0.
        self.ports: list[tuple[int, int]] = []
        with contextlib.ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            woken, self._waker = map(stack.enter_context, socket.socketpair())
            self._selector.register(woken, selectors.EVENT_READ)
            for local, remote in ports:
                for listener in map(stack.enter_context, _listen(local)):
                    self._selector.register(listener, selectors.EVENT_READ, remote)
                self.ports.append((listener.getsockname()[1], remote))
            self._resources = stack.pop_all()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def watch(self) -> Generator[api.WatchPortsResponse, None, None]:
        """Yields at once, with a warning for each closed port, and once more when the target has ended."""
        ports = [remote for _, remote in self.ports]
        request = api.WatchPortsRequest(target=self._target, node=self._node, ports=ports)
        return self._connection.stream(request, api.WatchPortsResponse)

    def close(self, seconds: float = 0) -> None:
        """Stops listening, gives the open connections so long to end, and resets the rest."""
        with self._changed:
            if self._is_closed:
                return
            self._is_closed = True
            self._changed.notify_all()
        self._waker.send(b"x")
        self._accepting.join()
        self._resources.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._carried, seconds)
            for carried in self._carried:
                carried.cut()

    def _accept(self) -> None:
        while True:
            for key, _ in self._selector.select():
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed or len(self._carried) < MAX_CONNECTIONS)
                    if self._is_closed:
                        return
                    assert isinstance(key.fileobj, socket.socket)
                    try:
                        carried = _Carried(key.fileobj.accept()[0])
                    except OSError:
                        # As when this process has too many open files.
                        self._changed.wait(_PAUSE_SECONDS)
                        continue
                    self._carried.add(carried)
                threading.Thread(target=self._carry, args=(carried, key.data), daemon=True).start()

    def _carry(self, carried: "_Carried", port: int) -> None:
        first = api.ForwardRequest(target=self._target, node=self._node, port=port)
        parser: Any = bulk.Parser(api.ForwardResponse)
        try:
            carried.deliver(self._connection.converse(first, carried.requests(), parser))
        except GpufleetError as error:
            if not self._is_closed:
                self._on_warning(str(error))
        # The local side has hung up, or the client was closed.
        except (OSError, ValueError):
            pass
        finally:
            with self._changed:
                self._carried.remove(carried)
                self._changed.notify_all()
            carried.close()


class _Carried:
    """One local connection. A thread of gRPC's reads it, and its own thread writes it."""

    def __init__(self, local: socket.socket) -> None:
        self._local, self._reading = local, threading.Lock()
        self._is_over = threading.Event()
        local.setblocking(True)
        with contextlib.suppress(OSError):
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reset_on_close(True)

    def requests(self) -> Iterator[Any]:
        while data := self._receive():
            yield bulk.Data.of(data)
        yield api.ForwardRequest(end=True)
        # Only an exception from here can cancel the call.
        self._is_over.wait()
        raise ConnectionAbortedError

    def deliver(self, replies: Generator[api.ForwardResponse | bulk.Data, None, None]) -> None:
        with contextlib.closing(replies):
            for reply in replies:
                self._local.sendall(reply.data)
                if not isinstance(reply, bulk.Data) and reply.end:
                    self._local.shutdown(socket.SHUT_WR)
                    self._reset_on_close(False)

    def cut(self) -> None:
        self._is_over.set()
        # This wakes the reader, and tells the peer nothing.
        with contextlib.suppress(OSError):
            self._local.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self.cut()
        with self._reading:
            self._local.close()

    def _receive(self) -> bytes:
        with self._reading:
            data = self._local.recv(CHUNK_BYTES)
        if self._is_over.is_set():
            raise ConnectionAbortedError
        return data

    def _reset_on_close(self, resets: bool) -> None:
        """The peer must not take a stream that was cut for a whole one."""
        with contextlib.suppress(OSError):
            self._local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def _listen(port: int) -> list[socket.socket]:
    """On ::1 too, where a browser looks for `localhost` first."""
    for _ in range(1 if port else _ATTEMPTS):
        with contextlib.ExitStack() as stack:
            try:
                listeners = [stack.enter_context(_listener(socket.AF_INET, "127.0.0.1", port))]
                try:
                    listeners += [_listener(socket.AF_INET6, "::1", listeners[0].getsockname()[1])]
                except OSError as error:
                    if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                        raise
            except OSError as error:
                reasons = {errno.EADDRINUSE: "it is taken", errno.EACCES: "only root may"}
                reason = reasons.get(error.errno or 0, error.strerror)
                continue
            stack.pop_all()
            return listeners
    raise FailedPreconditionError(
        f"Cannot listen on the local port {port}: {reason}. "
        "Choose another as LOCAL:PORT, where 0 is any free one."
    )


def _listener(family: int, host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener
