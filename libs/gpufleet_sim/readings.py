"""Simulates sensor readings that agree with which accelerators are busy."""

import math
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.readings_pb2 import AcceleratorReading
from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet_sim.tree import Tree

_WATTS_BY_NAME = {"A100": 400, "Gaudi3": 900, "H100": 700, "H200": 700, "MI300X": 750, "T4": 70}
_USUAL_WATTS = 300


class Figures(NamedTuple):
    """One simulated accelerator's utilization, memory use, temperature and power."""

    utilization_percent: int
    memory_used_mib: int
    temperature_celsius: int
    power_watts: int

    def as_cells(self) -> list[str]:
        units = (" %", " MiB", "", " W")
        return [f"{value}{unit}" for value, unit in zip(self, units, strict=True)]


def figures(seed: str, name: str, memory_mib: int, *, busy: bool, seconds: float = 0) -> Figures:
    chance = random.Random(seed)
    load = (chance.uniform(0.7, 0.9) + 0.1 * math.sin(seconds / 7 + chance.uniform(0, math.tau))) * busy
    return Figures(
        round(100 * load),
        round(memory_mib * chance.uniform(0.45, 0.95)) * busy,
        round(chance.uniform(29, 36) + 42 * load),
        round(_WATTS_BY_NAME.get(name, _USUAL_WATTS) * (chance.uniform(0.09, 0.12) + 0.85 * load)),
    )


def add_sensors(tree: Tree, card_folder: str, now: Figures) -> None:
    tree.write(f"{card_folder}/hwmon/hwmon0/temp1_input", now.temperature_celsius * 10**3)
    tree.write(f"{card_folder}/hwmon/hwmon0/power1_input", now.power_watts * 10**6)


class SimulatedMeter:
    """Replaces a shim's meter, and reports load on every accelerator that is held."""

    def read(self, accelerators: Sequence[Accelerator], usage: Usage) -> list[AcceleratorReading]:
        held = {use.accelerator_id for use in usage.accelerators if use.holders}
        held |= {accelerator.parent_id for accelerator in accelerators if accelerator.id in held}
        split = {accelerator.parent_id for accelerator in accelerators}
        return [
            _reading(accelerator, busy=accelerator.id in held)
            for accelerator in accelerators
            if accelerator.allocatable or accelerator.id in split
        ]

    def stop(self) -> None:
        pass


def _reading(device: Accelerator, *, busy: bool) -> AcceleratorReading:
    seed = device.hardware_id or device.id
    now = figures(seed, device.name, device.memory_mib, busy=busy, seconds=time.time())
    if device.parent_id:
        return AcceleratorReading(accelerator_id=device.id, memory_used_mib=now.memory_used_mib)
    return AcceleratorReading(accelerator_id=device.id, **now._asdict())
