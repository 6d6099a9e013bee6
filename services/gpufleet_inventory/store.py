"""Reads and writes the database. Every method blocks, and is one transaction."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa
from google.protobuf.message import DecodeError, Message
from sqlmodel import Session, col, delete, insert, select, update

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.events import storage
from gpufleet_inventory.tables import Counter, InstanceRow, Receipt, Record
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError, quoted

RECEIPT_SECONDS = 7 * 24 * 3600

_Resource = TypeVar("_Resource", bound=Message)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Exchange:
    """A write's request, which has a `request_id`, and its reply. The reply is read as it is stored."""

    request: Any
    reply: Message


@dataclass(frozen=True)
class Change:
    """What one transaction does."""

    added: Sequence[Instance] = ()
    updated: Sequence[Instance] = ()
    removed_ids: Sequence[str] = ()
    # Resources other than instances, which are known by their type and `name`.
    saved_records: Sequence[Any] = ()
    deleted_records: Sequence[Any] = ()
    exchange: Exchange | None = None


class Store:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def load(self) -> tuple[list[Instance], int]:
        """Every instance in order of revision, and the revision of the last change."""
        with self._transaction() as session:
            rows = session.exec(
                select(InstanceRow.name, InstanceRow.data).order_by(col(InstanceRow.revision))
            )
            return [_decode(Instance, *row) for row in rows], session.get_one(Counter, "revision").value

    def records(self, kind: type[_Resource]) -> list[_Resource]:
        with self._transaction() as session:
            rows = session.exec(
                select(Record.name, Record.data).where(Record.type == kind.DESCRIPTOR.full_name)
            )
            return [_decode(kind, *row) for row in rows]

    def apply(self, change: Change, revision: int, history: storage.Entry | None = None) -> None:
        with self._transaction() as session:
            # First, so that an instance may take the name of one that leaves.
            for removed_id in change.removed_ids:
                session.exec(delete(InstanceRow).where(col(InstanceRow.id) == removed_id))
            if change.added:
                session.exec(insert(InstanceRow), params=list(map(_row, change.added)))
            if change.updated:
                session.exec(update(InstanceRow), params=list(map(_row, change.updated)))
            for each in change.saved_records:
                session.merge(
                    Record(type=each.DESCRIPTOR.full_name, name=each.name, data=each.SerializeToString())
                )
            for each in change.deleted_records:
                session.delete(session.get_one(Record, (each.DESCRIPTOR.full_name, each.name)))
            if change.exchange and change.exchange.request.request_id:
                _keep_receipt(session, change.exchange)
            if history:
                storage.write(session, history)
            session.exec(update(Counter).where(col(Counter.name) == "revision").values(value=revision))

    def earlier_reply(self, request_id: str, request: Message) -> bytes | None:
        with self._transaction() as session:
            receipt = session.get(Receipt, request_id)
            if receipt is None:
                return None
            same_type = receipt.request_type == request.DESCRIPTOR.full_name
            if not same_type or type(request).FromString(receipt.request) != request:
                raise InvalidArgumentError(
                    f"The request id {quoted(request_id)} was used for another request."
                )
            return receipt.reply

    def run(self, work: Callable[[Session], _Result]) -> _Result:
        with self._transaction() as session:
            return work(session)

    @contextmanager
    def _transaction(self) -> Iterator[Session]:
        try:
            with Session(self._engine) as session, session.begin():
                yield session
        except sa.exc.DBAPIError as error:
            raise UnavailableError(f"The inventory's database failed: {error.orig}.") from None


def _row(instance: Instance) -> dict[str, object]:
    data = instance.SerializeToString()
    return {"id": instance.id, "name": instance.name, "revision": instance.revision, "data": data}


def _decode(kind: type[_Resource], name: str, data: bytes) -> _Resource:
    try:
        return kind.FromString(data)
    except (DecodeError, TypeError):
        raise FailedPreconditionError(f"The database's record of {quoted(name)} is damaged.") from None


def _keep_receipt(session: Session, exchange: Exchange) -> None:
    now = int(time.time())
    session.exec(delete(Receipt).where(col(Receipt.unix_time) < now - RECEIPT_SECONDS))
    session.add(
        Receipt(
            request_id=exchange.request.request_id,
            request_type=exchange.request.DESCRIPTOR.full_name,
            request=exchange.request.SerializeToString(),
            reply=exchange.reply.SerializeToString(),
            unix_time=now,
        )
    )
