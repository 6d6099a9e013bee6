"""Reads and raises the database's counters.

Every function blocks, and runs inside its caller's transaction.
"""

from sqlmodel import Session, select

from gpufleet_inventory.store.tables import Counter

REVISION = "revision"
JOB_REVISION = "job_revision"
LAST_SUBMISSION = "last_submission"
HISTORY_ID = "history_id"
LAST_EVENT = "last_event"
FORGOTTEN_EVENT = "last_forgotten_event"
DELIVERED_EVENT = "last_delivered_event"


def read(session: Session) -> dict[str, int]:
    return dict(session.exec(select(Counter.name, Counter.value)).all())


def raise_to(session: Session, name: str, value: int) -> None:
    """It never goes down, so a replica that wakes from a pause cannot set it back."""
    counter = session.get(Counter, name) or Counter(name=name, value=value)
    counter.value = max(counter.value, value)
    session.add(counter)
