"""Writes sizes and file names for people."""

from gpufleet_rpc.errors import quoted


def size(count: int) -> str:
    """Such as `12 B` or `1.2 MiB`."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"


def amount(file_count: int, size_bytes: int) -> str:
    return f"{file_count:,} file{'s' * (file_count != 1)}, {size(size_bytes)}"


def shown(path: bytes) -> str:
    """A path may hold any bytes, and a message only text."""
    return quoted(path.decode(errors="replace"))
