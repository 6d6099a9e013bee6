"""Puts the reasons why no host took a request into one error."""

import re
from collections.abc import Iterable

from gpufleet_rpc.errors import MAX_MESSAGE_LENGTH, GpufleetError, from_code

_MOST_TOLD = 2


def explained(
    refusals: Iterable[GpufleetError], objections: Iterable[GpufleetError], opening: str = ""
) -> GpufleetError:
    """`refusals` are what shims have said, and `objections` what kept the other hosts from being asked."""
    refused, others = _distinct(refusals), _distinct(objections)
    told = [*refused[:_MOST_TOLD], *others[: 1 if refused else _MOST_TOLD]]
    if len(told) > _MOST_TOLD and len(" ".join([opening, *map(str, told)])) > MAX_MESSAGE_LENGTH:
        del told[1]
    if not opening and len(told) < len(refused) + len(others):
        opening = "No host can take this."
    return from_code(told[0].code, " ".join(filter(None, [opening, *map(str, told)])))


def _distinct(reasons: Iterable[GpufleetError]) -> list[GpufleetError]:
    """What several shims said alike is told once."""
    by_text: dict[str, GpufleetError] = {}
    for reason in reasons:
        by_text.setdefault(re.sub(r"^On \S+: ", "", str(reason)), reason)
    return list(by_text.values())
