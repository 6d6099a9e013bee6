"""Detects Jetson boards, whose GPU is on no PCI bus before Thor, and which may have no nvidia-smi."""

import re

from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import Gpu

_CHIPS = {"210": "TX1", "186": "TX2", "194": "Xavier", "234": "Orin", "264": "Thor"}
_DEVICE_TREES = ("sys/firmware/devicetree/base", "proc/device-tree")


def gpu(machine: Machine) -> Gpu | None:
    """None unless this is a Jetson."""
    if not machine.exists("etc/nv_tegra_release") and machine.read("sys/devices/soc0/family") != "Tegra":
        return None
    paths = (f"{folder}/{name}" for folder in _DEVICE_TREES for name in ("model", "compatible"))
    board = " ".join(machine.read(path) or "" for path in paths)
    named = re.search(r"\b(Orin|Thor|Xavier|TX[12])\b", board)
    numbered = re.search(r"nvidia,tegra([0-9]+)", board)
    chip = named[1] if named else _CHIPS.get(numbered[1], f"Tegra{numbered[1]}") if numbered else "Tegra"
    return Gpu({fields.INDEX: "0", fields.PRODUCT: f"{chip} (nvgpu)"})


def release(machine: Machine) -> str | None:
    """The version of Jetson Linux, which is also that of its driver."""
    match = re.match(
        r"# R([0-9]+) \(release\), REVISION: ([0-9.]+)", machine.read("etc/nv_tegra_release") or ""
    )
    return f"{match[1]}.{match[2]}" if match else None
