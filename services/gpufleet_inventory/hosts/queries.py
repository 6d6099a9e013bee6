"""Lists and watches: which instances a reader gets, in replies of what size."""

import re
from collections.abc import AsyncIterator, Iterator

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.inventory_service_pb2 import (
    ListInstancesRequest,
    ListInstancesResponse,
    WatchInstancesRequest,
    WatchInstancesResponse,
)
from gpufleet_inventory.store.instance_cache import Entry, InstanceCache
from gpufleet_rpc import paging
from gpufleet_rpc.paging import MAX_PAGE_BYTES, MAX_PAGE_SIZE

# A watcher that stops reading holds on to one step.
STEP_BYTES = 2**18


def passes(instance: Instance, filters: ListInstancesRequest | WatchInstancesRequest) -> bool:
    if filters.fleet and instance.fleet != filters.fleet:
        return False
    vendor, gpu, driver = filters.vendor.lower(), filters.gpu.lower(), filters.driver
    if (vendor or gpu) and not any(
        vendor in ("", each.vendor.lower())
        and gpu in ("", each.name.lower(), f"{each.name}:{each.nominal_memory_gb}GB".lower())
        for each in instance.info.accelerators
    ):
        return False
    return not driver or any(
        vendor in ("", each.vendor.lower())
        and (driver == each.module or re.match(rf"{re.escape(driver)}(?![0-9A-Za-z])", each.version))
        for each in instance.info.drivers
    )


def list_page(cache: InstanceCache, request: ListInstancesRequest) -> bytes:
    matching = (
        entry for entry in cache.after_name(paging.position(request)) if passes(entry.instance, request)
    )
    page, more = next(_pages(matching, paging.size(request), MAX_PAGE_BYTES))
    rest = ListInstancesResponse(next_page_token=paging.token(page[-1].instance.name) if more else "")
    return _repeated(ListInstancesResponse.INSTANCES_FIELD_NUMBER, page) + rest.SerializeToString()


async def watch(cache: InstanceCache, request: WatchInstancesRequest) -> AsyncIterator[bytes]:
    """A watcher holds a revision and no queue, so a slow one costs nothing and skips to the latest."""
    place = re.fullmatch(rf"{cache.epoch}\.([0-9]{{1,18}})", request.resume_token)
    seen = int(place[1]) if place else 0
    removed = cache.removed_after(seen) if place else None
    while True:
        changed, seen = cache.changed_after(0 if removed is None else seen), cache.revision
        for step in _steps(changed, removed, f"{cache.epoch}.{seen}", request):
            yield step
        if cache.revision == seen:
            await cache.changed.wait()
        removed = cache.removed_after(seen)


def _steps(
    changed: list[Entry], removed: list[str] | None, resume_token: str, filters: WatchInstancesRequest
) -> Iterator[bytes]:
    matching = [entry for entry in changed if passes(entry.instance, filters)]
    kept = {entry.instance.id for entry in matching}
    gone = [] if removed is None else removed + [e.instance.id for e in changed if e.instance.id not in kept]
    while len(gone) > MAX_PAGE_SIZE:
        yield WatchInstancesResponse(removed_ids=gone[:MAX_PAGE_SIZE]).SerializeToString()
        del gone[:MAX_PAGE_SIZE]
    rest = WatchInstancesResponse(reset=removed is None, removed_ids=gone)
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
