"""The names of instances and fleets."""

import itertools
import re
from collections.abc import Callable

from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import InvalidArgumentError, quoted

DEFAULT_FLEET = "default"
MAX_LENGTH = 253
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def check(name: str, kind: str) -> None:
    if name and (len(name) > MAX_LENGTH or not _NAME.fullmatch(name)):
        raise InvalidArgumentError(
            f"{quoted(name)} is not a valid {kind} name. Use up to {MAX_LENGTH} letters, digits, dots, "
            "dashes and underscores, and start with a letter or digit."
        )


def choose(hostname: str, address: Address, is_taken: Callable[[str], bool]) -> str:
    """The host's own name, or else one made from its address, numbered if it is taken."""
    if isinstance(address, TcpAddress):
        from_address = f"{address.host}-{address.port}"
    else:
        from_address = address.path.parent.name
    base = _tidy(hostname) or _tidy(from_address) or "host"
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not is_taken(name))


def _tidy(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text[:240]).strip("._-")
