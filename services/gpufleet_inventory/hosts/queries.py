"""Lists and watches instances: applies the filters and the view, and cuts the replies to size."""

import re
from collections.abc import AsyncIterator, Iterable, Iterator

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_VIEW_BASIC, Instance, InstanceView
from gpufleet.inventory.v1.inventory_service_pb2 import (
    ListInstancesRequest,
    ListInstancesResponse,
    WatchInstancesRequest,
    WatchInstancesResponse,
)
from gpufleet_inventory.hosts.basic_view import BasicIndex
from gpufleet_inventory.store.derived_index import DerivedIndex
from gpufleet_inventory.store.instance_cache import Entry, InstanceCache
from gpufleet_rpc import paging
from gpufleet_rpc.errors import InvalidArgumentError
from gpufleet_rpc.paging import MAX_PAGE_BYTES, MAX_PAGE_SIZE

# A watcher that stops reading holds on to one step.
STEP_BYTES = 2**18


class Queries:
    """Answers listings and watches from the cache, in the full view or the basic one."""

    def __init__(self, cache: InstanceCache) -> None:
        self._cache = cache
        self._basic = DerivedIndex(cache, BasicIndex)

    async def list_page(self, request: ListInstancesRequest) -> bytes:
        after, size = paging.position(request), paging.size(request)
        basic = await self._current_basic() if _is_basic(request) else None
        matching = (entry for entry in self._cache.after_name(after) if _passes(entry.instance, request))
        page, more = next(_pages(_in_view(matching, basic), size, MAX_PAGE_BYTES))
        rest = ListInstancesResponse(next_page_token=paging.token(page[-1].instance.name) if more else "")
        return _repeated(ListInstancesResponse.INSTANCES_FIELD_NUMBER, page) + rest.SerializeToString()

    async def watch(self, request: WatchInstancesRequest) -> AsyncIterator[bytes]:
        """A watcher holds a revision and no queue, so a slow one costs nothing and skips to the latest."""
        cache, is_basic = self._cache, _is_basic(request)
        prefix = f"{cache.epoch}-basic" if is_basic else cache.epoch
        place = re.fullmatch(rf"{prefix}\.([0-9]{{1,18}})", request.resume_token)
        seen = int(place[1]) if place else None
        while True:
            basic = await self._current_basic() if is_basic else None
            (matching, gone), seen = self._changes_after(seen, request, basic), cache.revision
            for step in _steps(matching, gone, f"{prefix}.{seen}"):
                yield step
            if cache.revision == seen:
                await cache.changed.wait()

    def _changes_after(
        self, revision: int | None, filters: WatchInstancesRequest, basic: BasicIndex | None
    ) -> tuple[list[Entry], list[str] | None]:
        """The instances to send, and the ids to drop. None for those means that it sends every instance."""
        gone = None if revision is None else self._cache.removed_after(revision)
        after = revision if revision and gone is not None else 0
        matching = []
        for entry in self._cache.changed_after(after):
            if basic and not basic.has_changed(entry.instance, after):
                continue
            if _passes(entry.instance, filters):
                matching.append(entry)
            elif gone is not None:
                gone.append(entry.instance.id)
        return list(_in_view(matching, basic)), gone

    async def _current_basic(self) -> BasicIndex:
        """It agrees with the cache until the next `await`."""
        while True:
            revision = self._cache.revision
            basic = await self._basic.current()
            if self._cache.revision == revision:
                return basic


def _passes(instance: Instance, filters: ListInstancesRequest | WatchInstancesRequest) -> bool:
    if filters.fleet and instance.fleet != filters.fleet:
        return False
    vendor, gpu, driver = filters.vendor.lower(), filters.gpu.lower(), filters.driver
    if (vendor or gpu) and not any(
        vendor in ("", device.vendor.lower())
        and gpu in ("", device.name.lower(), f"{device.name}:{device.nominal_memory_gb}GB".lower())
        for device in instance.info.accelerators
    ):
        return False
    return not driver or any(
        vendor in ("", loaded.vendor.lower())
        and (driver == loaded.module or re.match(rf"{re.escape(driver)}(?![0-9A-Za-z])", loaded.version))
        for loaded in instance.info.drivers
    )


def _is_basic(request: ListInstancesRequest | WatchInstancesRequest) -> bool:
    if request.view not in InstanceView.values():
        raise InvalidArgumentError(
            f"There is no view {request.view}. Use INSTANCE_VIEW_BASIC or INSTANCE_VIEW_FULL."
        )
    return request.view == INSTANCE_VIEW_BASIC


def _in_view(entries: Iterable[Entry], basic: BasicIndex | None) -> Iterator[Entry]:
    return (Entry(entry.instance, basic.serialized(entry.instance)) if basic else entry for entry in entries)


def _steps(matching: list[Entry], gone: list[str] | None, resume_token: str) -> Iterator[bytes]:
    """Without a list of what is gone, the watcher starts afresh."""
    while gone and len(gone) > MAX_PAGE_SIZE:
        yield WatchInstancesResponse(removed_ids=gone[:MAX_PAGE_SIZE]).SerializeToString()
        del gone[:MAX_PAGE_SIZE]
    rest = WatchInstancesResponse(reset=gone is None, removed_ids=gone)
    for page, more in _pages(iter(matching), MAX_PAGE_SIZE, STEP_BYTES):
        if not more:
            rest.synced, rest.resume_token = True, resume_token
        yield _repeated(WatchInstancesResponse.INSTANCES_FIELD_NUMBER, page) + rest.SerializeToString()
        rest.Clear()


def _pages(entries: Iterator[Entry], size: int, max_bytes: int) -> Iterator[tuple[list[Entry], bool]]:
    """At least one page, each with whether more follow."""
    page: list[Entry] = []
    page_bytes = 0
    for entry in entries:
        if page and (len(page) == size or page_bytes + len(entry.data) > max_bytes):
            yield page, True
            page, page_bytes = [], 0
        page.append(entry)
        page_bytes += len(entry.data)
    yield page, False


def _repeated(field_number: int, entries: list[Entry]) -> bytes:
    """A repeated field in protobuf's wire format, from instances that are serialized already."""
    tag = _varint(field_number << 3 | 2)
    return b"".join(part for entry in entries for part in (tag, _varint(len(entry.data)), entry.data))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
