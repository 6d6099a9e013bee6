"""Validates and generates the names of instances, fleets and tokens.

A plan must choose the name that the inventory would.
"""

import itertools
import re
from collections.abc import Callable

from gpufleet_rpc.errors import InvalidArgumentError, quoted

MAX_LENGTH = 253
# Leaves room for a number.
_LONGEST_TIDIED = 240


def is_valid(name: str) -> bool:
    return len(name) <= MAX_LENGTH and bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name))


def check(name: str, kind: str) -> None:
    """Refuses a name that is neither valid nor empty."""
    if name and not is_valid(name):
        raise InvalidArgumentError(
            f"{quoted(name)} is not a valid {kind} name. Use up to {MAX_LENGTH} letters, digits, "
            "dots, dashes and underscores, and start with a letter or digit."
        )


def tidy(text: str) -> str:
    """A valid name made from any text, or an empty one."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text[:_LONGEST_TIDIED]).strip("._-")


def first_free(base: str, is_taken: Callable[[str], bool]) -> str:
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not is_taken(name))
