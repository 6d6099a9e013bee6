"""What an instance has to hand out, kind by kind."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet.inventory.v1.kubernetes_pb2 import SHARING_VIRTUAL_MACHINES, KubernetesNode
from gpufleet_drivers.platforms import Platform, platform_of
from gpufleet_offers.devices import IN_SHARES, Device, Kind, Standing, devices

# Like machines differ by a few MiB. Rounding down lets them be judged as one.
_MEMORY_GRAIN_MIB = 256
# The problems that put the count of an offer in doubt. Their messages name no instance.
_NOTED_PROBLEMS = ("gpu_count_mismatch", "claims_unreadable")


class Stock(NamedTuple):
    """One instance's accelerators of one kind. It names no instance, so like instances have equal stock."""

    kind: Kind
    present: int
    usable: int
    idle: int
    # The standings of the idle ones that are not sound, best first.
    unsound: tuple[Standing, ...]
    # They are handed out in multiples of this.
    group: int
    # Why none can be had, whatever is asked.
    obstacle: str
    # A request must tolerate each of these.
    taints: tuple[str, ...]
    notes: tuple[str, ...]
    free_shares: int | None
    simulated: bool
    platform: Platform
    # From here on, 0 is unknown.
    gpu_memory_mib: int
    # The part of the host that goes with all that are present.
    cpus: int
    memory_mib: int

    def standing_with(self, count: int) -> Standing:
        """That of the worst among the best `count`."""
        needed = self.unsound[: max(0, count - self.idle + len(self.unsound))]
        return needed[-1] if needed else Standing.SOUND

    def cpus_with(self, count: int) -> int:
        return self.cpus and max(1, self.cpus * count // self.present)

    def memory_mib_with(self, count: int) -> int:
        return self.memory_mib * count // self.present


def stocks(instance: Instance) -> Iterator[Stock]:
    every = list(devices(instance))
    devices_on_card = Counter(each.card for each in every)
    sharers = len({each.card for each in every if not each.kind.display_only}) or len(devices_on_card)
    host_memory_mib = instance.info.memory_mib // _MEMORY_GRAIN_MIB * _MEMORY_GRAIN_MIB
    by_kind: dict[Kind, list[Device]] = defaultdict(list)
    for each in every:
        by_kind[each.kind].append(each)
    for kind, alike in by_kind.items():
        records = [each.accelerator for each in alike]
        # Every card has an equal part of the host, and its slices divide that part.
        part = sum(1 / devices_on_card[each.card] for each in alike) / sharers
        is_whole = any(each.whole_host_only for each in records)
        yield Stock(
            kind=kind,
            present=len(alike),
            usable=sum(each.allocatable for each in records),
            idle=sum(each.free > 0 for each in alike),
            unsound=tuple(sorted(each.standing for each in alike if each.free and each.standing)),
            group=group_size(instance, alike, every),
            obstacle=_obstacle(instance, kind) or (_tied_to_another(kind, every) if is_whole else ""),
            taints=tuple(instance.kubernetes.taints),
            notes=tuple(each.message for each in instance.info.problems if each.code in _NOTED_PROBLEMS),
            free_shares=sum(each.free for each in alike) if kind.sharing in IN_SHARES else None,
            simulated=instance.simulated or instance.info.simulated,
            platform=platform_of(records[0], instance.info),
            gpu_memory_mib=min(filter(None, (each.memory_mib for each in records)), default=0),
            cpus=instance.info.cpu_count and max(1, round(instance.info.cpu_count * part)),
            memory_mib=round(host_memory_mib * part),
        )


def group_size(instance: Instance, alike: list[Device], every: list[Device]) -> int:
    """Devices of one kind are handed out in multiples of this."""
    if any(each.accelerator.whole_host_only for each in alike):
        return len(alike)
    if not instance.blocks:
        return 1
    return min(len(alike), max(1, sum(not each.kind.display_only for each in every) // instance.blocks))


def _obstacle(instance: Instance, kind: Kind) -> str:
    if instance.status != INSTANCE_STATUS_ONLINE:
        return (
            "it is unreachable" if instance.status == INSTANCE_STATUS_UNREACHABLE else "it is not online yet"
        )
    if instance.observe_only:
        return "it is only observed"
    if instance.usage.cordon_reason:
        return f"it is cordoned ({instance.usage.cordon_reason})"
    return _node_obstacle(instance.kubernetes, kind) if instance.HasField("kubernetes") else ""


def _node_obstacle(node: KubernetesNode, kind: Kind) -> str:
    if node.fault_conditions:
        return f"it reports a GPU fault ({', '.join(node.fault_conditions)})"
    if kind.sharing == SHARING_VIRTUAL_MACHINES:
        return "they are kept for virtual machines"
    is_only_tainted = node.taints and not (node.not_ready or node.cordoned)
    if not (node.schedulable or is_only_tainted):
        reason = node.unschedulable_reason.rstrip(".")
        return f"it is not schedulable ({reason})" if reason else "it is not schedulable"
    return ""


def _tied_to_another(kind: Kind, every: list[Device]) -> str:
    if any(each.kind.vendor == kind.vendor and each.kind != kind and not each.free for each in every):
        return "they go only with its other accelerators, and one of those is not idle"
    return ""
