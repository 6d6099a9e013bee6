"""Which host gets each container of a project. Nothing here asks or changes anything."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.projects.fitting import Situation
from gpufleet_inventory.projects.footprints import Footprint
from gpufleet_inventory.projects.grouping import Group, Replica, Unit, flat, groups_of
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError, from_code

_MAX_REASONS = 2


@dataclass(frozen=True)
class Choices:
    """Where one service might go, besides the hosts that its project is on."""

    # Best first.
    hosts: Sequence[Instance]
    # Why there are none.
    shortage: GpufleetError | None = None


@dataclass
class Layout:
    # Both by instance name.
    hosts: dict[str, Instance] = field(default_factory=dict)
    replicas: dict[str, list[Replica]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def place(situation: Situation, choices: Mapping[str, Choices]) -> Layout:
    """`choices` is by service name. What has a host stays there while it fits. The rest goes to one host,
    or else service by service, or else replica by replica."""
    seating = _Seating(situation, choices)
    groups = groups_of(situation.project)
    units = sorted((unit for group in groups for unit in group), key=seating.claim_to_stay)
    staying = {unit[0] for unit in units if seating.keep(unit)}
    groups = [rest for group in groups if (rest := [unit for unit in group if unit[0] not in staying])]
    if groups and not seating.seat([replica for group in groups for replica in flat(group)]):
        for group in sorted(groups, key=seating.freedom):
            if not seating.seat(flat(group)):
                for unit in group:
                    if not seating.seat(unit):
                        raise seating.failure(unit)
    seating.layout.notes += _about_spreading(seating.layout)
    return seating.layout


class _Seating:
    def __init__(self, situation: Situation, choices: Mapping[str, Choices]) -> None:
        self.layout = Layout()
        self._situation = situation
        self._choices = choices
        # Why each host could not take what was last tried.
        self._objections: dict[str, GpufleetError] = {}

    def claim_to_stay(self, unit: Unit) -> tuple[bool, bool]:
        """Lowest first: a service that wants more accelerators must not push out one that is as it was."""
        return not self._anchors(unit), any(self._grows(unit, home) for home in self._homes(unit))

    def freedom(self, group: Group) -> tuple[int, int]:
        """Lowest first: what has few hosts to choose from, and then what needs the most of one."""
        replicas = flat(group)
        return len(self._fewest_choices(replicas).hosts), -sum(len(each.service.gpus) for each in replicas)

    def keep(self, unit: Unit) -> bool:
        """Seats the unit where it is, if it still fits. One with volumes can go nowhere else."""
        anchors = self._anchors(unit)
        if anchors[1:]:
            raise FailedPreconditionError(
                f"{_named(unit)} must be on one host, but have volumes on "
                f"{_listed(each.host.name for each in anchors)}. {self._how_to_start_afresh}"
            )
        if self._seat_on_first(unit, (each.host for each in anchors or self._homes(unit))):
            return True
        for name, objection in self._objections.items():
            if anchors:
                raise FailedPreconditionError(
                    f"{_named(unit)} must stay with the volumes on {name}. {objection} "
                    f"{self._how_to_start_afresh}"
                )
            self.layout.notes.append(f"{_named(unit)} must leave {name}. {objection}")
        return False

    def seat(self, replicas: Sequence[Replica]) -> bool:
        present = [each.host for each in self._situation.footprints.values() if each.replicas]
        hosts = [*self.layout.hosts.values(), *present, *self._fewest_choices(replicas).hosts]
        return self._seat_on_first(replicas, {host.name: host for host in hosts}.values())

    def failure(self, unit: Unit) -> GpufleetError:
        """For the unit that was last tried."""
        machines = {name for replica in unit for name in replica.service.machines}
        shortage = self._fewest_choices(unit).shortage
        allowed = [objection for name, objection in self._objections.items() if name in machines]
        refused = [
            each for name, each in self._situation.refusals.items() if name in machines or not machines
        ]
        reasons = refused or allowed or ([shortage] if shortage else [*self._objections.values()])
        text = " ".join(_distinct(reasons)[:_MAX_REASONS])
        if len(unit) > 1:
            text = f"No host can take all {len(unit)} containers of {_named(unit)}, which go together. {text}"
        elif len(flat(unit for group in groups_of(self._situation.project) for unit in group)) > 1:
            text = f"No host can take {_named(unit)}. {text}"
        elif len(_distinct(reasons)) > _MAX_REASONS:
            text = f"No host can take this. {text}"
        return from_code(reasons[0].code, text)

    def _seat_on_first(self, replicas: Sequence[Replica], hosts: Iterable[Instance]) -> bool:
        self._objections = {}
        for host in hosts:
            together = [*self.layout.replicas.get(host.name, ()), *replicas]
            try:
                self._situation.check(host, together)
            except GpufleetError as objection:
                self._objections[host.name] = objection
            else:
                self.layout.hosts[host.name], self.layout.replicas[host.name] = host, together
                return True
        return False

    def _fewest_choices(self, replicas: Iterable[Replica]) -> Choices:
        return min((self._choices[each.service.name] for each in replicas), key=lambda each: len(each.hosts))

    def _homes(self, unit: Unit) -> list[Footprint]:
        keys = {replica.key for replica in unit}
        return [each for each in self._situation.footprints.values() if keys & each.replicas]

    def _anchors(self, unit: Unit) -> list[Footprint]:
        keys = {replica.key for replica in unit if replica.ties.has_volumes}
        volumes = {name for replica in unit for name in replica.ties.named_volumes}
        return [
            each
            for each in self._situation.footprints.values()
            if keys.intersection(each.record.anchored_replicas) or volumes.intersection(each.record.volumes)
        ]

    def _grows(self, unit: Unit, home: Footprint) -> bool:
        own = {(replica.service.name, replica.number) for replica in unit}
        held = {id_ for c in home.containers if (c.service, c.replica) in own for id_ in c.accelerator_ids}
        try:
            return len(self._situation.accelerators(home.host, unit)) > len(held)
        except GpufleetError:
            return True

    @property
    def _how_to_start_afresh(self) -> str:
        return (
            f"To start afresh without the data, run `gpufleet down --volumes {self._situation.project.name}`."
        )


def _about_spreading(layout: Layout) -> Iterator[str]:
    hosts_of: dict[str, set[str]] = defaultdict(set)
    for name, replicas in layout.replicas.items():
        for replica in replicas:
            hosts_of[replica.service.name].add(name)
    for service, names in hosts_of.items():
        if len(names) > 1:
            yield f"The replicas of {service} are spread over {_listed(sorted(names))}."
    if len(layout.hosts) > 1:
        yield f"The project is on {len(layout.hosts)} hosts. Services find each other only on the same one."


def _distinct(reasons: Iterable[GpufleetError]) -> list[str]:
    """What several shims said alike is told once."""
    told: dict[str, str] = {}
    for reason in map(str, reasons):
        told.setdefault(re.sub(r"^On \S+: ", "", reason), reason)
    return list(told.values())


def _named(unit: Unit) -> str:
    if len(unit) == 1 and len(unit[0].service.replicas) > 1:
        return f"replica {unit[0].number} of {unit[0].service.name}"
    return _listed(dict.fromkeys(replica.service.name for replica in unit))


def _listed(names: Iterable[str]) -> str:
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last
