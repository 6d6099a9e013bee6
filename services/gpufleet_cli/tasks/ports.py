"""Reads a task's `ports`, which are forwarded to this machine."""

import re
from typing import NamedTuple

from gpufleet_documents import Node

_MOST = 2**16 - 1


class Port(NamedTuple):
    """A port of this machine, and the job's that it leads to."""

    # 0 is any that is free.
    local: int
    remote: int

    def __str__(self) -> str:
        """As `gpufleet forward` takes it."""
        return str(self.remote) if self.local == self.remote else f"{self.local}:{self.remote}"


def read(listed: Node) -> list[Port]:
    ports: list[Port] = []
    for node in listed.items():
        port = _port(node)
        if port.local and any(other.local == port.local for other in ports):
            raise node.place.error(f"The port {port.local} of this machine is given twice. Keep one.")
        ports.append(port)
    return ports


def _port(node: Node) -> Port:
    if isinstance(node.value, dict):
        fields = node.fields(("local_port", "container_port"))
        if "container_port" not in fields:
            raise node.place.error(
                "A port needs a `container_port`. The short form has no space after its `:`."
            )
        local = fields["local_port"].integer(1, _MOST) if "local_port" in fields else 0
        return Port(local, fields["container_port"].integer(1, _MOST))
    found = re.fullmatch(r"(?:([0-9]{1,5}|\*):)?([0-9]{1,5})", node.written)
    if not found or not all(0 < int(text) <= _MOST for text in found.groups() if text not in (None, "*")):
        raise node.expected(f'a port from 1 to {_MOST}, as in 6006, 8080:80 or "*:80"')
    return Port(0 if found[1] == "*" else int(found[1] or found[2]), int(found[2]))
