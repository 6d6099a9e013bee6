"""The addresses at which others could reach a host."""

import contextlib
import re
import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address

from gpufleet_accelerators.machine import Machine

MAX_ADDRESSES = 64
_INTERNAL_INTERFACE = re.compile(
    r"lo$|loopback|docker|br-[0-9a-f]{12}$|veth|virbr|lx[cd]br|podman|cni|flannel|cali|cilium|kube-|nodelocaldns"
)
# WSL2's NAT takes its subnet from the first range, or a /20 of the second where the first is in use.
_WSL_NAT = IPv4Network("172.16.0.0/12")
_WSL_SECOND_NAT = IPv4Network("192.168.0.0/16")
_WSL_DNS_TUNNEL = IPv4Address("10.255.255.254")
_TEMPORARY_DEPRECATED_OR_TENTATIVE = 0x01 | 0x20 | 0x40


def own_addresses(machine: Machine) -> list[str]:
    found: list[IPv4Address | IPv6Address] = [*sorted(set(_ipv4(machine))), *sorted(set(_ipv6(machine)))]
    return [str(ip) for ip in found if not (ip.is_loopback or ip.is_link_local)][:MAX_ADDRESSES]


def _table(machine: Machine, name: str) -> str:
    """proc/net shows the reader's own network, which in a container is not that of the mounted host."""
    if not machine.is_real and (table := machine.read(f"proc/1/net/{name}")) is not None:
        return table
    return machine.read(f"proc/net/{name}") or ""


def _ipv4(machine: Machine) -> Iterator[IPv4Address]:
    routes = sorted(_routes(machine), key=lambda route: -route[1].prefixlen)
    wsl = machine.is_wsl
    trie = _table(machine, "fib_trie")
    for text in set(re.findall(r"-- ([0-9.]{7,15})\n(?:[ \t]+/.*\n)*?[ \t]+/32 host LOCAL", trie)):
        with contextlib.suppress(ValueError):
            address = IPv4Address(text)
            interface, network = next((route for route in routes if address in route[1]), ("", None))
            if not _INTERNAL_INTERFACE.match(interface) and not (wsl and _is_wsl_internal(address, network)):
                yield address


def _is_wsl_internal(address: IPv4Address, network: IPv4Network | None) -> bool:
    if network is None:
        return address == _WSL_DNS_TUNNEL or address in _WSL_NAT
    # With mirrored networking the address is Windows' own, on a subnet of any other size.
    return network.prefixlen == 20 and (address in _WSL_NAT or address in _WSL_SECOND_NAT)


def _routes(machine: Machine) -> Iterator[tuple[str, IPv4Network]]:
    """The subnets that are attached directly, each with its interface."""
    for line in _table(machine, "route").splitlines()[1:5000]:
        with contextlib.suppress(ValueError):
            interface, destination, gateway, _, _, _, _, mask, *_ = line.split()
            if int(mask, 16) and not int(gateway, 16):
                yield interface, IPv4Network(f"{_native(destination)}/{_native(mask)}", strict=False)


def _native(digits: str) -> IPv4Address:
    return IPv4Address(int.from_bytes(bytes.fromhex(digits), sys.byteorder))


def _ipv6(machine: Machine) -> Iterator[IPv6Address]:
    for line in _table(machine, "if_inet6").splitlines():
        with contextlib.suppress(ValueError):
            digits, _, _, _, flags, interface = line.split()
            lasting = not int(flags, 16) & _TEMPORARY_DEPRECATED_OR_TENTATIVE
            if lasting and not _INTERNAL_INTERFACE.match(interface):
                yield IPv6Address(bytes.fromhex(digits))
