"""Each vendor's container runtime, and the variable that it takes its devices from."""

import re
from collections.abc import Iterable, Iterator

RUNTIMES = {
    "nvidia": ("nvidia", "NVIDIA_VISIBLE_DEVICES"),
    "amd": ("amd", "AMD_VISIBLE_DEVICES"),
    "intel": ("habana", "HABANA_VISIBLE_DEVICES"),
}
_RANGE = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")
_LONGEST_RANGE = 256


def expand_ranges(vendor: str, names: Iterable[str]) -> Iterator[str]:
    """AMD's runtime takes `0-3` for four indexes. The others take no ranges."""
    for name in map(str.strip, names):
        span = _RANGE.fullmatch(name) if vendor == "amd" else None
        indexes = range(int(span[1]), int(span[2]) + 1)[:_LONGEST_RANGE] if span else ()
        yield from map(str, indexes or [name])
