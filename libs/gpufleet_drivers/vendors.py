"""Keeps a container that needs CUDA on NVIDIA's GPUs."""

from collections.abc import Mapping

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet_drivers import requirements
from gpufleet_drivers.platforms import NVIDIA


def needs_cuda(variables: Mapping[str, str]) -> bool:
    """Whether an environment says so. Turning off the check of the driver's version changes nothing."""
    is_for_jetson = any(name.startswith("NVIDIA_REQUIRE_JETPACK") and variables[name] for name in variables)
    return is_for_jetson or bool(requirements.of_environment({**variables, requirements.DISABLE: ""}))


def is_open(request: GpuRequest, vendor: str) -> bool:
    """Whether any vendor's GPUs would do. `vendor` is the one in its spec. An index names no vendor."""
    return not vendor and all(name.isdigit() for name in request.accelerator_ids)


def for_nvidia(request: GpuRequest, vendor: str) -> GpuRequest:
    """The request for NVIDIA's GPUs alone, if it is open."""
    if not is_open(request, vendor):
        return request
    spec = ":".join(filter(None, [NVIDIA, request.spec]))
    return GpuRequest(spec=spec, all=request.all, accelerator_ids=request.accelerator_ids)
