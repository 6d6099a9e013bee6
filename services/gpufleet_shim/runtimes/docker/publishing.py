"""Reads the ports that a container publishes, and those that it asks for."""

import re
from collections.abc import Iterable, Iterator

from gpufleet_docker.engine import Json
from gpufleet_shim.runtimes.ports import Port

_RANGE = re.compile(r"([1-9][0-9]{0,4})(?:-([0-9]{1,5}))?")
_HIGHEST = 65535


def of_listed(entry: Json) -> tuple[Port, ...]:
    # Podman lists the ports of a container that has stopped, too.
    listed = entry.get("Ports") if entry["State"] in ("running", "paused") else None
    return _distinct(
        Port(port.get("IP") or "", port["PublicPort"], port.get("Type") or "tcp", port["PrivatePort"])
        for port in listed or ()
        if port.get("PublicPort")
    )


def of_inspected(inspected: Json) -> tuple[Port, ...]:
    bindings = inspected["NetworkSettings"].get("Ports") if inspected["State"]["Running"] else None
    return _distinct(choices[0] for choices in _choices(bindings))


def wanted(host_config: Json) -> list[list[Port]]:
    """For each binding, the ports of which it takes one. Those that the engine is to choose are left out."""
    return list(_choices(host_config.get("PortBindings")))


def _choices(bindings: Json | None) -> Iterator[list[Port]]:
    for exposed, entries in (bindings or {}).items():
        target, _, protocol = exposed.partition("/")
        for entry in entries or ():
            if (found := _RANGE.fullmatch(entry.get("HostPort") or "")) and _RANGE.fullmatch(target):
                numbers = range(int(found[1]), min(int(found[2] or found[1]), _HIGHEST) + 1)
                address, inside = entry.get("HostIp") or "", int(target.partition("-")[0])
                if numbers:
                    yield [Port(address, number, protocol or "tcp", inside) for number in numbers]


def _distinct(ports: Iterable[Port]) -> tuple[Port, ...]:
    """The engine lists a port on every address twice, once for each version of IP."""
    everywhere = ("0.0.0.0", "::")
    return tuple(sorted({one._replace(host_ip="") if one.host_ip in everywhere else one for one in ports}))
