"""The latest changes, by which an inventory finds what others have written. Every function blocks."""

from collections.abc import Sequence

from sqlmodel import Session, col, delete, func, select

from gpufleet_inventory.tables import JournalRow
from gpufleet_rpc.errors import UnavailableError

KEPT_CHANGES = 10_000


class SupersededError(UnavailableError):
    """A backup was restored, or more has changed than the journal holds."""


def last(session: Session) -> int:
    return session.exec(select(func.max(JournalRow.number))).one() or 0


def append(session: Session, row: JournalRow) -> None:
    """It fails if another writer has taken the number."""
    session.add(row)
    session.flush()
    if row.number > KEPT_CHANGES:
        session.exec(delete(JournalRow).where(col(JournalRow.number) <= row.number - KEPT_CHANGES))


def after(session: Session, number: int) -> Sequence[JournalRow]:
    query = select(JournalRow).where(JournalRow.number >= number).order_by(col(JournalRow.number))
    rows = session.exec(query).all()
    has_place = rows[0].number == max(number, 1) if rows else not number
    later = [row for row in rows if row.number > number]
    if not has_place or any(row.is_restore for row in later):
        raise SupersededError("The inventory is reading its database anew. Try again in a moment.")
    return later
