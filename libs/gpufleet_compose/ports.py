"""Translates `ports` and `expose` to the Engine's port settings."""

import ipaddress
import re
from collections.abc import Iterator

from gpufleet_compose.values import Fields, Json, fields, integer, items, one_of, part, required, spelt
from gpufleet_documents import Node

MAX_PORTS = 10_000
_PROTOCOL = one_of("tcp", "udp", "sctp")
# The last three describe a port and change nothing on one host.
_LONG_KEYS = ("target", "published", "host_ip", "protocol", "mode", "name", "app_protocol")
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_FORM = "a port such as 8000, 8080:80 or 127.0.0.1:8080:80/tcp, from 1 to 65535"

# The container's port with its protocol, the host's address, and the host's port or range.
_Binding = tuple[str, str, str]


def ports(service: Fields) -> tuple[Json, Json]:
    """The Engine's ExposedPorts and PortBindings."""
    bindings: dict[_Binding, None] = {}
    exposed: Json = {}
    for key, read in (("ports", _published), ("expose", _exposed)):
        for item in items(service.get(key)):
            for binding in read(item):
                exposed[binding[0]] = {}
                if key == "ports":
                    bindings[binding] = None
            if max(len(exposed), len(bindings)) > MAX_PORTS:
                raise item.place.error(f"This is more than {MAX_PORTS:,} ports. Use `network_mode: host`.")
    published: Json = {}
    for port, address, host_port in bindings:
        published.setdefault(port, []).append({"HostIp": address, "HostPort": host_port})
    return exposed, published


def _exposed(node: Node) -> Iterator[_Binding]:
    numbers, protocol = _with_protocol(node)
    return ((f"{port}/{protocol}", "", "") for port in _range(node, numbers))


def _published(node: Node) -> Iterator[_Binding]:
    if isinstance(node.value, dict):
        yield _long(node)
        return
    numbers, protocol = _with_protocol(node)
    address, host, container = ["", "", *numbers.rsplit(":", 2)][-3:]
    address = address and ip_address(part(node, address))
    targets, host_ports = _range(node, container), _range(node, host, 0) if host else None
    if host_ports and len(targets) not in (1, len(host_ports)):
        raise node.expected("two ranges of the same length")
    for index, target in enumerate(targets):
        yield (
            f"{target}/{protocol}",
            address,
            str(host_ports[index]) if host_ports and len(targets) > 1 else host,
        )


def _long(node: Node) -> _Binding:
    given = fields(node, _LONG_KEYS)
    target = integer(1, 65535)(required(given, "target", node))
    if host := spelt(given["published"]) if "published" in given else "":
        _range(given["published"], host, 0)
    protocol = _PROTOCOL(given["protocol"]) if "protocol" in given else "tcp"
    return f"{target}/{protocol}", address_or_none(given["host_ip"]) if "host_ip" in given else "", host


def _with_protocol(node: Node) -> tuple[str, str]:
    numbers, _, protocol = spelt(node).partition("/")
    return numbers, _PROTOCOL(part(node, protocol.lower() or "tcp"))


def _range(node: Node, numbers: str, least: int = 1) -> range:
    found = _RANGE.fullmatch(numbers)
    if not found or not least <= int(found[1]) <= int(found[2] or found[1]) <= 65535:
        raise node.expected(_FORM)
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def address_or_none(node: Node) -> str:
    return spelt(node) and ip_address(node)


def ip_address(node: Node) -> str:
    address = spelt(node).removeprefix("[").removesuffix("]")
    try:
        ipaddress.ip_address(address)
    except ValueError:
        raise node.expected("written with an IP address such as 127.0.0.1 or [::1]") from None
    return address
