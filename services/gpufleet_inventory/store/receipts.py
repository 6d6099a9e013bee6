"""Remembers request ids, so that a repeated write gets its first reply.

Every function blocks, and runs inside its caller's transaction.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from google.protobuf.message import Message
from sqlmodel import Session, col, delete, insert, select

from gpufleet_inventory.store.tables import ReceiptRow
from gpufleet_rpc.errors import InvalidArgumentError, quoted

RECEIPT_SECONDS = 7 * 24 * 3600
# Built once, as most writes run them.
_ADD = insert(ReceiptRow)
_FIND = select(ReceiptRow).where(col(ReceiptRow.request_id).in_(sa.bindparam("keys", expanding=True)))
_FORGET = delete(ReceiptRow).where(col(ReceiptRow.unix_time) < sa.bindparam("before"))

# A request's first reply, the error for an id that another request has used, or None if the id is new.
Earlier = bytes | InvalidArgumentError | None


@dataclass(frozen=True)
class Receipt:
    """A write's request, which has a `request_id`, and its reply. The reply is read as it is stored."""

    request: Any
    reply: Message


def find(session: Session, requests: Sequence[Any]) -> list[Earlier]:
    keys = [request.request_id for request in requests]
    rows = {row.request_id: row for row in session.connection().execute(_FIND, {"keys": keys})}
    return [_earlier(rows.get(key), request) for key, request in zip(keys, requests, strict=True)]


def write(session: Session, receipts: Sequence[Receipt]) -> None:
    now, run = int(time.time()), session.connection().execute
    if rows := [_row(receipt, now) for receipt in receipts if receipt.request.request_id]:
        run(_FORGET, {"before": now - RECEIPT_SECONDS})
        run(_ADD, rows)


def reused(request_id: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"The request id {quoted(request_id)} was used for another request.")


def _earlier(row: sa.Row[Any] | None, request: Any) -> Earlier:
    if row is None:
        return None
    if row.request_type != request.DESCRIPTOR.full_name or type(request).FromString(row.request) != request:
        return reused(request.request_id)
    return bytes(row.reply)


def _row(receipt: Receipt, now: int) -> dict[str, object]:
    return {
        "request_id": receipt.request.request_id,
        "request_type": receipt.request.DESCRIPTOR.full_name,
        "request": receipt.request.SerializeToString(),
        "reply": receipt.reply.SerializeToString(),
        "unix_time": now,
    }
