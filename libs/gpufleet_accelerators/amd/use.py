"""The compute processes of each GPU or partition, from KFD. A display does not go through KFD."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpufleet_accelerators import values
from gpufleet_accelerators.amd import kfd
from gpufleet_accelerators.findings import Use
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.use.processes import Process, Processes

_FOLDERS = ("sys/class/kfd/kfd/proc", "sys/devices/virtual/kfd/kfd/proc")


def read(machine: Machine, nodes_by_id: Mapping[str, kfd.Node]) -> Use:
    folder = next(filter(machine.exists, _FOLDERS), None)
    if folder is None or machine.is_denied(folder):
        return {}
    listed: dict[int | None, list[Process]] = defaultdict(list)
    for pid, name in values.numbered(machine.names(folder), "").items():
        if machine.is_denied(f"{folder}/{name}"):
            return {}
        for gpu_id in _gpus_in_use(machine, f"{folder}/{name}"):
            listed[gpu_id].append(Process(pid))
    processes = Processes(machine)
    return {
        identifier: processes.holders(listed[gpu_id])
        for identifier, node in nodes_by_id.items()
        if (gpu_id := machine.read_int(f"{node.folder}/gpu_id"))
    }


def _gpus_in_use(machine: Machine, process: str) -> Iterator[int | None]:
    """A process has an entry for every GPU that it can see, so the entry alone says nothing."""
    for queue in machine.names(f"{process}/queues"):
        yield machine.read_int(f"{process}/queues/{queue}/gpuid")
    for gpu_id, name in values.numbered(machine.names(process, "vram_.*"), "vram_").items():
        if machine.read_int(f"{process}/{name}"):
            yield gpu_id
