"""The names of instances and fleets."""

from collections.abc import Callable

from gpufleet_rpc import names
from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import InvalidArgumentError, quoted

DEFAULT_FLEET = "default"


def check(name: str, kind: str) -> None:
    if name and not names.is_valid(name):
        raise InvalidArgumentError(
            f"{quoted(name)} is not a valid {kind} name. Use up to {names.MAX_LENGTH} letters, digits, "
            "dots, dashes and underscores, and start with a letter or digit."
        )


def choose(hostname: str, address: Address, is_taken: Callable[[str], bool]) -> str:
    """The host's own name, or else one made from its address, numbered if it is taken."""
    if isinstance(address, TcpAddress):
        from_address = f"{address.host}-{address.port}"
    else:
        from_address = address.path.parent.name
    return names.first_free(names.tidy(hostname) or names.tidy(from_address) or "host", is_taken)
