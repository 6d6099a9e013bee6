"""Gaudi's readings come from hl-smi. Without it, and for Intel's GPUs, there are the kernel's sensors."""

from collections.abc import Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.readings_pb2 import AcceleratorReading
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.readings import hwmon, table

COLUMNS = ("uuid", "utilization.aip", "memory.used", "temperature.aip", "power.draw")


def read(machine: Machine, accelerators: Sequence[Accelerator]) -> list[AcceleratorReading]:
    modules = [each for each in accelerators if not each.render_node]
    output = machine.run("hl-smi", "-Q", ",".join(COLUMNS), "-f", "csv") if modules else None
    told = table.parse(output.stdout, COLUMNS, modules) if output and not output.failure else []
    known = {each.accelerator_id for each in told}
    return told + hwmon.read(machine, [each for each in accelerators if each.id not in known])
