"""Has a host pull its images early. Only then can it tell whether its GPUs and driver suit them."""

import contextlib

from gpufleet.common.v1.project_pb2 import PULL_POLICY_NEVER, Progress, Project, Pull
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest
from gpufleet_inventory.hosts.capabilities import IMAGE_REQUIREMENTS
from gpufleet_inventory.scheduling.shim_calls import OnProgress, ShimCalls
from gpufleet_rpc import errors


async def prefetch(calls: ShimCalls, host: Instance, project: Project, on_progress: OnProgress) -> bool:
    """Whether anything was pulled. A failure is left for the deploy itself to meet and explain."""
    if IMAGE_REQUIREMENTS not in host.info.capabilities:
        return False
    built = {service.image for service in project.services if service.HasField("build")}
    services = (
        service
        for service in project.services
        if service.gpus and service.replicas and not service.platform and service.image not in built
    )
    has_pulled = False
    for image in dict.fromkeys(
        service.image for service in services if service.pull_policy != PULL_POLICY_NEVER
    ):
        with contextlib.suppress(errors.GpufleetError):
            try:
                await calls.image_requirements(host, GetImageRequirementsRequest(image=image))
            except errors.NotFoundError:
                on_progress(Progress(pull=Pull(image=image, instance=host.name)))
                pulling = GetImageRequirementsRequest(image=image, pull=True, credentials=project.credentials)
                await calls.image_requirements(host, pulling)
                on_progress(Progress(pull=Pull(image=image, instance=host.name, done=True)))
                has_pulled = True
    return has_pulled
