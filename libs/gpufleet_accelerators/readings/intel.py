"""Intel's readings: from hl-smi for Gaudi, and otherwise from the kernel's sensors."""

from collections.abc import Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.readings_pb2 import AcceleratorReading
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.readings import hwmon, table

COLUMNS = ("uuid", "utilization.aip", "memory.used", "temperature.aip", "power.draw")


def read(machine: Machine, accelerators: Sequence[Accelerator]) -> list[AcceleratorReading]:
    modules = [accelerator for accelerator in accelerators if not accelerator.render_node]
    output = machine.run("hl-smi", "-Q", ",".join(COLUMNS), "-f", "csv") if modules else None
    from_tool = table.parse(output.stdout, COLUMNS, modules) if output and not output.failure else []
    known = {reading.accelerator_id for reading in from_tool}
    return from_tool + hwmon.read(
        machine, [accelerator for accelerator in accelerators if accelerator.id not in known]
    )
