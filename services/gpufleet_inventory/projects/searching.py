"""One request's search for hosts, which learns from those that refuse."""

import contextlib
import copy

from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import Origin
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest
from gpufleet_drivers import vendors
from gpufleet_drivers.platforms import NVIDIA
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.projects.engine_config import variables_of
from gpufleet_inventory.projects.fitting import for_nvidia
from gpufleet_inventory.projects.placement import Layout
from gpufleet_rpc.errors import GpufleetError, from_code

# A mistyped image is refused by every host, and a fleet may have thousands.
MAX_REFUSALS = 8


class HostSearch:
    def __init__(self, context: Context, project: Project, origin: Origin) -> None:
        self._context, self._origin = context, origin
        # Only for choosing hosts. A shim gets the claims as they were written, or it would recreate.
        self._project = copy.deepcopy(project)
        self._refusals: dict[str, GpufleetError] = {}
        self._notes: list[str] = []

    async def lay_out(self) -> Layout:
        try:
            layout = await self._context.lay_out(self._project, self._origin, self._refusals)
        except GpufleetError as error:
            raise from_code(error.code, " ".join([*self._notes, str(error)])) from None
        layout.notes += self._notes
        return layout

    async def refused(self, host: Instance, share: Project, refusal: GpufleetError) -> None:
        """Steers the next layout, or raises the refusal if no other would do better."""
        has_others = any(each.vendor != NVIDIA for each in host.info.accelerators)
        if refusal.code == "RESOURCE_EXHAUSTED" and has_others and await self._narrow(host, share):
            # The host may still take the project's other services.
            return
        is_hopeless = host.name in self._refusals or len(self._refusals) >= MAX_REFUSALS
        if is_hopeless or refusal.code == "INVALID_ARGUMENT":
            raise refusal
        self._refusals[host.name] = refusal

    async def _narrow(self, host: Instance, share: Project) -> bool:
        """Keeps the host's services that need CUDA to NVIDIA's GPUs. False if that changes nothing."""
        sent, known = {each.name for each in share.services if each.replicas}, len(self._notes)
        for service in self._project.services:
            open_claims = [claim for claim in service.gpus if for_nvidia(claim.request) != claim.request]
            if service.name in sent and open_claims and await self._needs_cuda(host, service):
                for claim in open_claims:
                    claim.request.CopyFrom(for_nvidia(claim.request))
                self._notes.append(f"{service.name} needs CUDA, so it runs only on NVIDIA GPUs.")
        return len(self._notes) > known

    async def _needs_cuda(self, host: Instance, service: Service) -> bool:
        if vendors.needs_cuda(service.image, variables_of(service)):
            return True
        with contextlib.suppress(GpufleetError):
            request = GetImageRequirementsRequest(image=service.image)
            return (await self._context.hosts.image_requirements(host, request)).needs_cuda
        return False
