"""The fleet in memory. Every read is answered from here, and only what is stored gets here."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_rpc.errors import NotFoundError, quoted
from gpufleet_rpc.lifecycle import Signal

REMEMBERED_REMOVALS = 10_000


@dataclass(frozen=True, slots=True)
class Entry:
    """An instance that nobody changes, beside its serialized form."""

    instance: Instance
    data: bytes


class View:
    def __init__(self, instances: Iterable[Instance], revision: int) -> None:
        """The instances come in order of revision."""
        self.changed = Signal()
        self.revision = revision
        # In order of revision, so that the latest changes are at the end.
        self._by_id: dict[str, Entry] = {}
        self._id_by_name: dict[str, str] = {}
        self._id_by_address: dict[str, str] = {}
        self._names: list[str] = []
        self._removals: deque[tuple[int, str]] = deque()
        self._removals_known_after = revision
        for instance in instances:
            self._put(instance)

    def __iter__(self) -> Iterator[Instance]:
        return (entry.instance for entry in self._by_id.values())

    def by_id(self, instance_id: str | None) -> Instance | None:
        entry = self._by_id.get(instance_id or "")
        return entry.instance if entry else None

    def at_address(self, address: str) -> Instance | None:
        return self.by_id(self._id_by_address.get(address))

    def is_taken(self, name: str) -> bool:
        return name in self._id_by_name or name in self._by_id

    def find(self, name_or_id: str) -> Instance:
        if instance := self.by_id(self._id_by_name.get(name_or_id, name_or_id)):
            return instance
        raise NotFoundError(f"There is no instance named {quoted(name_or_id)}. `gpufleet fleet` lists them.")

    def after_name(self, name: str) -> Iterator[Entry]:
        names = itertools.islice(self._names, bisect.bisect_right(self._names, name), None)
        return (self._by_id[self._id_by_name[each]] for each in names)

    def changed_after(self, revision: int) -> list[Entry]:
        latest_first = reversed(self._by_id.values())
        return list(itertools.takewhile(lambda entry: entry.instance.revision > revision, latest_first))[::-1]

    def removed_after(self, revision: int) -> list[str] | None:
        """None if some of them may have been forgotten."""
        if not self._removals_known_after <= revision <= self.revision:
            return None
        removals = itertools.takewhile(lambda removal: removal[0] > revision, reversed(self._removals))
        return [instance_id for _, instance_id in removals]

    def advance(self, revision: int, instances: Iterable[Instance], removed_id: str | None) -> None:
        for instance in instances:
            self._put(instance)
        if removed_id:
            self._remove(removed_id, revision)
        self.revision = revision
        self.changed.notify()

    def _put(self, instance: Instance) -> None:
        if earlier := self._by_id.pop(instance.id, None):
            self._id_by_address.pop(earlier.instance.address, None)
        else:
            bisect.insort(self._names, instance.name)
        self._by_id[instance.id] = Entry(instance, instance.SerializeToString())
        self._id_by_name[instance.name] = self._id_by_address[instance.address] = instance.id

    def _remove(self, instance_id: str, revision: int) -> None:
        instance = self._by_id.pop(instance_id).instance
        del self._id_by_name[instance.name], self._id_by_address[instance.address]
        del self._names[bisect.bisect_left(self._names, instance.name)]
        self._removals.append((revision, instance_id))
        if len(self._removals) > REMEMBERED_REMOVALS:
            self._removals_known_after, _ = self._removals.popleft()
