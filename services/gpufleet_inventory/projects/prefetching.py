"""Has a host pull its images early. Only then can it tell whether its GPUs and driver suit them."""

import contextlib

from gpufleet.common.v1.project_pb2 import PULL_POLICY_NEVER, Progress, Project, Pull
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest
from gpufleet_inventory.drivers.images import CAPABILITY
from gpufleet_inventory.projects.hosts import Hosts
from gpufleet_inventory.projects.turns import Tell
from gpufleet_rpc import errors


async def prefetch(hosts: Hosts, host: Instance, share: Project, tell: Tell) -> bool:
    """Whether anything was pulled. A failure is left for the deploy itself to meet and explain."""
    if CAPABILITY not in host.info.capabilities:
        return False
    services = (each for each in share.services if each.gpus and each.replicas and not each.platform)
    has_pulled = False
    for image in dict.fromkeys(each.image for each in services if each.pull_policy != PULL_POLICY_NEVER):
        with contextlib.suppress(errors.GpufleetError):
            try:
                await hosts.image_requirements(host, GetImageRequirementsRequest(image=image))
            except errors.NotFoundError:
                tell(Progress(pull=Pull(image=image, instance=host.name)))
                pulling = GetImageRequirementsRequest(image=image, pull=True, credentials=share.credentials)
                await hosts.image_requirements(host, pulling)
                tell(Progress(pull=Pull(image=image, instance=host.name, done=True)))
                has_pulled = True
    return has_pulled
