"""Caches one kind of Kubernetes object, which the cluster may forbid reading or not support."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from gpufleet_kubernetes.fields import Object
from gpufleet_rpc import errors

if TYPE_CHECKING:
    from gpufleet_kubernetes.api import Api

_Kept = TypeVar("_Kept")
_RELIST_PAUSE_SECONDS = 0.2
_REFUSALS = (errors.PermissionDeniedError, errors.NotFoundError)


@dataclass
class Watched(Generic[_Kept]):
    """A cache of one kind of object, kept current by list and watch."""

    kind: str
    # What is kept of an object, if anything.
    keep: Callable[[Object], _Kept | None]
    # Called with each object that has come or gone, and with None when any may have.
    on_change: Callable[[_Kept | None], None]
    selectors: Mapping[str, str] = field(default_factory=dict)
    namespace: str = ""
    # Why the objects are unknown.
    refusal: str = ""
    _items: dict[str, _Kept] = field(default_factory=dict)
    # The version to watch from. None calls for a list.
    _version: str | None = None

    def snapshot(self) -> list[_Kept] | None:
        return None if self.refusal else list(self._items.values())

    def get(self, name: str) -> _Kept | None:
        return self._items.get(f"{self.namespace}/{name}" if self.namespace else name)

    async def load(self, api: "Api") -> None:
        """Lists once. It reports no change, as the caller has yet to list the nodes."""
        self._version = None
        try:
            await self._list(api)
        except _REFUSALS as error:
            self.refusal = str(error)

    async def follow(self, api: "Api", retry_seconds: float) -> None:
        """Until cancelled. After a refusal it asks again every `retry_seconds`."""
        while True:
            try:
                if (version := self._version) is None:
                    await asyncio.sleep(retry_seconds if self.refusal else _RELIST_PAUSE_SECONDS)
                    version = await self._list(api)
                    self.on_change(None)
                changes = api.watch(self.kind, self.selectors, version, self._set_refusal, self.namespace)
                async for name, item in changes:
                    self._set(name, self.keep(item) if item else None)
            except _REFUSALS as error:
                self._set_refusal(str(error))
            self._version = None

    async def _list(self, api: "Api") -> str:
        self._items, self._version = await api.list(self.kind, self.selectors, self.keep, self.namespace)
        return self._version

    def _set(self, name: str, item: _Kept | None) -> None:
        before = self._items.pop(name, None)
        if item:
            self._items[name] = item
        if before != item:
            for version in filter(None, (before, item)):
                self.on_change(version)

    def _set_refusal(self, refusal: str = "") -> None:
        if refusal != self.refusal:
            self.refusal = refusal
            self.on_change(None)
