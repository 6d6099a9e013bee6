"""Hosts to allocate from, and the call that allocates."""

import pytest

from gpufleet.common.v1 import accelerator_pb2 as pb
from gpufleet.common.v1.accelerator_pb2 import Accelerator, Link
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_ALLOCATION, Holder
from gpufleet.inventory.v1 import allocation_service_pb2 as api
from gpufleet.inventory.v1.allocation_service_pb2_grpc import AllocationServiceStub
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.services import online


def host(models, *, islands=0, busy=(), blocks=None, **facts):
    """GPUs `g0`, `g1`... With `islands`, each run of that many is joined by NVLink."""
    ids = [f"g{number}" for number in range(len(models))]
    gpus = [
        Accelerator(id=ids[number], index=number, vendor="nvidia", name=name, allocatable=True, **facts)
        for number, name in enumerate(models)
    ]
    starts = range(0, len(ids), islands) if islands else ()
    links = [Link(type=pb.LINK_TYPE_NVLINK, accelerator_ids=ids[at : at + islands]) for at in starts]
    links.append(Link(type=pb.LINK_TYPE_CROSS_SOCKET, accelerator_ids=ids))
    info = InstanceInfo(accelerators=gpus, links=links)
    instance = Instance(name="a", status=INSTANCE_STATUS_ONLINE, info=info, blocks=blocks)
    for number in busy:
        holder = Holder(kind=HOLDER_KIND_ALLOCATION, name="alloc-1", user="ada")
        instance.usage.accelerators.add(accelerator_id=ids[number], holders=[holder])
    return instance


@pytest.fixture
def add_host(services, inventory):
    async def add(name, over_tcp=False, **hardware):
        tree = Tree(services.folder / name)
        tree.add_host(name)
        add_nvidia(tree, **hardware)
        shim = await services.shim(tree, refresh=60)
        await inventory.add(shim.address if over_tcp else f"unix:{shim.state_dir}/shim.sock")
        await inventory.when(name, online)
        return shim

    return add


async def allocate(inventory, spec, bearer=None, **fields):
    request = api.AllocateRequest(gpu=GpuRequest(spec=spec), **fields)
    return (
        await AllocationServiceStub(inventory.channel).Allocate(request, metadata=bearer or inventory.admin)
    ).allocation
