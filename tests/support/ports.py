"""Loopback ports that stay free while a service is stopped and started again.

They lie outside the kernel's ephemeral range, so no outgoing connection or listener on port 0 gets one.
Each process of the tests reserves blocks of its own, and hands out no port twice.
"""

import random
import socket
import threading
from pathlib import Path

BLOCK_SIZE = 50
# Above the product's default ports, and those that a shim installed over SSH tries after them.
_LOWEST = 10000
_reservations = []
_lock = threading.Lock()


def ephemeral_ports():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return range(first, last + 1)


def free_port():
    with _lock:
        port = next(_ports, None)
    assert port, f"No port from {_LOWEST} up is free outside the ephemeral {ephemeral_ports()}."
    return port


def free_address():
    return f"127.0.0.1:{free_port()}"


def _reserved_ports():
    ephemeral = ephemeral_ports()
    blocks = [range(first, first + BLOCK_SIZE) for first in range(_LOWEST, 2**16 - BLOCK_SIZE, BLOCK_SIZE)]
    random.Random().shuffle(blocks)
    for block in blocks:
        if block[0] not in ephemeral and block[-1] not in ephemeral and _reserve(block):
            yield from filter(_is_unused, block)


def _reserve(block):
    # An abstract socket's name is unique in the network namespace, as a port is, and ends with the process.
    reservation = socket.socket(socket.AF_UNIX)
    try:
        reservation.bind(f"\0gpufleet-test-ports-{block.start}")
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    return True


def _is_unused(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        # A child that another thread is starting has a copy until its exec, which must not keep the port.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return True


_ports = _reserved_ports()
