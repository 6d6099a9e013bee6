"""An index over the instances, which is brought up to date only when someone asks for it."""

import asyncio
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.store.instance_cache import InstanceCache

_INSTANCES_AT_ONCE = 100


class _Index(Protocol):
    def put(self, instance_id: str, instance: Instance) -> None: ...

    def remove(self, instance_id: str) -> None: ...


_AnyIndex = TypeVar("_AnyIndex", bound=_Index)


class DerivedIndex(Generic[_AnyIndex]):
    """Feeds an index the instances that have changed since its last use, so it costs nothing at rest."""

    def __init__(self, cache: InstanceCache, make_empty: Callable[[], _AnyIndex]) -> None:
        self._cache = cache
        self._make_empty = make_empty
        self._index = make_empty()
        self._revision = 0
        self._catching_up = asyncio.Lock()

    async def current(self) -> _AnyIndex:
        """The index. It may change at the next `await`, unless the caller holds the write lock."""
        async with self._catching_up:
            removed = self._cache.removed_after(self._revision)
            if removed is None:
                self._index, self._revision = self._make_empty(), 0
            for removed_id in removed or ():
                self._index.remove(removed_id)
            changed, revision = self._cache.changed_after(self._revision), self._cache.revision
            for number, entry in enumerate(changed, start=1):
                self._index.put(entry.instance.id, entry.instance)
                if number % _INSTANCES_AT_ONCE == 0:
                    # The first call indexes the whole fleet. It must not hold up other work.
                    await asyncio.sleep(0)
            self._revision = revision
        return self._index
