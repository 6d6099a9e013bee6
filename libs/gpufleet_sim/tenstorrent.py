"""Simulates Tenstorrent boards: the PCI bus, the driver's attributes and tt-smi."""

import json
import random
from collections.abc import Collection
from dataclasses import dataclass

from gpufleet_sim.readings import add_sensors, figures
from gpufleet_sim.tree import Tree

_FIRST_BUS = 0xE0
_FIRST_PID = 44000


@dataclass(frozen=True)
class Model:
    """The specifications of a simulated Tenstorrent board."""

    device: int
    card_type: str
    # The part of a board's id that tells its type.
    type_code: int
    # What tt-smi calls each chip behind one device node. Only the first is on the PCI bus.
    chips: tuple[str, ...]
    nodes: int = 1


MODELS = {
    "n150": Model(0x401E, "n150", 0x18, ("n150 L",)),
    "n300": Model(0x401E, "n300", 0x14, ("n300 L", "n300 R")),
    "p150": Model(0xB140, "p150a", 0x40, ("p150a",)),
    "p300": Model(0xB140, "p300a", 0x45, ("p300a",), nodes=2),
    "tt-galaxy-bh": Model(0xB140, "galaxy-blackhole", 0x47, ("tt-galaxy-bh",), nodes=32),
}


def add_tenstorrent(
    tree: Tree,
    *,
    model: str = "n300",
    count: int = 4,
    driver: str = "2.4.1",
    tool: bool = True,
    busy: Collection[int] = (),
) -> list[str]:
    """Adds boards with up to 32 device nodes in all, and returns the nodes' folders in sysfs.

    `busy` has the numbers of the nodes that a process holds.
    """
    spec = MODELS[model]
    serials = random.Random(f"{tree.root.name} tenstorrent")
    boards = [f"{spec.type_code << 36 | serials.getrandbits(36):016x}" for _ in range(count)]
    tree.write("sys/module/tenstorrent/version", driver)
    folders, chips = [], []
    for index in range(count * spec.nodes):
        address, board = f"0000:{_FIRST_BUS + index:02x}:00.0", boards[index // spec.nodes]
        device = tree.add_pci(
            address, f"1e52:{spec.device:04x}", class_code=0x120000, driver="tenstorrent", numa_node=0
        )
        folder = f"{device}/tenstorrent/tenstorrent!{index}"
        tree.write(f"{folder}/tt_card_type", spec.card_type)
        tree.write(f"{folder}/tt_serial", board.upper())
        tree.write(f"{folder}/tt_asic_id", f"{serials.getrandbits(64):016X}")
        tree.write(f"{folder}/tt_heartbeat", 1000)
        tree.link(f"{folder}/device", device)
        tree.link(f"sys/class/tenstorrent/tenstorrent!{index}", folder)
        tree.write(f"dev/tenstorrent/{index}")
        if index in busy:
            tree.add_process(_FIRST_PID + index)
        tree.write(f"proc/driver/tenstorrent/{index}/pids", _FIRST_PID + index if index in busy else "")
        add_sensors(tree, device, figures(device, model, 0, busy=index in busy))
        folders.append(folder)
        chips += [
            {
                "bus_id": "N/A" if remote else address,
                "board_type": chip,
                "board_id": board,
                "dram_status": True,
            }
            for remote, chip in enumerate(spec.chips)
        ]
    if tool:
        snapshot = {
            "host_info": {"Driver": f"TT-KMD {driver}"},
            "device_info": [{"board_info": chip} for chip in chips],
        }
        tree.add_tool("usr/local/bin/tt-smi", f"cat <<'END'\n{json.dumps(snapshot)}\nEND")
    return folders
