"""The file in which the shim and a supervisor record one execution. A supervisor imports it.

It is written at its full size before the start, and then only overwritten, so a full disk cannot keep the
end from being recorded. Each of its slots is written once, as `name=value` lines and then the line `end`.
A supervisor may be older than the shim that reads its file, so names are only ever added.
"""

import os

NAME = "process.status"
FORMAT = "1"

# A slot's position and size. The two that a supervisor writes are one sector each.
Slot = tuple[int, int]
# What the program's own process records before it becomes the program.
START: Slot = (0, 512)
RESULT: Slot = (512, 512)
# What the shim records before it makes anything that would have to be cleaned up.
PLAN: Slot = (1024, 7168)

_END = b"end\n"


def initial_content(plan: dict[str, object]) -> bytes:
    return b"\n" * PLAN[0] + _encode(PLAN, {"format": FORMAT, **plan})


def write(file: int, slot: Slot, values: dict[str, object]) -> None:
    os.pwrite(file, _encode(slot, values), slot[0])


def parse(content: bytes, slot: Slot) -> dict[str, str]:
    """Returns nothing for a slot that is not written, or only in part."""
    lines, end, _ = content[slot[0] : sum(slot)].partition(b"\n" + _END)
    pairs = (line.partition("=") for line in os.fsdecode(lines).split("\n"))
    return {name: value for name, _, value in pairs if name} if end else {}


def _encode(slot: Slot, values: dict[str, object]) -> bytes:
    """A value that does not fit is cut short, so the one that may be long comes last."""
    lines = (f"{name}={value}".replace("\n", " ") for name, value in values.items() if value is not None)
    text = os.fsencode("\n".join(lines))[: slot[1] - len(_END) - 1]
    return (text + b"\n" + _END).ljust(slot[1], b"\n")
