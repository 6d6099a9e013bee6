"""The latest changes, by which an inventory finds what others have written. Every function blocks."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, delete, func, insert, select

from gpufleet_inventory.tables import JournalRow
from gpufleet_rpc.errors import UnavailableError

KEPT_CHANGES = 10_000
READING_ANEW = "The inventory is reading its database anew. Try again in a moment."

# Built once, as every write runs them.
_APPEND = insert(JournalRow)
_FORGET = delete(JournalRow).where(col(JournalRow.number) <= sa.bindparam("last"))
_FROM = select(JournalRow).where(JournalRow.number >= sa.bindparam("first")).order_by(col(JournalRow.number))


class SupersededError(UnavailableError):
    """What is in memory cannot be brought up to date, as after a restore or more changes than are kept."""


def last(session: Session) -> int:
    return session.exec(select(func.max(JournalRow.number))).one() or 0


def append(session: Session, row: JournalRow) -> None:
    """It fails if another writer has taken the number."""
    session.connection().execute(_APPEND, row.model_dump())
    if row.number > KEPT_CHANGES:
        session.connection().execute(_FORGET, {"last": row.number - KEPT_CHANGES})


def after(session: Session, number: int) -> Sequence[sa.Row[Any]]:
    """With the fields of `JournalRow`."""
    rows = session.connection().execute(_FROM, {"first": number}).all()
    has_place = rows[0].number == max(number, 1) if rows else not number
    later = [row for row in rows if row.number > number]
    if not has_place or any(row.is_restore for row in later):
        raise SupersededError(READING_ANEW)
    return later
