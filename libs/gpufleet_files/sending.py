"""The sender's half of an upload, apart from how its messages travel. `transfer` has the protocol."""

from collections.abc import Iterable, Iterator

from gpufleet_files.manifest import Manifest
from gpufleet_rpc.errors import GpufleetError

CUT_OFF = "The upload was cut off, so none of it is used."
# A small block takes this much of a disk.
LEAST_COST_BYTES = 4096
_PIECE_BYTES = 2**19
_BATCH_BYTES = 2**22


def wanted_of(sent: Manifest, wanted_blocks: bytes) -> list[bytes]:
    """The digests that an answer asks for."""
    if len(wanted_blocks) != len(sent.blocks):
        raise GpufleetError("The receiver of the upload asks for blocks that are not in it.")
    return [name for name, is_wanted in zip(sent.blocks, wanted_blocks, strict=True) if is_wanted]


def batches(sent: Manifest, digests: Iterable[bytes]) -> Iterator[list[bytes]]:
    """As many blocks as are read or stored at once."""
    batch, total = list[bytes](), 0
    for name in digests:
        batch.append(name)
        if (total := total + cost(sent.blocks[name])) >= _BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut for messages."""
    pending = bytearray()
    for part in parts:
        pending += part
        while len(pending) >= _PIECE_BYTES:
            yield bytes(memoryview(pending)[:_PIECE_BYTES])
            del pending[:_PIECE_BYTES]
    if pending:
        yield bytes(pending)


def cost(length: int) -> int:
    return max(length, LEAST_COST_BYTES)
