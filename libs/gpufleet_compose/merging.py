"""Merges one file or service over another, by Compose's rules.

Lists are joined. Where an item has an identity, as a mount has its target, its reader keeps the last.
"""

from dataclasses import replace

from gpufleet_compose.dialect import RESET
from gpufleet_documents import Node

Trail = tuple[str, ...]
# Paths within a service.
_REPLACED_WHOLE = {("command",), ("entrypoint",), ("healthcheck", "test")}
_EMPTY_IS_A_VALUE = {"environment", "labels", "sysctls", "annotations", "ulimits"}
_EMPTY_IS_A_VALUE_IN_BUILD = {"args", "labels", "ulimits"}


def merged(base: Node, over: Node, trail: Trail = ()) -> Node:
    """The tags of `over` stay, since they also count against the files before `base`."""
    within = trail[2:] if trail[:1] == ("services",) else ()
    if over.tag or _is_replaced(base, over, within):
        return over
    if isinstance(base.value, dict) and isinstance(over.value, dict):
        laid = {
            key: merged(base.value[key], child, (*trail, key)) if key in base.value else child
            for key, child in over.value.items()
        }
        return replace(over, value=base.value | laid)
    if isinstance(base.value, list) and isinstance(over.value, list):
        return replace(over, value=base.value + over.value)
    return base if over.value is None else over


def settled(node: Node) -> Node:
    """Without its tags, and without what `!reset` took out."""
    if isinstance(node.value, dict):
        kept = {key: settled(child) for key, child in node.value.items() if child.tag != RESET}
        return replace(node, value=kept, tag="")
    if isinstance(node.value, list):
        return replace(node, value=[settled(child) for child in node.value if child.tag != RESET], tag="")
    return replace(node, tag="") if node.tag else node


def _is_replaced(base: Node, over: Node, within: Trail) -> bool:
    if within == ("logging",):
        drivers = [side.value.get("driver") for side in (base, over) if isinstance(side.value, dict)]
        return len({str(driver.value) for driver in drivers if driver}) > 1
    is_entry = len(within) == 2 and within[0] in _EMPTY_IS_A_VALUE
    is_entry |= len(within) == 3 and within[0] == "build" and within[1] in _EMPTY_IS_A_VALUE_IN_BUILD
    return is_entry or within in _REPLACED_WHOLE or (len(within) == 1 and within[0].startswith("x-"))
