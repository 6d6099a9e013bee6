"""Reads a service's network attachments and extra hosts."""

from gpufleet_compose.ports import address_or_none, ip_address
from gpufleet_compose.resources import Resources
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    declared,
    entries,
    fields,
    integer,
    items,
    matching,
    part,
    spelt,
    text_map,
    texts,
    translate,
)
from gpufleet_documents import Node

_ADDRESSES: Table = {
    "ipv4_address": ("IPv4Address", address_or_none),
    "ipv6_address": ("IPv6Address", address_or_none),
    "link_local_ips": ("LinkLocalIPs", texts),
}
MAC_ADDRESS = matching(r"|[0-9a-fA-F]{2}([:-][0-9a-fA-F]{2}){5}", "an address such as 02:42:ac:11:00:02")
_PRIORITY = integer(-(2**31), 2**31)
_OPTIONS: Table = {
    "driver_opts": ("DriverOpts", text_map),
    "gw_priority": ("GwPriority", _PRIORITY),
    "ipv4_address": ("IPAddress", address_or_none),
    "mac_address": ("MacAddress", MAC_ADDRESS),
}


def attachments(name: str, service: Fields, networks: Resources) -> tuple[str, Json]:
    """The Engine's NetworkMode and EndpointsConfig."""
    chosen = entries(service.get("networks"))
    if (mode := service.get("network_mode")) and spelt(mode):
        if chosen:
            raise mode.place.error("`network_mode` cannot go with `networks`. Remove one.")
        return spelt(mode), {}
    joined = {
        declared(part(node.key or node, key), "network", networks.declared): fields(
            node, ("aliases", "interface_name", "priority", *{**_ADDRESSES, **_OPTIONS})
        )
        for key, node in chosen.items()
    } or {"default": {}}
    order = sorted(joined, key=lambda key: (-_priority(joined[key]), key))
    endpoints = {networks.use(key): _endpoint(name, joined[key]) for key in order}
    first = next(iter(endpoints))
    if "mac_address" in service:
        endpoints[first].setdefault("MacAddress", MAC_ADDRESS(service["mac_address"]))
    return first, endpoints


def _priority(given: Fields) -> int:
    return _PRIORITY(given["priority"]) if "priority" in given else 0


def _endpoint(service: str, given: Fields) -> Json:
    endpoint: Json = {"Aliases": [service, *texts(given.get("aliases"))]} | translate(given, _OPTIONS)
    if "interface_name" in given:
        options = endpoint.setdefault("DriverOpts", {})
        options["com.docker.network.endpoint.ifname"] = spelt(given["interface_name"])
    return endpoint | {"IPAMConfig": translate(given, _ADDRESSES)} if given else endpoint


def extra_hosts(node: Node) -> list[str]:
    lines = []
    for item in items(node):
        host, _, addresses = spelt(item).partition("=" if "=" in spelt(item) else ":")
        if not host or not addresses:
            raise item.expected("NAME=ADDRESS")
        for address in addresses.split(","):
            lines.append(
                f"{host}:{address if address == 'host-gateway' else ip_address(part(item, address))}"
            )
    return sorted(set(lines))
