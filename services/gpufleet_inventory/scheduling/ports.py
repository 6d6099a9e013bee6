"""Tells whether the ports that work would publish on a host are free.

A port is written `[ADDRESS:]NUMBER[/PROTOCOL]`. By default it is on every address, and TCP.
"""

from collections import defaultdict
from collections.abc import Iterable

_EVERY_ADDRESS = ("", "0.0.0.0", "::")


def written(address: str, number: int | str, protocol: str) -> str:
    on = "" if address in _EVERY_ADDRESS else f"{address}:"
    return f"{on}{number}" if protocol in ("", "tcp") else f"{on}{number}/{protocol}"


class TakenPorts:
    """The ports of one host, each with who has it."""

    def __init__(self, host_name: str) -> None:
        self._host_name = host_name
        # By number and protocol, and then by address.
        self._holders = defaultdict[str, dict[str, str]](dict)

    def add(self, ports: Iterable[str], holder: str) -> None:
        for address, _, number in (port.rpartition(":") for port in ports):
            self._holders[number].setdefault(address, holder)

    def clash(self, ports: Iterable[str]) -> str:
        """A sentence about the first that is taken. Empty if all are free."""
        for address, _, number in (port.rpartition(":") for port in ports):
            for other, holder in self._holders.get(number, {}).items():
                if other == address or not (other and address):
                    return f"Port {number} of {self._host_name} is taken by {holder}."
        return ""
