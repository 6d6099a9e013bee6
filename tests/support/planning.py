"""Hosts, services and snapshots for the planner, which are only messages."""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Service
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROJECT, Holder
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_inventory.scheduling.snapshot import Snapshot
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_offers.index import Index


def host(name, gpus=4, running=(), **fields):
    """`running` has a service's name and its GPUs' indexes for each container of the project `app`."""
    made = Instance(
        id=name, name=name, shim_id=name, status=INSTANCE_STATUS_ONLINE, address="unix:/shim.sock"
    )
    made.MergeFrom(Instance(**fields))
    made.info.capabilities.extend(["allocate", "containers"])
    made.info.boot_id = f"boot-{name}"
    for index in range(gpus):
        made.info.accelerators.append(
            Accelerator(id=f"{name}{index}", index=index, vendor="nvidia", name="H100", allocatable=True)
        )
    for service, indexes in running:
        ids = [f"{name}{index}" for index in indexes]
        made.usage.containers.append(
            Container(project="app", service=service, replica=1, accelerator_ids=ids, has_volumes=False)
        )
        for each in ids:
            made.usage.accelerators.add(
                accelerator_id=each, holders=[Holder(kind=HOLDER_KIND_PROJECT, name="app")]
            )
    return made


def service(name, gpus=None, replicas=1, after=(), config=None, **fields):
    made = Service(name=name, image="busybox", replicas=range(1, replicas + 1), **fields)
    if gpus:
        made.gpus.add(request=GpuRequest(spec=str(gpus)) if isinstance(gpus, int) else gpus)
    for each in after:
        made.dependencies.add(service=each)
    made.engine_config.update({"HostConfig": config or {}})
    return made


def snapshot(hosts, **fields):
    offers = Index()
    for instance in hosts:
        offers.put(instance.id, instance)
    return Snapshot(InstanceCache(hosts, 0), offers, **fields)
