"""The GPUs in the topology of KFD, the compute half of amdgpu."""

from collections.abc import Collection
from dataclasses import dataclass

from gpufleet_accelerators import values
from gpufleet_accelerators.machine import Machine

_NODES = ("sys/class/kfd/kfd/topology/nodes", "sys/devices/virtual/kfd/kfd/topology/nodes")
_PCIE, _XGMI = "2", "11"


@dataclass(frozen=True)
class Node:
    """One GPU or partition in KFD's topology."""

    number: int
    folder: str
    # With the function bits, which hold the partition's number on a card that is split.
    address: str
    # Where the location has the partition's number in bits of its own.
    partition: int
    device: int | None
    render_node: str | None
    memory_mib: int | None
    target: str | None
    serial: str | None
    has_cpu_cores: bool
    hive: int | None
    cpu_node: int | None
    xgmi_peers: Collection[int]


@dataclass(frozen=True)
class Topology:
    """The GPUs that KFD lists, and whether that list is complete."""

    gpus: list[Node]
    is_present: bool
    # KFD refuses to describe a GPU that the reader's cgroup may not open.
    has_hidden_nodes: bool


def read(machine: Machine) -> Topology:
    root = next(filter(machine.exists, _NODES), _NODES[0])
    folders = {number: f"{root}/{name}" for number, name in values.numbered(machine.names(root), "").items()}
    nodes = {number: machine.read_fields(f"{folder}/properties", None) for number, folder in folders.items()}
    gpus = [
        _node(machine, number, folders[number], properties)
        for number, properties in nodes.items()
        if values.number(properties.get("simd_count"))
    ]
    return Topology(gpus, bool(nodes), any("simd_count" not in properties for properties in nodes.values()))


def _node(machine: Machine, number: int, folder: str, properties: dict[str, str]) -> Node:
    def get(key: str, bits: int = 32) -> int | None:
        return values.number(properties.get(key), bits=bits) or None

    domain, location = get("domain") or 0, get("location_id") or 0
    minor, version, hive = get("drm_render_minor"), get("gfx_target_version"), get("hive_id", 64)
    # A hive says who the peers are, and saves reading 64 links on each of 64 partitions.
    link_names = machine.names(f"{folder}/io_links")[: 1 if hive else None]
    links = [machine.read_fields(f"{folder}/io_links/{name}/properties", None) for name in link_names]

    def ends(kind: str) -> list[int]:
        numbers = (values.number(link.get("node_to")) for link in links if link.get("type") == kind)
        return [end for end in numbers if end is not None]

    bank = machine.read_fields(f"{folder}/mem_banks/0/properties", None)
    return Node(
        number=number,
        folder=folder,
        address=f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}",
        partition=location >> 28,
        device=get("device_id", 16),
        render_node=f"/dev/dri/renderD{minor}" if minor else None,
        memory_mib=values.mebibytes(bank.get("size_in_bytes"), "B"),
        target=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None,
        serial=values.serial(get("unique_id", 64)),
        has_cpu_cores=bool(get("cpu_cores_count")),
        hive=hive,
        cpu_node=next(iter(ends(_PCIE)), None),
        xgmi_peers=ends(_XGMI),
    )
