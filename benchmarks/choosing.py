"""Choosing accelerators, beside the least that an RPC can cost."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Result, median_ms
from benchmarks.shim import getter
from gpufleet.common.v1 import accelerator_pb2 as pb
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_offers.choosing import choose

CALLS = 2000
_GROUPS = {
    pb.LINK_TYPE_NVLINK: 2,
    pb.LINK_TYPE_PCIE_SWITCH: 4,
    pb.LINK_TYPE_NUMA_NODE: 8,
    pb.LINK_TYPE_CROSS_SOCKET: 16,
}


def four_of_sixteen(bench: Bench) -> Iterator[Result]:
    ids = [f"GPU-{number:036}" for number in range(16)]
    info = InstanceInfo(
        accelerators=[
            pb.Accelerator(id=accelerator_id, vendor="nvidia", name="A100", allocatable=True)
            for accelerator_id in ids
        ],
        links=[
            pb.Link(type=link, accelerator_ids=ids[start : start + size])
            for link, size in _GROUPS.items()
            for start in range(0, len(ids), size)
        ],
    )
    instance, request = Instance(info=info), GpuRequest(spec="A100:4")
    for accelerator_id in ids:
        instance.usage.accelerators.add(accelerator_id=accelerator_id)
    if [accelerator.id for accelerator in choose(instance, request)] != ids[:4]:
        raise RuntimeError("The choice is not one switch's GPUs.")
    (bench.folder / "reply").write_text(",".join(ids[:4]))
    bare = bench.start(sys.executable, Path(__file__).with_name("bare_server.py"), bench.folder / "reply")
    measured, baseline = median_ms(CALLS, lambda: choose(instance, request), getter(bare))
    yield Result("Choosing 4 of 16 GPUs", measured, baseline, "one bare RPC", "ms", 1)
