"""Who uses each GPU and MIG slice."""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.usage_pb2 import Holder
from gpufleet_accelerators.findings import Holders
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia.census import Device, State
from gpufleet_accelerators.nvidia.compute_apps import Table
from gpufleet_accelerators.nvidia.gpu import Activity, Answer, Gpu
from gpufleet_accelerators.use import unlisted
from gpufleet_accelerators.use.processes import Processes

# A server's Xorg takes 4 MiB of every GPU, and shows nothing.
_SMALLEST_DESKTOP_MIB = 64


def read(machine: Machine, answer: Answer, devices: list[Device], accelerators: list[Accelerator]) -> Holders:
    activity, processes = answer.read_activity(machine), Processes(machine)
    listed: Table = {}
    for device in devices:
        if device.state is State.ANSWERS and device.record.id == device.gpu.uuid:
            listed |= _of_card(device.record.id, device.gpu, activity)
    # A process on a device that was not listed may be on any.
    known = {*listed, *(device.gpu.uuid for device in devices)}
    is_placed = activity.processes is not None and activity.processes.keys() <= known
    lists_all = is_placed and not processes.is_confined and not machine.is_wsl
    split = {each.parent_id for each in accelerators}
    use = {}
    for each in (each for each in accelerators if each.id in listed):
        holders = processes.holders(filter(None, listed[each.id]))
        if not holders and each.id not in split:
            holders = _by_memory(machine, each, activity, listed)
        if holders or (lists_all and None not in listed[each.id]):
            use[each.id] = holders
    return use


def _by_memory(machine: Machine, gpu: Accelerator, activity: Activity, listed: Table) -> list[Holder]:
    """For a GPU whose listed processes are all bystanders."""
    bystanders = {each.pid: each.memory_mib or 0 for each in listed[gpu.id] if each}
    unexplained_mib = activity.used_mib.get(gpu.id, 0) - sum(bystanders.values())
    has_desktop = 0 in bystanders.values() or sum(bystanders.values()) >= _SMALLEST_DESKTOP_MIB
    has_display = gpu.id in activity.displays or has_desktop or machine.is_wsl
    return unlisted.holders(gpu, unexplained_mib, has_display=has_display)


def _of_card(uuid: str, gpu: Gpu, activity: Activity) -> Table:
    """A process whose slice cannot be told holds them all."""
    table = activity.processes or {}
    on_card = table.get(uuid, [])
    pids = {part.uuid: activity.slice_pids.get(part.uuid, []) for part in gpu.slices or ()}
    placed = {pid for own in pids.values() for pid in own}
    rows = {
        part: [
            *table.get(part, []),
            *(each for each in on_card if not each or each.pid in own or each.pid not in placed),
        ]
        for part, own in pids.items()
    }
    return rows | {uuid: [*on_card, *(each for own in rows.values() for each in own)]}
