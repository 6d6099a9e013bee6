"""From a reply to JSON. Converting is slow in Python, so each instance's JSON is remembered."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from gpufleet_rpc.json_form import to_dict

MAX_REMEMBERED_BYTES = 256 * 2**20
# Each takes half a millisecond, and a first listing must not hold up the watches.
_CONVERSIONS_A_TURN = 10
# An instance that was in no reply for this long may have been removed.
UNASKED_SECONDS = 300.0


class _Remembered(NamedTuple):
    fingerprint: int | None = None
    text: bytes = b""
    asked_at: float = 0


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class Encoder:
    def __init__(self, max_bytes: int = MAX_REMEMBERED_BYTES) -> None:
        self._remembered: OrderedDict[tuple[int, str], _Remembered] = OrderedDict()
        self._room = max_bytes

    async def encode(self, reply: Message, view: int = 0) -> bytes:
        """Empties the reply's lists of resources. Each view of a resource is remembered by itself."""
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
        texts, conversions, count_before = [], 0, len(self._remembered)
        for resource in resources:
            text, is_new = self._resource(resource, view)
            texts.append(text)
            if is_new and (conversions := conversions + 1) % _CONVERSIONS_A_TURN == 0:
                await asyncio.sleep(0)
        # One out for each that is new, so that a stable fleet is kept however seldom it is listed.
        long_ago = time.monotonic() - UNASKED_SECONDS
        while (
            len(self._remembered) > count_before and next(iter(self._remembered.values())).asked_at < long_ago
        ):
            self._forget_oldest()
        return texts

    def _resource(self, resource: Any, view: int) -> tuple[bytes, bool]:
        # A revision would do, until a database is restored from a backup and uses its revisions again.
        fingerprint = hash(resource.SerializeToString())
        known, text, _ = self._remembered.pop((view, resource.id), _Remembered())
        if known != fingerprint:
            self._room += len(text)
            text = dump(to_dict(resource))
            self._room -= len(text)
        self._remembered[view, resource.id] = _Remembered(fingerprint, text, time.monotonic())
        while self._room < 0:
            self._forget_oldest()
        return text, known != fingerprint

    def _forget_oldest(self) -> None:
        self._room += len(self._remembered.popitem(last=False)[1].text)


def _is_list_of_resources(field: FieldDescriptor) -> bool:
    members = field.message_type.fields_by_name if field.message_type else {}
    return field.is_repeated and "id" in members and "revision" in members
