"""Reads the top-level `networks` and `volumes`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpufleet.common.v1.project_pb2 import EngineResource
from gpufleet_compose.context import Context
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    entries,
    fields,
    flag,
    items,
    key_place,
    matching,
    named_entries,
    spelt,
    struct,
    text_map,
    translate,
)
from gpufleet_documents import Node

ENGINE_NAME = matching(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,254}", "a name of letters, digits, `.`, `_` and `-`")


def labels(node: Node) -> dict[str, str]:
    """Compose's own are left out. A file that was made from running containers has them."""
    for name, child in entries(node).items():
        if name.startswith("gpufleet."):
            raise key_place(child).error("Labels that start with `gpufleet.` are reserved. Rename it.")
    return {
        name: value for name, value in text_map(node).items() if not name.startswith("com.docker.compose.")
    }


def _table_reader(table: Table) -> Callable[[Node], Json]:
    return lambda node: translate(fields(node, table), table)


_POOL: Table = {
    "subnet": ("Subnet", spelt),
    "ip_range": ("IPRange", spelt),
    "gateway": ("Gateway", spelt),
    "aux_addresses": ("AuxiliaryAddresses", text_map),
}


def _pools(node: Node) -> list[Json]:
    by_subnet: dict[str, Json] = {}
    for pool in map(_table_reader(_POOL), items(node)):
        by_subnet.setdefault(pool.get("Subnet", ""), {}).update(pool)
    return list(by_subnet.values())


_IPAM: Table = {"driver": ("Driver", spelt), "config": ("Config", _pools), "options": ("Options", text_map)}
NETWORK: Table = {
    "driver": ("Driver", spelt),
    "driver_opts": ("Options", text_map),
    "labels": ("Labels", labels),
    "internal": ("Internal", flag),
    "attachable": ("Attachable", flag),
    "enable_ipv4": ("EnableIPv4", flag),
    "enable_ipv6": ("EnableIPv6", flag),
    "ipam": ("IPAM", _table_reader(_IPAM)),
}
VOLUME: Table = {
    "driver": ("Driver", spelt),
    "driver_opts": ("DriverOpts", text_map),
    "labels": ("Labels", labels),
}


@dataclass
class Resources:
    """The networks or the volumes that a project declares, and which of them its services use."""

    declared: dict[str, EngineResource] = field(default_factory=dict)
    used: dict[str, EngineResource] = field(default_factory=dict)
    # The folders of this machine that stand behind volumes.
    local_folders: dict[str, Node] = field(default_factory=dict)

    def use(self, key: str) -> str:
        resource = self.declared[key]
        self.used[resource.name] = resource
        return resource.name


def networks(section: Node | None, project: str) -> Resources:
    declared = {
        key: _resource(node, f"{project}_{key}", key, NETWORK) for key, node in named_entries(section).items()
    }
    return Resources(
        {"default": EngineResource(name=f"{project}_default", engine_config=struct({}))} | declared
    )


def volumes(section: Node | None, project: str, context: Context) -> Resources:
    found = Resources()
    for key, node in named_entries(section).items():
        volume = found.declared[key] = _resource(node, f"{project}_{key}", key, VOLUME)
        options = entries(entries(node).get("driver_opts"))
        is_bind = "o" in options and "bind" in spelt(options["o"]).split(",")
        if is_bind and (device := options.get("device")):
            found.local_folders[key] = device
            if not spelt(device).startswith("/"):
                volume.engine_config.get_or_create_struct("DriverOpts")["device"] = str(context.path(device))
    return found


def _resource(node: Node, own_name: str, key: str, table: Table) -> EngineResource:
    given = _without_old_external(fields(node, ("name", "external", *table)))
    is_external = "external" in given and flag(given["external"])
    if is_external and table is NETWORK:
        # Compose lets a network say how it was made elsewhere.
        given = {key: child for key, child in given.items() if key not in table}
    if is_external and (extra := next((name for name in given if name in table), None)):
        raise key_place(given[extra]).error(
            f"What is external is not created, so it takes no `{extra}`. Remove one."
        )
    name = (
        ENGINE_NAME(given["name"])
        if "name" in given and spelt(given["name"])
        else key
        if is_external
        else own_name
    )
    return EngineResource(name=name, external=is_external, engine_config=struct(translate(given, table)))


def _without_old_external(given: Fields) -> Fields:
    """`external: {name: x}` is how older files say `external: true` and `name: x`."""
    if (external := given.get("external")) and isinstance(external.value, dict):
        return given | fields(external, ("name",)) | {"external": Node(True, external.place)}
    return given
