"""Puts the reasons why no host took a request into one error."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpufleet_rpc.errors import MAX_MESSAGE_LENGTH, GpufleetError, from_code

_MOST_TOLD = 2
_MOST_NAMED = 3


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


def passed_over(refusals: Mapping[str, GpufleetError]) -> Iterator[str]:
    """One note for the hosts whose shims said the same."""
    alike: dict[str, list[str]] = {}
    for name, refusal in refusals.items():
        alike.setdefault(_without_host(refusal), []).append(name)
    for names in alike.values():
        yield f"{some_of(names)} {'are' if names[1:] else 'is'} passed over. {refusals[names[0]]}"


def some_of(names: Sequence[str]) -> str:
    """Such as `a and b`, or `a, b, c and 9 more`."""
    rest = len(names) - _MOST_NAMED
    *most, last = [*names[:_MOST_NAMED], f"{rest} more"] if rest > 0 else names
    return f"{', '.join(most)} and {last}" if most else last


def _without_host(reason: GpufleetError) -> str:
    return re.sub(r"^On \S+: ", "", str(reason))


def _distinct(reasons: Iterable[GpufleetError]) -> list[GpufleetError]:
    """What several shims said alike is told once."""
    by_text: dict[str, GpufleetError] = {}
    for reason in reasons:
        by_text.setdefault(_without_host(reason), reason)
    return list(by_text.values())
