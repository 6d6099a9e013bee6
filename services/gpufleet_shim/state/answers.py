"""Remembers how requests were answered, so that a retry gets the same answer and changes nothing."""

from collections.abc import Mapping
from typing import TypeVar

_Answer = TypeVar("_Answer")


def remember(
    answers: Mapping[str, _Answer], request_id: str, answer: _Answer, most: int
) -> dict[str, _Answer]:
    """Returns the `most` latest answers, with this one. A request without an id cannot be retried."""
    latest = [*answers.items(), *([(request_id, answer)] if request_id else [])]
    return dict(latest[-most:])
