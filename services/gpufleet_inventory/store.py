"""Reads and writes the database. Every method blocks, and is one transaction."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from google.protobuf.message import DecodeError, Message
from sqlmodel import Session, col, delete, insert, select, update

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.tables import Counter, InstanceRow, Receipt
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError, quoted

RECEIPT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Exchange:
    """A write's request and reply."""

    request_id: str
    request: Message
    reply: Message


@dataclass(frozen=True)
class Change:
    revision: int
    added: Sequence[Instance] = ()
    updated: Sequence[Instance] = ()
    removed_id: str | None = None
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
            return [_decode(*row) for row in rows], session.get_one(Counter, "revision").value

    def apply(self, change: Change) -> None:
        with self._transaction() as session:
            if change.added:
                session.exec(insert(InstanceRow), params=list(map(_row, change.added)))
            if change.updated:
                session.exec(update(InstanceRow), params=list(map(_row, change.updated)))
            if change.removed_id:
                session.exec(delete(InstanceRow).where(col(InstanceRow.id) == change.removed_id))
            if change.exchange and change.exchange.request_id:
                _keep_receipt(session, change.exchange)
            session.exec(update(Counter).where(col(Counter.name) == "revision").values(value=change.revision))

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


def _decode(name: str, data: bytes) -> Instance:
    try:
        return Instance.FromString(data)
    except (DecodeError, TypeError):
        raise FailedPreconditionError(f"The database's record of {quoted(name)} is damaged.") from None


def _keep_receipt(session: Session, exchange: Exchange) -> None:
    now = int(time.time())
    session.exec(delete(Receipt).where(col(Receipt.unix_time) < now - RECEIPT_SECONDS))
    session.add(
        Receipt(
            request_id=exchange.request_id,
            request_type=exchange.request.DESCRIPTOR.full_name,
            request=exchange.request.SerializeToString(),
            reply=exchange.reply.SerializeToString(),
            unix_time=now,
        )
    )
