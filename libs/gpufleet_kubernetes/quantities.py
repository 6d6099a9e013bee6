"""Parses Kubernetes quantities, such as `8`, `1k`, `500m`, `64Gi` and `1e3`."""

import math
import re
from fractions import Fraction

_SCALES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{prefix}i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]?))"
)


def parse(text: str) -> Fraction | None:
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None
    number, exponent, suffix = match.groups()
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SCALES[suffix])


def count(text: str, unit: int = 1) -> int | None:
    """Whole units, rounded up as Kubernetes rounds. None unless they fit an unsigned field."""
    quantity = parse(text)
    if quantity is None or not 0 <= quantity <= (2**32 - 1) * unit:
        return None
    return math.ceil(quantity / unit)
