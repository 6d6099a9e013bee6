from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance


def cards(count, name="H100", gb=80, **fields):
    fields = {"vendor": "nvidia", "allocatable": True} | fields
    return [Accelerator(name=name, nominal_memory_gb=gb, **fields) for _ in range(count)]


def host(name, accelerators, *, busy=(), cpus=64, memory_gb=512, **fields):
    """`busy` has the places of the accelerators that are held."""
    instance = Instance(id=f"id-{name}", name=name, **{"status": INSTANCE_STATUS_ONLINE} | fields)
    instance.info.cpu_count, instance.info.memory_mib = cpus, memory_gb * 1024
    instance.info.accelerators.extend(accelerators)
    for place, each in enumerate(instance.info.accelerators):
        each.id = each.id or f"gpu-{place}"
        if place in busy:
            instance.usage.accelerators.add(accelerator_id=each.id).holders.add(name="train")
    return instance
