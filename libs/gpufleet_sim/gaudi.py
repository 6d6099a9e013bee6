"""Simulates Intel Gaudi modules: the PCI bus, the driver's attributes and hl-smi."""

import random
from collections.abc import Collection
from dataclasses import dataclass

from gpufleet_sim.readings import figures
from gpufleet_sim.tree import Tree

_FIRST_BUS = 0xD0
_FIRST_PID = 43000


@dataclass(frozen=True)
class Model:
    """The specifications of a simulated Gaudi model."""

    product: str
    device: int
    memory_mib: int


MODELS = {
    "Gaudi": Model("HL-205", 0x1000, 32768),
    "Gaudi2": Model("HL-225", 0x1020, 98304),
    "Gaudi3": Model("HL-325L", 0x1060, 131072),
}


def add_gaudi(
    tree: Tree,
    *,
    model: str = "Gaudi3",
    count: int = 8,
    driver: str = "1.21.0-5a1d0c7",
    tool: bool = True,
    busy: Collection[int] = (),
) -> list[str]:
    """Adds up to 16 modules, and returns their folders in sysfs."""
    spec = MODELS[model]
    serials = random.Random(f"{tree.root.name} gaudi")
    tree.write("sys/module/habanalabs/version", driver)
    tree.link("proc/1/fd/0", "dev/null")
    folders, rows = [], ["index, module_id, name, bus_id, uuid, memory.total [MiB], driver_version"]
    readings = ["uuid, utilization.aip [%], memory.used [MiB], temperature.aip [C], power.draw [W]"]
    for index in range(count):
        address, module = f"0000:{_FIRST_BUS + index:02x}:00.0", count - 1 - index
        folder = tree.add_pci(
            address,
            f"1da3:{spec.device:04x}",
            class_code=0x120000,
            driver="habanalabs",
            numa_node=2 * index // count,
        )
        tree.write(f"{folder}/device_type", model.upper())
        tree.write(f"{folder}/module_id", module)
        tree.write(f"{folder}/status", "Operational")
        tree.write(f"{folder}/accel/accel{index}/dev", f"261:{index}")
        tree.write(f"{folder}/infiniband_verbs/uverbs{index}/ibdev", f"hlib_{index}")
        for node in ("accel/accel", "accel/accel_controlD", "infiniband/uverbs"):
            tree.write(f"dev/{node}{index}")
        pid = _FIRST_PID + index
        tree.remove(f"proc/{pid}")
        if index in busy:
            tree.add_process(pid)
            tree.link(f"proc/{pid}/fd/3", f"dev/accel/accel{index}")
        folders.append(folder)
        uuid = f"01P0-SIMULATED-{serials.getrandbits(32):08X}"
        rows.append(f"{index}, {module}, {spec.product}, {address}, {uuid}, {spec.memory_mib}, {driver}")
        now = figures(uuid, model, spec.memory_mib, busy=index in busy)
        readings.append(", ".join((uuid, *now.as_cells())))
    if tool:
        when_asked = ("case $2 in *power.draw*) cat <<'END'", *readings, "END", "exit;; esac")
        tree.add_tool("usr/bin/hl-smi", "\n".join((*when_asked, "cat <<'END'", *rows, "END")))
    return folders
