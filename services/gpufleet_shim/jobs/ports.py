"""Reserves the port at which a job's nodes meet."""

import contextlib
import random
import socket

# Below the ports that Kubernetes and outgoing connections take.
_PORTS = range(20_000, 30_000)
_TRIES = 100


class Reservation:
    """Keeps every shim on this machine from choosing a port again, and leaves it free for the job.

    It is an abstract socket, whose name is unique in the network namespace, as a port is.
    """

    def __init__(self, port: int) -> None:
        """Raises `OSError` if it is reserved already."""
        self.port = port
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(f"\0gpufleet-master-port-{port}")
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()


def reserve_any() -> Reservation | None:
    for _try in range(_TRIES):
        port = random.choice(_PORTS)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return Reservation(port)
    return None


def reserve_again(port: int) -> Reservation | None:
    """For an execution that has outlasted a shim, and may be listening there."""
    with contextlib.suppress(OSError):
        return Reservation(port) if port else None
    return None
