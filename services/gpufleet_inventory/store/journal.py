"""Journals recent changes, so that a replica can catch up with what others have written.

Every function blocks.
"""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, delete, insert, select

from gpufleet_inventory.store.tables import JournalRow
from gpufleet_rpc.errors import UnavailableError

KEPT_CHANGES = 10_000
READING_ANEW = "The inventory is reading its database anew. Try again in a moment."

# Built once, as every write runs them.
_APPEND = insert(JournalRow)
_FORGET = delete(JournalRow).where(col(JournalRow.number) <= sa.bindparam("last"))
_FROM = select(JournalRow).where(JournalRow.number >= sa.bindparam("first")).order_by(col(JournalRow.number))


class SupersededError(UnavailableError):
    """The cache cannot catch up from the journal, as after a restore or more changes than are kept."""


class Position(NamedTuple):
    """A position in the journal: a change's number and its stamp."""

    number: int = 0
    stamp: int = 0


def last(session: Session) -> Position:
    newest = select(JournalRow.number, JournalRow.stamp).order_by(col(JournalRow.number).desc()).limit(1)
    return Position(*session.exec(newest).first() or ())


def ends_in_restore(session: Session) -> bool:
    return bool(
        session.exec(select(JournalRow.is_restore).order_by(col(JournalRow.number).desc()).limit(1)).first()
    )


def append(
    session: Session,
    previous: Position,
    removed_ids: Sequence[str] = (),
    records: Sequence[tuple[str, str]] = (),
    *,
    is_restore: bool = False,
) -> Position:
    """It fails if another writer has appended since."""
    position = Position(previous.number + 1, secrets.randbits(63))
    told = {"removed_ids": list(removed_ids), "records": list(records), "is_restore": is_restore}
    session.connection().execute(_APPEND, position._asdict() | told)
    if position.number > KEPT_CHANGES:
        session.connection().execute(_FORGET, {"last": position.number - KEPT_CHANGES})
    return position


def after(session: Session, position: Position) -> Sequence[sa.Row[Any]]:
    """With the fields of `JournalRow`."""
    rows = session.connection().execute(_FROM, {"first": position.number}).all()
    if position.number:
        has_place = any((row.number, row.stamp) == position for row in rows[:1])
    else:
        has_place = not rows or rows[0].number == 1
    later = [row for row in rows if row.number > position.number]
    if not has_place or any(row.is_restore for row in later):
        raise SupersededError(READING_ANEW)
    return later
