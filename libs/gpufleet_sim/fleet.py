"""Defines the simulated hosts of the demo, and copies them for larger fleets."""

import functools
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.common.v1.health_pb2 import Health
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet_accelerators.detection import Detector, Snapshot
from gpufleet_accelerators.settings import Settings
from gpufleet_sim.amd import add_amd
from gpufleet_sim.gaudi import add_gaudi
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tenstorrent import add_tenstorrent
from gpufleet_sim.tree import Tree


@dataclass(frozen=True)
class Model:
    """A template for a simulated host: its CPUs, memory and accelerators."""

    name: str
    # Writes the host's accelerators.
    equip: Callable[[Tree], object]
    cpus: int = 128
    memory_gib: int = 1024
    wsl: bool = False

    def build(self, root: Path) -> Detector:
        tree = Tree(root)
        tree.add_host(self.name, cpus=self.cpus, memory_gib=self.memory_gib, wsl=self.wsl)
        self.equip(tree)
        return Detector(Settings(root=root, state_dir=root))


def _with(add: Callable[..., object], **options: object) -> Callable[[Tree], object]:
    return functools.partial(add, **options)


DEMO = (
    Model("sim-h100-1", _with(add_nvidia, model="H100", busy=(0, 1)), 224, 2048),
    Model("sim-h100-2", _with(add_nvidia, model="H100", lost=(5,)), 224, 2048),
    Model("sim-h200", _with(add_nvidia, model="H200", driver="580.82.07"), 192, 2048),
    Model("sim-a100", _with(add_nvidia, model="A100", count=2, driver="535.261.03", mig=True), 64, 512),
    Model("sim-l40s", _with(add_nvidia, model="L40S", count=4, library_version="580.82"), 64, 384),
    Model("sim-studio", _with(add_nvidia, model="RTXPRO6000", count=2, driver="580.82.07"), 48, 256),
    Model(
        "sim-wsl", _with(add_nvidia, model="RTX4090", count=1, driver="581.29", wsl=True), 32, 48, wsl=True
    ),
    Model("sim-mi300x", _with(add_amd, model="MI300X", busy=(0, 1, 2, 3)), 192, 2304),
    Model("sim-n300", _with(add_tenstorrent, model="n300", busy=(0,)), 32, 512),
    Model("sim-gaudi", _with(add_gaudi, model="Gaudi3", driver="1.21.0"), 160, 2048),
    Model("sim-cpu", lambda _tree: None, 16, 64),
)
# Its shim is stopped once the inventory has seen it.
DEMO_UNREACHABLE = Model("sim-t4", _with(add_nvidia, model="T4", count=1, driver="550.163.01"), 8, 32)
# One of the hosts above as it starts. Its driver is then upgraded.
DEMO_BEFORE_UPGRADE = Model("sim-h200", _with(add_nvidia, model="H200"), 192, 2048)
# The demo's made-up people queue their jobs for this one.
DEMO_SHARED = Model("sim-team", _with(add_nvidia, model="A100", driver="580.82.07"))
DEMO_OLDER_SHIM = "sim-old"

SERVERS = (
    Model("h100", _with(add_nvidia, model="H100")),
    Model("h100-580", _with(add_nvidia, model="H100", driver="580.82.07")),
    Model("h200", _with(add_nvidia, model="H200", driver="580.82.07")),
    Model("a100", _with(add_nvidia, model="A100", driver="535.261.03")),
    Model("mi300x", _with(add_amd, model="MI300X")),
)


@dataclass
class SimulatedHost:
    """Replaces a shim's detector, and reports what detection found in a model's files."""

    snapshot: Snapshot

    def detect(self, previous: InstanceInfo | None = None) -> Snapshot:
        return self.snapshot

    def stop(self) -> None:
        pass


def copy_of(original: Snapshot, hostname: str) -> SimulatedHost:
    """The same hardware with ids of its own. Detecting thousands of hosts one by one would take minutes."""
    ids = [accelerator.hardware_id for accelerator in original.info.accelerators] + [original.info.boot_id]
    fresh = {old.encode(): _scramble(old, hostname).encode() for old in ids if old}

    def renumber(data: bytes) -> bytes:
        # Each new id is as long as the old, so the wire format stays valid.
        for old, new in fresh.items():
            data = data.replace(old, new)
        return data

    info = InstanceInfo.FromString(renumber(original.info.SerializeToString()))
    info.hostname, info.simulated = hostname, True
    health = Health.FromString(renumber(original.health.SerializeToString()))
    usage = Usage.FromString(renumber(original.usage.SerializeToString()))
    return SimulatedHost(Snapshot(info, health, usage=usage))


def _scramble(hardware_id: str, hostname: str) -> str:
    chance = random.Random(f"{hostname} {hardware_id}")
    return re.sub(r"[0-9a-f]", lambda _: chance.choice("0123456789abcdef"), hardware_id)
