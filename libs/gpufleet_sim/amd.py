"""Simulates AMD GPUs: the PCI bus, KFD, RAS counters and amd-smi."""

import json
import random
from collections.abc import Collection
from dataclasses import dataclass

from gpufleet_sim.readings import add_sensors, figures
from gpufleet_sim.tree import Tree

KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
KFD_PROCESSES = "sys/class/kfd/kfd/proc"
FIRST_GPU_ID = 24000
_FIRST_PID = 42000
_FIRST_BUS = 0xC0
_CPU_NODES = 2
_MODES = {1: "SPX", 2: "DPX", 3: "TPX", 4: "QPX", 8: "CPX"}


@dataclass(frozen=True)
class Model:
    """The specifications of a simulated AMD GPU model."""

    product: str
    device: int
    revision: int
    memory_mib: int
    gfx_target_version: int
    class_code: int
    # How many cards XGMI joins. Only Instincts have it, and only they have RAS counters.
    hive: int = 0
    max_partitions: int = 1


MODELS = {
    "MI210": Model("AMD Instinct MI210", 0x740F, 0x02, 65520, 90010, 0x038000, hive=4),
    "MI300X": Model("AMD Instinct MI300X", 0x74A1, 0x00, 196592, 90402, 0x120000, hive=8, max_partitions=8),
    "MI325X": Model("AMD Instinct MI325X", 0x74A5, 0x00, 262128, 90402, 0x120000, hive=8, max_partitions=8),
    "RX7900XTX": Model("AMD Radeon RX 7900 XTX", 0x744C, 0xC8, 24560, 110000, 0x030000),
}


def add_amd(
    tree: Tree,
    *,
    model: str = "MI300X",
    count: int = 8,
    driver: str | None = "6.12.12",
    partitions: int = 1,
    tool: bool = True,
    busy: Collection[int] = (),
) -> list[str]:
    """Adds up to 16 cards, and returns their folders in sysfs. A driver of None is the kernel's own.

    A `busy` card has a compute process, on its first partition.
    """
    spec = MODELS[model]
    tree.write("sys/module/amdgpu/initstate", "live")
    if driver:
        tree.write("sys/module/amdgpu/version", driver)
    tree.write("dev/kfd")
    for node in range(_CPU_NODES):
        _write_properties(tree, f"{KFD_NODES}/{node}", cpu_cores_count=32, simd_count=0)
    folders = [_add_card(tree, spec, card, count, partitions) for card in range(count)]
    for card, folder in enumerate(folders):
        now = figures(folder, model, spec.memory_mib, busy=card in busy)
        tree.write(f"{folder}/gpu_busy_percent", now.utilization_percent)
        tree.write(f"{folder}/mem_info_vram_used", now.memory_used_mib << 20)
        add_sensors(tree, folder, now)
    tree.remove(KFD_PROCESSES)
    (tree.root / KFD_PROCESSES).mkdir()
    for card in busy:
        pid, gpu_id = _FIRST_PID + card, FIRST_GPU_ID + card * partitions
        tree.add_process(pid)
        tree.write(f"{KFD_PROCESSES}/{pid}/vram_{gpu_id}", 2**30)
        tree.write(f"{KFD_PROCESSES}/{pid}/queues/0/gpuid", gpu_id)
    if tool:
        version = driver or "Linuxversion6.8.0-79-generic(builder@simulated)"
        entries = [_entry(tree, spec, number, partitions, version) for number in range(count * partitions)]
        tree.add_tool("opt/rocm/bin/amd-smi", f"cat <<'END'\n{json.dumps({'gpu_data': entries})}\nEND")
    return folders


def _add_card(tree: Tree, spec: Model, card: int, count: int, partitions: int) -> str:
    socket = card * _CPU_NODES // count
    folder = tree.add_pci(
        f"0000:{_FIRST_BUS + card:02x}:00.0",
        f"1002:{spec.device:04x}",
        class_code=spec.class_code,
        driver="amdgpu",
        numa_node=socket,
    )
    serial, first_minor = _serial(tree, card), 128 + card * spec.max_partitions
    tree.write(f"{folder}/revision", f"0x{spec.revision:02x}")
    tree.write(f"{folder}/unique_id", f"{serial:016x}")
    tree.write(f"{folder}/mem_info_vram_total", spec.memory_mib << 20)
    tree.write(f"{folder}/drm/renderD{first_minor}/dev", f"226:{first_minor}")
    if spec.max_partitions > 1:
        tree.write(f"{folder}/current_compute_partition", _MODES[partitions])
    if spec.hive:
        tree.write(f"{folder}/ras/gpu_vram_bad_pages")
        for block in ("umc", "gfx", "sdma", "mmhub", "xgmi_wafl"):
            tree.write(f"{folder}/ras/{block}_err_count", "ue: 0\nce: 0")
    for partition in range(partitions):
        node = f"{KFD_NODES}/{_CPU_NODES + card * partitions + partition}"
        tree.write(f"{node}/gpu_id", FIRST_GPU_ID + card * partitions + partition)
        tree.write(f"dev/dri/renderD{first_minor + partition}")
        _write_properties(
            tree,
            node,
            cpu_cores_count=0,
            simd_count=256,
            gfx_target_version=spec.gfx_target_version,
            vendor_id=0x1002,
            device_id=spec.device,
            location_id=(_FIRST_BUS + card) << 8 | partition,
            domain=0,
            drm_render_minor=first_minor + partition,
            hive_id=1 + card // spec.hive if spec.hive else 0,
            unique_id=serial,
        )
        _write_properties(tree, f"{node}/mem_banks/0", size_in_bytes=spec.memory_mib // partitions << 20)
        _write_properties(tree, f"{node}/io_links/0", type=2, node_to=socket)
    return folder


def _entry(tree: Tree, spec: Model, number: int, partitions: int, version: str) -> dict[str, object]:
    card, partition = divmod(number, partitions)
    return {
        "gpu": number,
        "asic": {
            "market_name": spec.product,
            "device_id": f"0x{spec.device:04x}",
            "rev_id": f"0x{spec.revision:02x}",
            "asic_serial": f"0x{_serial(tree, card):016X}",
        },
        "bus": {"bdf": f"0000:{_FIRST_BUS + card:02x}:00.{partition}"},
        "driver": {"name": "amdgpu", "version": version},
        "vram": {"size": {"value": spec.memory_mib // partitions, "unit": "MB"}},
    }


def _serial(tree: Tree, card: int) -> int:
    return random.Random(f"{tree.root.name} amd {card}").getrandbits(64)


def _write_properties(tree: Tree, folder: str, **properties: int) -> None:
    tree.write(f"{folder}/properties", "\n".join(f"{key} {value}" for key, value in properties.items()))
