"""Converts a protobuf reply to JSON. That is slow in Python, so each instance's JSON is cached."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from gpufleet_rpc.json_form import to_dict

MAX_CACHE_BYTES = 256 * 2**20
# A conversion takes half a millisecond, so a long listing yields to the event loop to let watches run.
_CONVERSIONS_PER_YIELD = 10
# An instance that was in no reply for this long may have been removed.
MAX_IDLE_SECONDS = 300.0


class _CacheEntry(NamedTuple):
    fingerprint: int | None = None
    text: bytes = b""
    used_at: float = 0


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class Encoder:
    """Encodes replies as JSON, with a least-recently-used cache of each resource's text."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._cache: OrderedDict[tuple[int, str], _CacheEntry] = OrderedDict()
        self._free_bytes = max_bytes

    async def encode(self, reply: Message, view: int = 0) -> bytes:
        """Returns the reply as JSON, and empties its lists of resources. Each view is cached separately."""
        lists: list[bytes] = []
        names = [field.name for field, _ in reply.ListFields() if _is_list_of_resources(field)]
        for name in names:
            lists += (dump(name), b":[", b",".join(await self._resources(getattr(reply, name), view)), b"],")
            reply.ClearField(name)
        rest = {name: value for name, value in to_dict(reply).items() if name not in names}
        if lists and not rest:
            lists[-1] = b"]"
        return b"".join((b"{", *lists, dump(rest)[1:]))

    async def _resources(self, resources: Iterable[Message], view: int) -> list[bytes]:
        texts, conversions, count_before = [], 0, len(self._cache)
        for resource in resources:
            text, is_new = self._resource(resource, view)
            texts.append(text)
            if is_new and (conversions := conversions + 1) % _CONVERSIONS_PER_YIELD == 0:
                await asyncio.sleep(0)
        # Evict at most one old entry for each new one, so that a stable fleet stays cached between listings.
        cutoff = time.monotonic() - MAX_IDLE_SECONDS
        while len(self._cache) > count_before and next(iter(self._cache.values())).used_at < cutoff:
            self._evict_oldest()
        return texts

    def _resource(self, resource: Any, view: int) -> tuple[bytes, bool]:
        # The revision cannot serve as the key: a database that is restored from a backup reuses revisions.
        fingerprint = hash(resource.SerializeToString())
        known, text, _ = self._cache.pop((view, resource.id), _CacheEntry())
        if known != fingerprint:
            self._free_bytes += len(text)
            text = dump(to_dict(resource))
            self._free_bytes -= len(text)
        self._cache[view, resource.id] = _CacheEntry(fingerprint, text, time.monotonic())
        while self._free_bytes < 0:
            self._evict_oldest()
        return text, known != fingerprint

    def _evict_oldest(self) -> None:
        self._free_bytes += len(self._cache.popitem(last=False)[1].text)


def _is_list_of_resources(field: FieldDescriptor) -> bool:
    members = field.message_type.fields_by_name if field.message_type else {}
    return field.is_repeated and "id" in members and "revision" in members
