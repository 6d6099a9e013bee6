"""Describes the ports of a host that are in use, and tells which of them collide."""

import ipaddress
from typing import NamedTuple


class Port(NamedTuple):
    """A port of the host. The fields are those of `PublishedPort`."""

    # Empty is every address.
    host_ip: str
    published: int
    protocol: str
    # 0 if it leads to no container.
    target: int = 0

    def collides_with(self, other: "Port") -> bool:
        is_same = (self.published, self.protocol) == (other.published, other.protocol)
        return is_same and _overlap(self.host_ip, other.host_ip)


def _overlap(*addresses: str) -> bool:
    if not all(addresses):
        return True
    try:
        one, other = map(ipaddress.ip_address, addresses)
    except ValueError:
        return False
    return one.version == other.version and (one == other or one.is_unspecified or other.is_unspecified)
