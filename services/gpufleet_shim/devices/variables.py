"""Builds the variables that keep a program outside a container to its own accelerators."""

import re
from collections.abc import Callable, Iterator, Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import Variable


def _uuid_or_index(accelerator: Accelerator) -> str | None:
    return accelerator.id if accelerator.id.startswith(("GPU-", "MIG-")) else _index(accelerator)


def _rocm_id(accelerator: Accelerator) -> str | None:
    """A card's partitions may share its serial, so they go by number."""
    has_serial = re.fullmatch(r"[0-9a-f]{1,16}", accelerator.hardware_id) and not accelerator.HasField(
        "partition"
    )
    return f"GPU-{accelerator.hardware_id:0>16}" if has_serial else _index(accelerator)


def _index(accelerator: Accelerator) -> str | None:
    return str(accelerator.index) if accelerator.HasField("index") else None


def _module(accelerator: Accelerator) -> str | None:
    return str(accelerator.module_id) if accelerator.HasField("module_id") else None


def _level_zero(accelerator: Accelerator) -> str | None:
    return _index(accelerator) if accelerator.render_node else None


_VARIABLES: list[tuple[str, str, Callable[[Accelerator], str | None]]] = [
    ("nvidia", "CUDA_VISIBLE_DEVICES", _uuid_or_index),
    ("nvidia", "NVIDIA_VISIBLE_DEVICES", _uuid_or_index),
    # HIP_VISIBLE_DEVICES would count again among these, so it is left alone.
    ("amd", "ROCR_VISIBLE_DEVICES", _rocm_id),
    ("tenstorrent", "TT_VISIBLE_DEVICES", _index),
    ("intel", "HABANA_VISIBLE_MODULES", _module),
    ("intel", "ZE_AFFINITY_MASK", _level_zero),
]


def for_programs(accelerators: Sequence[Accelerator]) -> Iterator[Variable]:
    """A variable that cannot name every one of its vendor's is left out."""
    for vendor, name, spell in _VARIABLES:
        values = [spell(accelerator) for accelerator in accelerators if accelerator.vendor == vendor]
        if values and all(values):
            yield Variable(name=name, value=",".join(map(str, values)))
