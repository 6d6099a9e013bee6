"""The compute processes of each GPU and MIG slice."""

from gpufleet_accelerators.findings import Use
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import compute_apps
from gpufleet_accelerators.nvidia.census import Device, State
from gpufleet_accelerators.nvidia.compute_apps import Table
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu
from gpufleet_accelerators.use.processes import Processes


def read(machine: Machine, answer: Answer, devices: list[Device]) -> Use:
    table = compute_apps.parse(answer.list_processes())
    if table is None:
        return {}
    listed: Table = {}
    for device in devices:
        if device.state is State.ANSWERS and device.record.id == device.gpu.uuid:
            listed |= _of_card(device.record.id, device.gpu, table)
    # A process on a device that was not listed may be on any.
    is_placed = table.keys() <= {*listed, *(device.gpu.uuid for device in devices)}
    processes = Processes(machine)
    lists_all = is_placed and not processes.is_confined and not machine.is_wsl
    return {
        uuid: holders
        for uuid, rows in listed.items()
        if (holders := processes.holders(filter(None, rows))) or (lists_all and None not in rows)
    }


def _of_card(uuid: str, gpu: Gpu, table: Table) -> Table:
    """A process whose slice cannot be told holds them all."""
    slices, on_card = gpu.slices or [], table.get(uuid, [])
    placed = {pid for part in slices for pid in part.pids}
    rows = {
        part.uuid: [
            *table.get(part.uuid, []),
            *(each for each in on_card if not each or each.pid in part.pids or each.pid not in placed),
        ]
        for part in slices
    }
    return rows | {uuid: [*on_card, *(each for part in slices for each in rows[part.uuid])]}
